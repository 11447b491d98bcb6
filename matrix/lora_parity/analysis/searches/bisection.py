"""Searches along a line of points, from the good end to the bad one, for the steps at which the answers change.

Each search asks for every vote again on every round, so a measurement that a repeat overturns needs no undoing.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.searches.voting import MajorityVote, P

#: The indices of two points that differ, with nothing usable between them. All of a step has been confirmed.
Step = tuple[int, int]


@dataclass(frozen=True)
class ParallelProbes:
    """Says how many points can be measured at once, and what does so before they are voted on."""

    width: int = 1
    measure: Callable[[list[Any]], object] = lambda _: None


#: Measures one point at a time, when it is voted on.
ALONE = ParallelProbes()


def first_step(points: Sequence[P], voting: MajorityVote[P], parallel: ParallelProbes = ALONE) -> Step | None:
    """Returns where the points stop agreeing with the good end, or None if the ends agree or one can't be used."""
    good = points[0]
    last = len(points) - 1
    tried = [0, last]
    while True:
        measurements_before = voting.measurements
        differs = {index: voting.differ(good, points[index]) for index in tried}
        if not differs[last]:
            return None
        if voting.measurements != measurements_before:
            # A new measurement may have overturned a vote that was taken before it.
            continue

        high = min(index for index in tried if differs[index])
        low = max(index for index in tried if index < high and differs[index] is False)
        chosen = _next_probes((low, high), tried, parallel.width)
        if chosen:
            parallel.measure([points[index] for index in chosen])
            tried += chosen
        elif not voting.confirm_one([points[high], points[low], good, *points[low:high]]):
            return low, high


def every_step(
    points: Sequence[P], voting: MajorityVote[P], parallel: ParallelProbes = ALONE, *, exhaustive: bool = False
) -> list[Step]:
    """Returns the steps that are found by splitting wherever two neighbours among the tried points differ.

    A fault that came and went between two tried points is found only by the `exhaustive` search, which tries them all.
    """
    tried = set(range(len(points))) if exhaustive else {0, len(points) - 1}
    parallel.measure([points[index] for index in sorted(tried)])
    while True:
        measurements_before = voting.measurements
        usable = [index for index in sorted(tried) if voting.obstacle(points[index]) is None]
        steps = [(low, high) for low, high in itertools.pairwise(usable) if voting.differ(points[low], points[high])]
        if voting.measurements != measurements_before:
            # A new measurement may have overturned a vote that was taken before it.
            continue

        chosen = _probes_in_steps(steps, tried, parallel.width)
        if chosen:
            parallel.measure([points[index] for index in chosen])
            tried.update(chosen)
        elif not any(voting.confirm_one(points[low : high + 1]) for low, high in steps):
            return steps


def _probes_in_steps(steps: Sequence[Step], tried: Collection[int], count: int) -> list[int]:
    """Returns up to `count` indices to try, shared evenly among the first steps that still hold an untried point."""
    wide_steps = [step for step in steps if _next_probes(step, tried, 1)][:count]
    chosen = []
    for step in wide_steps:
        chosen += _next_probes(step, tried, count // len(wide_steps))
    return chosen


def _next_probes(step: Step, tried: Collection[int], count: int) -> list[int]:
    """Returns up to `count` untried indices inside the step.

    They are spread evenly over the longest stretch that is left, since releases that don't work tend to come in runs.
    """
    low, high = step
    tried_inside = [index for index in tried if low < index < high]
    stretches = itertools.pairwise(sorted({low, *tried_inside, high}))
    start, end = max(stretches, key=lambda stretch: stretch[1] - stretch[0])
    spread = {start + (end - start) * number // (count + 1) for number in range(1, count + 1)}
    return sorted(spread - {start})
