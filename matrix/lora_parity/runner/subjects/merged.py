"""The subject that is a checkpoint into which an adapter was merged."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.causes.merged import MergedRule
from lora_parity.analysis.records.sides import SideRule
from lora_parity.core.cache import Cache, digest
from lora_parity.core.resources import code_digest
from lora_parity.models.fetch import Sources
from lora_parity.results.findings import Diagnosis
from lora_parity.runner.subject import Subject, Substitute
from lora_parity.spec.load import LoadedEntry
from lora_parity.spec.locations import Location, folder_problem


@dataclass(frozen=True)
class MergedExport(Substitute):
    """A checkpoint that should answer as the spec's model does with the adapter that was merged into it."""

    title: str = "the merged checkpoint"

    def side_rules(self, cache: Cache, original: Subject | None, adapter: str) -> list[SideRule]:
        return [MergedRule(self._problems(cache, original, adapter) if original else [])]

    def _problems(self, cache: Cache, original: Subject, adapter: str) -> list[Diagnosis]:
        """Returns how its files differ from a right merge of the original's adapter."""
        sources = self.model, original.model, original.adapters[adapter], original.tokenizer, self.tokenizer

        def look() -> list[dict[str, Any]]:
            from lora_parity.models.exports import inspect_export

            export, model, adapter_folder, tokenizer, export_tokenizer = (source.folder() for source in sources)
            problems = inspect_export(export, model, adapter_folder, (tokenizer, export_tokenizer))
            return [problem.to_json() for problem in problems]

        key = digest(code_digest("models", "results"), [source.key for source in sources])
        return [Diagnosis.from_json(problem) for problem in cache.remember("inspections", key, look)]


def with_merged_exports(subject: Subject, entry: LoadedEntry, sources: Sources) -> Subject:
    """Returns the entry's subject, with a substitute for each adapter that the entry gives as a merged checkpoint."""
    exports = {name: _export(location, subject, entry, sources) for name, location in entry.subject.merged.items()}
    return dataclasses.replace(subject, substitutes=exports)


def _export(location: Location, subject: Subject, entry: LoadedEntry, sources: Sources) -> MergedExport:
    """Returns the checkpoint at a location, with its own tokenizer unless it has none or the entry names one."""
    # A real checkpoint is never run beside random weights, so its own weights need not be fetched or hashed.
    is_run = subject.has_trained_weights or location.already_shrunk
    model = sources.get(location, "model" if is_run else "config")
    labels = subject.model.labels if location.already_shrunk else {}
    model = dataclasses.replace(model, labels={**labels, "merged": True})

    lacks_tokenizer = location.folder and folder_problem(location.folder, "tokenizer")
    names_tokenizer = entry.deployment.tokenizer if entry.deployment else entry.entry.tokenizer
    takes_entrys = names_tokenizer or (lacks_tokenizer and not entry.deployment)
    tokenizer = subject.tokenizer if takes_entrys else sources.get(location, "tokenizer")
    return MergedExport(model, tokenizer, {}, caveat=subject.caveat)
