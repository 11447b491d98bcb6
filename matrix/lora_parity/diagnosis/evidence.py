"""What a cause is drawn from, and the pieces of evidence that several rungs use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lora_parity.checks.comparison import Comparison
from lora_parity.checks.sides import Side
from lora_parity.results.values import Diagnosis, Finding

#: Scores the script in the reference with these keys of the adapter's config replaced. None if that can't be done.
Trial = Callable[[dict[str, Any]], Side | None]

#: What the left and the right side are called.
NAMES = ("the reference", "this run")


def no_trial(_changes: dict[str, Any]) -> None:
    return None


@dataclass(frozen=True)
class Evidence:
    comparison: Comparison
    findings: Mapping[str, Finding]
    trial: Trial = no_trial
    names: tuple[str, str] = NAMES

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.comparison.left, self.comparison.right

    def agrees(self, check: str) -> bool:
        return check in self.findings and self.findings[check].status == "agree"


def other_source(evidence: Evidence, kind: str) -> Diagnosis | None:
    """`kind` is model or adapter."""
    left, right = evidence.sides
    if left.sources.get(kind) == right.sources.get(kind):
        return None
    return Diagnosis("settings", f"the two sides are given different {kind}s", f"give both the same {kind}")


def other_settings(evidence: Evidence) -> Diagnosis | None:
    left, right = (side.generation for side in evidence.sides)
    names = [name for name in {**left, **right} if left.get(name) != right.get(name)]
    if not names:
        return None
    told = ", ".join(f"{name} is {right.get(name, 'unset')} against {left.get(name, 'unset')}" for name in names)
    return Diagnosis("settings", f"the two sides have different settings: {told}", "give both the same settings")
