"""How far logprobs may differ before it counts as a fault. docs/checks.md sets these beside the measured noise."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Tolerance:
    mean_abs: float
    max_abs: float


TOLERANCES = {
    "float32": Tolerance(0.0005, 0.005),
    "float16": Tolerance(0.02, 0.25),
    "bfloat16": Tolerance(0.15, 2.0),
}
#: An adapter that moves logprobs by less than this on average does nothing.
NO_EFFECT = 0.0001
