"""Delta debugging: of the changes between two environments, the fewest that break agreement.

A point is a set of changes made to the good environment, so the empty set is the good end. Points are closed: they
hold every change that the resolver needs along with the others.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lora_parity.analysis.searches.voting import MajorityVote

Changes = frozenset[str]
#: Adds what must move with these changes. None if they can't be installed at all.
Close = Callable[[Changes], "Changes | None"]
GOOD: Changes = frozenset()


@dataclass(frozen=True)
class MinimalChanges:
    #: The culprits, with all that must move with them.
    point: Changes
    #: Each culprit, with what is left of `point` without it; None if that could not be tried.
    culprits: dict[str, Changes | None]


@dataclass(frozen=True)
class Isolation:
    causes: list[MinimalChanges]
    #: The largest points that leave out a culprit of every cause, and agree with the good end.
    agreeing: list[Changes]


class Isolator:
    """`changes` come in the order in which to suspect them, and the `likely` ones are first tried by themselves."""

    def __init__(
        self, changes: Sequence[str], likely: Collection[str], close: Close, voting: MajorityVote[Changes]
    ) -> None:
        self._changes = changes
        self._likely = likely
        self._close = functools.cache(close)
        self._voting = voting

    def isolate(self) -> Isolation:
        """Every cause that is enough by itself. There are none if the ends don't differ."""
        causes: list[MinimalChanges] = []
        while True:
            before = self._voting.measurements
            agreeing, differing = self._beyond(causes)
            if differing is not None:
                cause = self.shrink(differing)
                rests = (rest for rest in cause.culprits.values() if rest is not None)
                # Each cause multiplies the points to try, so none is kept while a repeat could overturn it.
                if not self._voting.confirm_one([cause.point, *rests, GOOD]) and self._voting.measurements == before:
                    causes.append(cause)
            elif not causes or not (self._voting.confirm_one(agreeing) or self._voting.measurements != before):
                return Isolation(causes, agreeing)

    def _beyond(self, causes: list[MinimalChanges]) -> tuple[list[Changes], Changes | None]:
        """Of the largest points that these causes don't explain, those that agree, and one that doesn't."""
        agreeing = []
        for held in dict.fromkeys(map(frozenset, itertools.product(*(cause.culprits for cause in causes)))):
            rest = self._without(frozenset(self._changes), held)
            differs = self._differs(rest)
            if differs:
                return [], rest
            if rest is not None and differs is False:
                agreeing.append(rest)
        return agreeing, None

    def _differs(self, point: Changes | None) -> bool | None:
        """For a point that has no substitute, so that one crash must not rule it out."""
        if point is None:
            return None
        if self._voting.obstacle(point):
            self._voting.confirm(point)
        return self._voting.differ(GOOD, point)

    def shrink(self, point: Changes) -> MinimalChanges:
        """From a point that differs to one in which every culprit is needed."""
        asked, point = self._delta_debug(point)
        culprits = {self._leader(change, point): self._without(point, frozenset([change])) for change in asked}
        for culprit, rest in culprits.items():
            differs = self._differs(rest)
            # The cause is among the changes that this one dragged along.
            if rest is not None and differs:
                return self.shrink(rest)
            culprits[culprit] = None if differs is None else rest
        return MinimalChanges(point, culprits)

    def _delta_debug(self, point: Changes) -> tuple[list[str], Changes]:
        asked = [change for change in self._changes if change in point]
        candidates, count = [[change for change in asked if change in self._likely]], 1
        while True:
            for candidate in candidates:
                closed = self._close(frozenset(candidate)) if 0 < len(candidate) < len(asked) else None
                if closed is not None and closed <= point and self._voting.differ(GOOD, closed):
                    # After a complement, the parts that are left stay as fine as they were.
                    count = count - 1 if candidates.index(candidate) >= count else 2
                    asked, point = candidate, closed
                    break
            else:
                if count >= len(asked):
                    return asked, point
                count *= 2
            count = min(max(count, 2), len(asked))
            parts = [asked[len(asked) * at // count : len(asked) * (at + 1) // count] for at in range(count)]
            candidates = parts + [[change for change in asked if change not in part] for part in parts]

    def _leader(self, change: str, point: Changes) -> str:
        """Of changes that only resolve together, the first in order stands for all."""
        own = self._close(frozenset([change]))
        group = (other for other in self._changes if other in point and other in (own or ()))
        return next((other for other in group if self._close(frozenset([other])) == own), change)

    def _without(self, point: Changes, held: Changes) -> Changes | None:
        """As much of the point as can be had while the `held` changes are not made."""

        def fits(changes: Sequence[str]) -> bool:
            closed = self._close(frozenset(changes))
            return closed is not None and closed <= point - held

        def grow(kept: list[str], more: list[str]) -> list[str]:
            if fits(kept + more):
                return kept + more
            half = len(more) // 2
            return grow(grow(kept, more[:half]), more[half:]) if half else kept

        return self._close(frozenset(grow([], [change for change in self._changes if change in point - held])))
