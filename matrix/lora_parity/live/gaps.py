"""Figures on the difference between two sides' logprobs of the same tokens."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from lora_parity.core.tolerances import Limits
from lora_parity.live.policy import Logprobs
from lora_parity.live.server import Rollout


@dataclass(frozen=True)
class LogprobGap:
    """The mean and the largest absolute difference. Both are infinite if a logprob is not a number."""

    mean_abs: float
    max_abs: float

    @classmethod
    def between(cls, left: Logprobs, right: Logprobs) -> "LogprobGap":
        gaps = [abs(difference) for difference in differences(left, right)]
        if not gaps or not all(map(math.isfinite, gaps)):
            return cls(math.inf, math.inf)
        return cls(fmean(gaps), max(gaps))

    def is_within(self, limits: Limits) -> bool:
        return self.mean_abs <= limits.mean_abs and self.max_abs <= limits.max_abs


def served_logprobs(rollouts: Sequence[Rollout]) -> Logprobs:
    """Returns the server's logprobs, in the order in which `Policy.logprobs` gives the model's."""
    logprobs = []
    for rollout in rollouts:
        logprobs += [list(candidates.values()) for candidates in rollout.candidates]
    return logprobs


def differences(left: Logprobs, right: Logprobs) -> list[float]:
    return [one - other for one, other in zip(flat(left), flat(right), strict=True)]


def flat(logprobs: Logprobs) -> list[float]:
    return list(itertools.chain.from_iterable(logprobs))


def centred(logprobs: Logprobs) -> Logprobs:
    """Returns each position's logprobs less their mean, which is alike whichever tokens share the probability."""
    return [[logprob - fmean(row) for logprob in row] for row in logprobs if len(row) > 1]


def share_of(direction: Sequence[float], within: Sequence[float]) -> float:
    """Returns how many times `direction` is found in `within`, by least squares. It is 0 if there is no direction."""
    length = math.fsum(value * value for value in direction)
    if not length:
        return 0.0
    return math.fsum(value * other for value, other in zip(direction, within, strict=True)) / length


def standard_errors_nearer(target: Logprobs, one: Logprobs, other: Logprobs) -> float:
    """Returns how sure it is that `one` is nearer to the target than `other`: Student's t, over the positions."""
    gains = []
    for target_row, one_row, other_row in zip(target, one, other, strict=True):
        gain = math.dist(target_row, other_row) - math.dist(target_row, one_row)
        gains.append(gain / math.sqrt(len(target_row)))
    if len(gains) < 2 or not all(map(math.isfinite, gains)):
        return 0.0
    spread = stdev(gains)
    return fmean(gains) / spread * math.sqrt(len(gains)) if spread else 0.0
