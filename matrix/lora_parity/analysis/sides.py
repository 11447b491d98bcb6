"""One cell's records, as the checks see them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora_parity.core.checks import CHECKS, STRESS, stressed
from lora_parity.core.engines import ENGINES, EngineType
from lora_parity.results.model import Diagnosis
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

    def has(self, *names: str) -> bool:
        return all(name in self.records and self.records[name].ok for name in names)

    def measured(self, check: str) -> bool:
        return self.has(*CHECKS[check].records)

    def items(self, name: str) -> list[Item]:
        return list(self.records[name].items)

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
