"""Finds the change to the trainer's side after which it scores a server's rollouts as the server did.

Rounding differs between the two sides by an amount that is not known. So no threshold is trusted to tell a small fault
from noise: a cause is named only if it makes the difference much smaller, which rounding can't.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lora_parity.core.tolerances import Limits
from lora_parity.live.gaps import (
    LogprobGap,
    centred,
    differences,
    flat,
    served_logprobs,
    share_of,
    standard_errors_nearer,
)
from lora_parity.live.policy import Logprobs, Policy, Weights
from lora_parity.live.server import Rollout
from lora_parity.live.verdict import LiveCause

#: A cause must make the mean difference this many times smaller.
TIMES_SMALLER = 2.0
#: Known weights need only do this much, if they do it token after token: by this many standard errors of the mean.
TIMES_SMALLER_IF_STEADY = 1.3
STEADY = 4.0
#: A fitted scale or temperature must bring the rest within the limits, or make it this many times smaller.
TIMES_SMALLER_IF_FITTED = 10.0
#: Early in training, older weights are much like a smaller scale. A fitted cause must beat those by this factor.
FITTED_HANDICAP = 1.5
#: A fitted factor that is nearer to 1 than this is taken to be 1.
LEAST_CHANGE = 0.02
NEAR_SCALE = 0.8
MOST_FITTING_STEPS = 8
#: Between two scales that are nearer than this share, logprobs may differ more by rounding than by the scale.
LEAST_SECANT = 0.15
#: The fitting of a scale ends once a step changes it by less than this.
SETTLED = 0.0001


@dataclass(frozen=True)
class Explanation:
    """A cause, and the difference that is left once it is allowed for."""

    cause: LiveCause
    left_over: LogprobGap
    #: Whether one of the cause's values was chosen so that it fits.
    fitted: bool = False
    #: Whether the difference gets smaller at so many of the tokens that it can't be chance.
    steady: bool = False

    def times_smaller_needed(self, limits: Limits) -> float:
        """Returns by which factor it must make the difference smaller, to be proved."""
        if self.fitted and not self.left_over.is_within(limits):
            return TIMES_SMALLER_IF_FITTED
        return TIMES_SMALLER_IF_STEADY if self.steady else TIMES_SMALLER


class ScoredRollouts:
    """A server's rollouts, with the logprobs that the trainer's model gives them at its temperature."""

    def __init__(self, policy: Policy, rollouts: Sequence[Rollout], temperature: float) -> None:
        self._policy = policy
        self._rollouts = rollouts
        self._temperature = temperature
        self.served = served_logprobs(rollouts)
        self.trained = policy.logprobs(rollouts, temperature)
        self.gap = LogprobGap.between(self.served, self.trained)

    def logprobs_with(self, weights: Weights) -> Logprobs:
        return self._policy.logprobs(self._rollouts, self._temperature, weights)

    def gap_with(self, weights: Weights) -> LogprobGap:
        """Returns how far the server is from the model when that has these weights."""
        return LogprobGap.between(self.served, self.logprobs_with(weights))

    def best_explanation(
        self, versions: dict[str, list[Weights]], limits: Limits, widest: Limits
    ) -> Explanation | None:
        """Returns the cause that leaves the least over, if any is proved.

        `versions` has other weights of the adapter, under the words for where they come from. `limits` are those of
        the dtypes that the two sides are known to have, and `widest` those of any that they may have.
        """
        proved = []
        for explanation in self._explanations(versions, limits):
            left_over = explanation.left_over
            needed = explanation.times_smaller_needed(limits)
            if left_over.is_within(widest) and needed * left_over.mean_abs < self.gap.mean_abs:
                proved.append(explanation)
        return min(proved, key=_weighted_left_over, default=None)

    def _explanations(self, versions: dict[str, list[Weights]], limits: Limits) -> Iterator[Explanation]:
        for source, all_weights in versions.items():
            for weights in all_weights:
                logprobs = self.logprobs_with(weights)
                left_over = LogprobGap.between(self.served, logprobs)
                steady = standard_errors_nearer(self.served, logprobs, self.trained) >= STEADY
                yield Explanation(LiveCause.of("stale_adapter", source=source), left_over, steady=steady)
        base = self.logprobs_with(self._policy.scaled(0))
        yield Explanation(LiveCause.of("adapter_ignored"), LogprobGap.between(self.served, base))
        # Logprobs are far from linear in the scale, so a fit from afar can miss a near one.
        yield from self._other_scale(0.0, base)
        yield from self._other_scale(NEAR_SCALE, self.logprobs_with(self._policy.scaled(NEAR_SCALE)))
        yield from self._other_sampling(limits)

    def _other_scale(self, last_factor: float, last: Logprobs) -> Iterator[Explanation]:
        """Fits the adapter's scale by the secant method, from its logprobs at one other factor and as it is."""
        factor, logprobs = 1.0, self.trained
        for _ in range(MOST_FITTING_STEPS):
            step = (factor - last_factor) * share_of(differences(logprobs, last), differences(self.served, logprobs))
            if not math.isfinite(step) or abs(step) < SETTLED or abs(factor + step - 1) < LEAST_CHANGE:
                break
            if abs(step) > LEAST_SECANT * abs(factor):
                last_factor, last = factor, logprobs
            factor += step
            logprobs = self.logprobs_with(self._policy.scaled(factor))
        if min(abs(factor), abs(factor - 1)) >= LEAST_CHANGE:
            cause = LiveCause.of("adapter_scaled", factor=factor)
            yield Explanation(cause, LogprobGap.between(self.served, logprobs), fitted=True)

    def _other_sampling(self, limits: Limits) -> Iterator[Explanation]:
        """Fits the temperature, which stretches the distances between the logprobs of one position."""
        stretch = share_of(flat(centred(self.trained)), flat(centred(self.served)))
        if not stretch > 0:
            return
        logprobs = self.trained
        cause = LiveCause.of("logprobs_truncated")
        if abs(stretch - 1) >= LEAST_CHANGE:
            temperature = self._temperature / stretch
            logprobs = self._policy.logprobs(self._rollouts, temperature)
            cause = LiveCause.of("logprobs_temperature", served=temperature, trained=self._temperature)
            yield Explanation(cause, LogprobGap.between(self.served, logprobs), fitted=True)

        # Top-k and top-p raise all of a position's logprobs alike. Centring hides some noise too, so it must hide much.
        without_offsets = LogprobGap.between(centred(self.served), centred(logprobs))
        if not self.gap.is_within(limits) and TIMES_SMALLER_IF_FITTED * without_offsets.mean_abs < self.gap.mean_abs:
            yield Explanation(cause, without_offsets, fitted=True)


def _weighted_left_over(explanation: Explanation) -> float:
    return explanation.left_over.mean_abs * (FITTED_HANDICAP if explanation.fitted else 1)
