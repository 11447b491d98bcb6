"""One cell's records, as the checks see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.core.checks import CHECKS, STRESS, stressed
from lora_parity.core.engines import ENGINES, Engine
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity_harness.images.prompts import KnownChats
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import Item, Record, coarsest


class SideRule:
    """How an unusual kind of subject or of kernels bears on a side's verdict. Each overrides what concerns it."""

    def risks(self) -> list[Diagnosis]:
        """Returns the problems in the side's files that are worth a warning, whatever the checks find."""
        return []

    def revised_cause(
        self, left: Side, right: Side, check: str, finding: Finding, cause: Diagnosis | None
    ) -> Diagnosis | None:
        """Returns why a check on `right` doesn't agree. `cause` is what the evidence would mean for a usual side."""
        return cause

    def objection(self, side: Side, *, judges_adapter: bool) -> Finding | None:
        """Returns why the side has not earned `agree`, although every check agrees."""
        return None

    def loaded(self, side: Side) -> dict[str, Any]:
        """Returns what its cell should say was loaded, beyond what any one record says."""
        return {}


@dataclass(frozen=True)
class Side:
    """One of the two runs in a comparison: its records, and what is known of how it was run."""

    #: Its records, under the names that `core.checks` gives them.
    records: Mapping[str, Record]
    #: The dtype that was asked for, which may be `auto`.
    dtype: str
    #: The generation settings that it was run with.
    generation: Mapping[str, Any]
    engine: Engine = ENGINES["hf"]
    #: The digests of its model, tokenizer and adapter.
    sources: Mapping[str, str] = field(default_factory=dict)
    adapter_config: Mapping[str, Any] = field(default_factory=dict)
    #: The problems that a look at the adapter's files found.
    adapter_problems: Sequence[Diagnosis] = ()
    #: The last part of the name of each module that the adapter has tensors for.
    adapter_modules: Sequence[str] = ()
    #: If it took only the first cases, this is how many.
    most_cases: int | None = None
    #: Each module that the adapter has a low-rank update for.
    adapter_places: Sequence[ModulePlace] = ()
    #: The modules in which the adapter has trained weights, for the tower and for the projector if it has any there.
    image_modules: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: It finds the images for the ids in its records.
    chats: KnownChats = field(default_factory=KnownChats)
    #: Whether its engine is given the adapter to apply. If not, the weights that it loads hold the adapter already.
    applies_adapter: bool = True
    #: Whether its engine compiles the model, whose blocks are then not called one by one and can't be traced.
    compiled: bool = False
    #: The rules that its kind of subject or of kernels adds to the verdict.
    rules: Sequence[SideRule] = ()

    @property
    def loaded(self) -> dict[str, Any]:
        """What the engine says that it loaded, from the first record that tells."""
        for record in self.records.values():
            if record.loaded:
                return record.loaded
        return {}

    @property
    def precision(self) -> str:
        """The dtype that its rounding is judged by: that of autocast, else the one asked for, else the one loaded.

        An engine that reads quantised files tells its own, such as `4-bit`.
        """
        loaded = self.loaded
        if "precision" in loaded:
            # A merged file and the base model that it is held against may be stored differently.
            return coarsest([record.loaded["precision"] for record in self.records.values() if record.loaded])
        if loaded.get("autocast"):
            return str(loaded["autocast"])
        if self.dtype == "auto":
            return str(loaded.get("dtype"))
        return self.dtype

    @property
    def case_records(self) -> dict[str, Record]:
        """The records of the spec's own cases, without those of the stress cases."""
        return {name: record for name, record in self.records.items() if not name.startswith(STRESS)}

    @property
    def stress_cases(self) -> list[str]:
        """The ids of the stress cases that it has records of, in the order of those records."""
        cases = [name.split("/")[1] for name in self.records if name.startswith(STRESS)]
        return list(dict.fromkeys(cases))

    @property
    def file_problems(self) -> list[Diagnosis]:
        """All that a look at its files found, and that is worth a warning."""
        problems = list(self.adapter_problems)
        for rule in self.rules:
            problems += rule.risks()
        return problems

    def modules_for_images(self, parts: Iterable[str] | None = None) -> list[str]:
        """Returns the adapter's modules in these of the tower and the projector, or in both."""
        return [name for part in parts or self.image_modules for name in self.image_modules[part]]

    def has(self, *names: str) -> bool:
        """Returns whether all of these records are there and `ok`."""
        return all(name in self.records and self.records[name].ok for name in names)

    def measured(self, check: str) -> bool:
        """Returns whether it has all the records that this check reads."""
        return self.has(*CHECKS[check].records)

    def first_failure(self, names: Iterable[str]) -> Record | None:
        """Returns the first of these records that it has and that is not `ok`."""
        for name in names:
            if name in self.records and not self.records[name].ok:
                return self.records[name]
        return None

    def items(self, name: str) -> list[Item]:
        """Returns the items of the record with this name."""
        return list(self.records[name].items)

    def scores(self, name: str) -> ScoreTable:
        """Returns the logprobs of the record with this name."""
        return ScoreTable.of(self.records[name].items)

    def first(self, count: int) -> Side:
        """Returns the side with only so many of the spec's cases."""
        records = dict(self.records)
        for check in CHECKS.values():
            name = check.records[-1]
            if name in records and not check.many_requests:
                record = self.records[name]
                records[name] = dataclasses.replace(record, items=record.items[:count])
        return dataclasses.replace(self, records=records)

    def stress(self, case: str) -> Side:
        """Returns the side as if this stress case were its only case."""
        prefix = stressed(case, "")
        records = {}
        for name, record in self.records.items():
            if name.startswith(prefix):
                records[name.removeprefix(prefix)] = record
        return dataclasses.replace(self, records=records)
