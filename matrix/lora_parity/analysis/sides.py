"""One cell's records, as the checks see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora_parity.analysis.score_table import ScoreTable
from lora_parity.core.checks import CHECKS, STRESS, stressed
from lora_parity.core.engines import ENGINES, EngineType
from lora_parity.results.model import Diagnosis
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import Item, Record


@dataclass(frozen=True)
class Side:
    #: Under the ladder's names.
    records: Mapping[str, Record]
    #: As asked for, so it may be `auto`.
    dtype: str
    #: The generation settings that it was run with.
    generation: Mapping[str, Any]
    engine: EngineType = ENGINES["hf"]
    #: The digests of its model, tokenizer and adapter.
    sources: Mapping[str, str] = field(default_factory=dict)
    adapter_config: Mapping[str, Any] = field(default_factory=dict)
    #: What a look at the adapter's files found.
    adapter_problems: Sequence[Diagnosis] = ()
    #: The last part of the name of each module that it has tensors for.
    adapter_modules: Sequence[str] = ()
    #: If it took only the first cases, how many.
    most_cases: int | None = None
    #: Whether the spec itself asks for its GPU kernels to be interpreted.
    asked_for_kernels: bool = False
    #: Each module that the adapter has a low-rank update for.
    adapter_places: Sequence[ModulePlace] = ()
    #: What a look at its merged checkpoint found. None unless one stands for the model with the adapter.
    export_problems: Sequence[Diagnosis] | None = None

    @property
    def merged(self) -> bool:
        return self.export_problems is not None

    def first(self, count: int) -> Side:
        """With only so many of the spec's cases."""
        cut = {row.records[-1] for row in CHECKS.values() if not row.many_requests} & self.records.keys()
        own = {name: dataclasses.replace(self.records[name], items=self.records[name].items[:count]) for name in cut}
        return dataclasses.replace(self, records={**self.records, **own})

    def has(self, *names: str) -> bool:
        return all(name in self.records and self.records[name].ok for name in names)

    def measured(self, check: str) -> bool:
        return self.has(*CHECKS[check].records)

    def items(self, name: str) -> list[Item]:
        return list(self.records[name].items)

    def scores(self, name: str) -> ScoreTable:
        return ScoreTable.of(self.records[name].items)

    @property
    def loaded(self) -> dict[str, Any]:
        return next((record.loaded for record in self.records.values() if record.loaded), {})

    @property
    def interpreted(self) -> bool:
        """Whether its GPU kernels ran in Triton's interpreter."""
        return "kernels" in self.loaded

    def kernels(self) -> list[str]:
        """Those that the interpreter ran for its records."""
        return sorted({name for record in self.records.values() for name in record.loaded.get("kernels", ())})

    @property
    def precision(self) -> str:
        loaded = self.loaded
        return str(loaded.get("autocast") or (self.dtype if self.dtype != "auto" else loaded.get("dtype")))

    @property
    def stress_cases(self) -> list[str]:
        return list(dict.fromkeys(name.split("/")[1] for name in self.records if name.startswith(STRESS)))

    def stress(self, case: str) -> Side:
        """The side as if that were its only case."""
        prefix = stressed(case, "")
        own = {name.removeprefix(prefix): record for name, record in self.records.items() if name.startswith(prefix)}
        return dataclasses.replace(self, records=own)
