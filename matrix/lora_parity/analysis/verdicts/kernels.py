"""Holds what a verdict needs where an engine ran without a GPU: on its CPU code, or in Triton's interpreter."""

from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.records.sides import Side, SideRule
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding


@dataclass(frozen=True)
class InterpreterRule(SideRule):
    """Such a run is meant to test the LoRA kernels, so it agrees only if one of them ran."""

    #: Whether the spec itself asks for the interpreter.
    asked_for: bool

    def objection(self, side: Side, *, judges_adapter: bool) -> Finding | None:
        if "kernels" not in side.loaded or not side.applies_adapter:
            return None
        if not (judges_adapter or self.asked_for):
            return None
        if any("lora" in kernel for kernel in _launched(side)):
            return None
        return coded_finding("inconclusive", "no_lora_kernel")

    def loaded(self, side: Side) -> dict[str, Any]:
        return {"kernels": _launched(side)} if "kernels" in side.loaded else {}


def _launched(side: Side) -> list[str]:
    """Returns the names of the kernels that ran for any of the side's records."""
    names = set()
    for record in side.records.values():
        names.update(record.loaded.get("kernels", ()))
    return sorted(names)


class CpuCodeRule(SideRule):
    """For an engine whose code for the CPU, and not that for a GPU, is known to apply an adapter to other requests."""

    def revised_cause(
        self, left: Side, right: Side, check: str, finding: Finding, cause: Diagnosis | None
    ) -> Diagnosis | None:
        if cause and cause.code == "neighbours_adapter":
            return coded_cause("neighbours_adapter_on_cpu", **cause.fields)
        return cause
