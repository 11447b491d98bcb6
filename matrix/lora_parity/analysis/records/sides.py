"""One cell's records, as the checks see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.core.checks import CHECKS, STRESS, stressed
from lora_parity.core.engines import ENGINES, EngineType
from lora_parity.results.model import Diagnosis, Finding
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import Item, Record


class SideRule:
    """How an unusual kind of subject or of kernels bears on a side's verdict. Each overrides what concerns it."""

    def risks(self) -> list[Diagnosis]:
        """Returns the problems in the side's files that are worth a warning, whatever the checks find."""
        return []

    def revised_cause(self, left: Side, check: str, finding: Finding, cause: Diagnosis | None) -> Diagnosis | None:
        """Returns why a check doesn't agree with `left`. `cause` is what the evidence would mean for a usual side."""
        return cause

    def objection(self, side: Side, *, judges_adapter: bool) -> Finding | None:
        """Returns why the side has not earned `agree`, although every check agrees."""
        return None

    def loaded(self, side: Side) -> dict[str, Any]:
        """Returns what its cell should say was loaded, beyond what any one record says."""
        return {}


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
    #: Each module that the adapter has a low-rank update for.
    adapter_places: Sequence[ModulePlace] = ()
    #: Whether its engine is given the adapter to apply. If not, the weights that it loads hold the adapter already.
    applies_adapter: bool = True
    #: Whether its engine compiles the model, whose blocks are then not called one by one and can't be traced.
    compiled: bool = False
    rules: Sequence[SideRule] = ()

    @property
    def case_records(self) -> dict[str, Record]:
        """The records of the spec's own cases, without those of the stress cases."""
        return {name: record for name, record in self.records.items() if not name.startswith(STRESS)}

    @property
    def file_problems(self) -> list[Diagnosis]:
        """All that a look at its files found, and that is worth a warning."""
        problems = list(self.adapter_problems)
        for rule in self.rules:
            problems += rule.risks()
        return problems

    def first_failure(self, names: Iterable[str]) -> Record | None:
        """Returns the first of these records that it has and that is not `ok`."""
        for name in names:
            if name in self.records and not self.records[name].ok:
                return self.records[name]
        return None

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
