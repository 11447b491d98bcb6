"""How far logprobs may differ before it counts as a fault."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

#: measured: against float32. spread: among the reference's own runs. default: neither could be had.
Source = Literal["measured", "spread", "default", "spec"]


@dataclass(frozen=True)
class Tolerance:
    mean_abs: float
    max_abs: float
    #: How far the adapter's slope may lie from the healthy one.
    slope: float = 0.03
    source: Source = "default"
    #: The part of `mean_abs` that is noise, and so less sure the fewer tokens it is the mean of.
    noise: float = 0.0

    def mean_for(self, tokens: int) -> float:
        return self.mean_abs + float(FEW_TOKENS_FACTOR * self.noise / max(tokens, 1) ** 0.5)


#: From the finest dtype on. float32's is also the least of all measured tolerances, since other libraries and
#: hardware round in ways that the reference can't show.
DEFAULTS = {
    "float32": Tolerance(0.0005, 0.005),
    "float16": Tolerance(0.02, 0.25),
    "bfloat16": Tolerance(0.15, 2.0),
}
#: Measured noise times these is the tolerance.
MEAN_FACTOR = 2.0
MAX_FACTOR = 4.0
FEW_TOKENS_FACTOR = 6.0
#: In half precision, fewer distinct tokens than this can't show that two sides agree.
LEAST_TOKENS = 32
#: An adapter that moves logprobs by less than this on average does nothing.
NO_EFFECT = 0.0001
