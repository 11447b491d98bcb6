"""Searches along a line of points, from the good end to the bad one.

Each search asks for every vote again on every round, so a measurement that a repeat overturns needs no
undoing. A step is two positions with nothing usable between them, and all of it has been confirmed.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.searches.voting import MajorityVote, P

Step = tuple[int, int]


@dataclass(frozen=True)
class ParallelProbes:
    """How many points can be measured at once, and what does so before they are voted on."""

    width: int = 1
    measure: Callable[[list[Any]], object] = lambda _: None


ALONE = ParallelProbes()


def _untried(low: int, high: int, tried: Collection[int], count: int) -> list[int]:
    """Spread evenly over the longest stretch that is left, since releases that don't work tend to come in runs."""
    marks = sorted({low, high, *(at for at in tried if low < at < high)})
    start, end = max(itertools.pairwise(marks), key=lambda stretch: stretch[1] - stretch[0])
    return sorted({start + (end - start) * part // (count + 1) for part in range(1, count + 1)} - {start})


def first_step(points: Sequence[P], voting: MajorityVote[P], parallel: ParallelProbes = ALONE) -> Step | None:
    """Where the points stop agreeing with the good end. None if the ends don't differ, or one can't be used."""
    good, last = points[0], len(points) - 1
    tried = [0, last]
    while True:
        before = voting.measurements
        differs = {at: voting.differ(good, points[at]) for at in tried}
        if not differs[last]:
            return None
        if voting.measurements != before:
            continue
        high = min(at for at in tried if differs[at])
        low = max(at for at in tried if at < high and differs[at] is False)
        if chosen := _untried(low, high, tried, parallel.width):
            parallel.measure([points[at] for at in chosen])
            tried += chosen
        elif not voting.confirm_one([points[high], points[low], good, *points[low:high]]):
            return low, high


def every_step(
    points: Sequence[P], voting: MajorityVote[P], parallel: ParallelProbes = ALONE, *, exhaustive: bool = False
) -> list[Step]:
    """Splits wherever two neighbours among the tried points differ from each other."""
    tried = {*range(len(points))} if exhaustive else {0, len(points) - 1}
    parallel.measure([points[at] for at in sorted(tried)])
    while True:
        before = voting.measurements
        usable = [at for at in sorted(tried) if voting.obstacle(points[at]) is None]
        steps = [(low, high) for low, high in itertools.pairwise(usable) if voting.differ(points[low], points[high])]
        if voting.measurements != before:
            continue
        wide = [step for step in steps if _untried(*step, tried, 1)][: parallel.width]
        if chosen := [at for step in wide for at in _untried(*step, tried, parallel.width // len(wide))]:
            parallel.measure([points[at] for at in chosen])
            tried.update(chosen)
        elif not voting.confirm_one(point for low, high in steps for point in points[low : high + 1]):
            return steps
