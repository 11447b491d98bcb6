"""The subject whose model or adapters the user has exported to GGUF."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.causes.gguf import MergedGgufRule
from lora_parity.analysis.records.sides import SideRule
from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import InputError
from lora_parity.core.resources import code_digest
from lora_parity.models.fetch import Source, Sources
from lora_parity.results.findings import Diagnosis
from lora_parity.runner.subject import Subject, Substitute
from lora_parity.spec.gguf.exports import Export
from lora_parity.spec.load import LoadedEntry, Spec
from lora_parity.spec.schema import GGUF_TYPES, UNQUANTISED_TYPES


@dataclass(frozen=True, kw_only=True)
class MergedGguf(Substitute):
    """A GGUF file that should answer as the spec's model does with the adapter that was merged into it."""

    export: Export

    @property
    def weights(self) -> Source:
        return self.exports[None]

    def side_rules(self, cache: Cache, original: Subject | None, adapter: str) -> list[SideRule]:
        if original is None:
            return [MergedGgufRule([])]
        model = original.model
        adapter_files = original.adapters[adapter]

        def look() -> list[dict[str, Any]]:
            from lora_parity.models.gguf.exports import inspect_merged

            return [
                problem.to_json() for problem in inspect_merged(self.export, model.folder(), adapter_files.folder())
            ]

        key = digest(code_digest("models", "results"), self.weights.key, model.key, adapter_files.key)
        return [MergedGgufRule([Diagnosis.from_json(problem) for problem in cache.remember("inspections", key, look)])]


def with_gguf_exports(subject: Subject, entry: LoadedEntry, sources: Sources, spec: Spec) -> Subject:
    """Returns the entry's subject with the GGUF files that the entry names. Raises InputError for one that is unfit."""
    deployment = entry.gguf
    if deployment is None or not deployment.exports:
        return subject
    where = spec.document.where(entry.place)
    if spec.file.executor != "local":
        raise InputError(f"{where}: a GGUF file of your own is not sent to other machines. Use `executor: local`.")
    if not subject.has_trained_weights:
        raise InputError(f"{where}: a GGUF file can't be shrunk, so it can't be judged on a miniature.")
    asked_types = entry.entry.settings.quantization if entry.entry.settings else []

    def source_of(export: Export, kind: str) -> Source:
        source = sources.export(export)
        if source.labels["kind"] != kind:
            is_or_not = "an adapter, and no whole model" if kind == "model" else "a whole model, and no adapter"
            raise InputError(f"{where}: `{export.text}` is {is_or_not}.")
        own_type = source.labels["type"]
        is_final = kind == "model" and own_type and own_type not in UNQUANTISED_TYPES
        if is_final and set(asked_types) - {own_type}:
            raise InputError(f"{where}: `{export.text}` is quantised to {own_type} already. Leave `quantization` out.")
        return source

    exports: dict[str | None, Source] = {name: source_of(file, "adapter") for name, file in deployment.adapters.items()}
    if deployment.model:
        exports[None] = source_of(deployment.model, "model")
    substitutes = dict(subject.substitutes)
    quantization = None
    for name, export in deployment.merged.items():
        source = source_of(export, "model")
        source = dataclasses.replace(source, labels={**source.labels, "merged": True})
        substitutes[name] = MergedGguf(
            subject.model, subject.tokenizer, {}, exports={None: source}, title="the merged GGUF", export=export
        )
        if source.labels["type"] in GGUF_TYPES and len(deployment.merged) == 1 and not subject.adapters:
            # The base model that it is held against is then quantised alike.
            quantization = source.labels["type"]
    return dataclasses.replace(subject, exports=exports, substitutes=substitutes, quantization=quantization)
