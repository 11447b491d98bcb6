"""Makes the GGUF files of a repair, with llama.cpp's converters in a run's environment."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes.ledger import in_use
from lora_parity.models.fetch import Source, Sources
from lora_parity.runner.conversion import Conversions
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.process import begin_log
from lora_parity.runner.programs import build_environment
from lora_parity.runner.subject import Subject
from lora_parity.spec.locations import Location
from lora_parity.spec.schema import GGUF_TYPES
from lora_parity.workflows.fix.repairer import Repairer
from lora_parity_harness.protocol import CONVERTED_GGUF, REFUSAL_FILE

if TYPE_CHECKING:
    from lora_parity.models.repair.adapter import RepairChange


@dataclass(frozen=True)
class GgufFiles:
    """The files that a server is to get. Without an adapter, the model has that merged in."""

    model: Path
    adapter: Path | None
    #: Those of the two that the tool has made, and that are to be copied out of the cache.
    new: frozenset[Path] = frozenset()
    changes: list[RepairChange] = field(default_factory=list)


@dataclass(frozen=True)
class GgufMaker:
    """Makes new files of the reference's adapter, in the type that `run` serves. Its methods raise Unrepairable."""

    plan: Plan
    run: Run
    name: str
    #: The folder of the weights that the adapter was trained on.
    model: Path
    scratch: Path
    listener: Listener

    @property
    def file_type(self) -> str:
        """The type that the run's entry asks for, or else that of the user's own file."""
        subject = self.run.subject
        export = subject.substitutes.get(self.name, subject).exports.get(None)
        exported_type = export.labels["type"] if export else None
        asked: str | None = self.run.settings.get("quantization")
        return asked or (exported_type if exported_type in GGUF_TYPES else "none")

    def with_adapter(self, users_model: Path | None) -> GgufFiles:
        """Returns the adapter with a plain scale, and the model to apply it to unless the user has that."""
        from lora_parity.models.repair.adapter import RepairChange

        folder, changes = self._repaired("adapter", merge=False)
        conversions = self._conversions(self.model, folder)
        with self._environment():
            adapter = _file_in(conversions.adapter(self.name))
            model = users_model or _file_in(conversions.model())
        changes.append(RepairChange(kind="gguf_adapter"))
        if users_model:
            return GgufFiles(model, adapter, frozenset([adapter]), changes)
        return GgufFiles(model, adapter, frozenset([model, adapter]), [*changes, self._model_change()])

    def merged(self) -> GgufFiles:
        """Returns the model with the adapter merged in. It is merged in float32, and rounded only once, at the end."""
        folder, changes = self._repaired("merged", merge=True)
        with self._environment():
            model = _file_in(self._conversions(folder, None).model())
        return GgufFiles(model, None, frozenset([model]), [*changes, self._model_change()])

    def _model_change(self) -> RepairChange:
        from lora_parity.models.repair.adapter import RepairChange

        return RepairChange(kind="gguf_model", actual=self.run.dtype if self.file_type == "none" else self.file_type)

    def _repaired(self, name: str, *, merge: bool) -> tuple[Path, list[RepairChange]]:
        reference = self.plan.runs[0]
        repairer = Repairer(self.plan.spec, reference, merge=merge)
        repair = repairer.repair(reference.adapters[self.name].folder(), self.model)
        folder = self.scratch / name
        folder.mkdir(exist_ok=True)
        repair.write(folder)
        return folder, list(repair.changes)

    def _conversions(self, model: Path, adapter: Path | None) -> Conversions:
        sources = Sources(self.plan.cache, self.listener)

        def source(folder: Path, kind: str) -> Source:
            for known in (self.plan.runs[0].model, self.run.model):
                if known.folder() == folder:
                    # The cache may have its conversion already.
                    return known
            return sources.get(Location(f"for adapter {self.name}", "--out", folder), kind)

        adapters = {self.name: source(adapter, "adapter")} if adapter else {}
        subject = Subject(source(model, "model"), self.run.tokenizer, adapters, quantization=self.file_type)
        assert self.run.lock
        return Conversions(
            self.plan, dataclasses.replace(self.run, subject=subject), self.run.lock, self._log, self.listener
        )

    @property
    def _log(self) -> Path:
        return self.plan.cache.root / "logs" / f"{self.run.variant.family}-fix.log"

    @contextlib.contextmanager
    def _environment(self) -> Iterator[None]:
        """Builds the run's environment, and keeps it from being pruned until the block ends."""
        assert self.run.lock
        begin_log(self.run, self._log)
        try:
            with in_use(self.plan.cache, self.plan.local_runtime, self.run.lock):
                build_environment(self.plan, self.run, self.run.lock, self._log, self.listener)
                yield
        except RunFailure as failure:
            raise JobError(f"No GGUF file could be written: {failure}\nThe log is {self._log}") from failure


def _file_in(converted: Path) -> Path:
    from lora_parity.models.repair.adapter import Unrepairable

    if (converted / REFUSAL_FILE).is_file():
        raise Unrepairable((converted / REFUSAL_FILE).read_text("utf-8"))
    return converted / CONVERTED_GGUF
