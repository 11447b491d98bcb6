"""Finds, by delta debugging, the fewest of the changes between two environments that break agreement.

A point is a set of changes made to the good environment, so the empty set is the good end. Points are closed: they
hold every change that the resolver needs along with the others.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lora_parity.analysis.searches.voting import MajorityVote

Changes = frozenset[str]
#: Returns these changes with all that must move with them, or None if they can't be installed at all.
Close = Callable[[Changes], "Changes | None"]
GOOD: Changes = frozenset()


@dataclass(frozen=True)
class MinimalChanges:
    """Holds one cause: changes that together break agreement, and of which each is needed for that."""

    #: The culprits, with all that must move with them.
    point: Changes
    #: Each culprit, with what is left of `point` without it; None if that could not be tried.
    culprits: dict[str, Changes | None]


@dataclass(frozen=True)
class Isolation:
    """Holds the result of a search."""

    causes: list[MinimalChanges]
    #: The largest points that leave out a culprit of every cause, and agree with the good end.
    agreeing: list[Changes]


class Isolator:
    """Searches among a list of changes for those that break agreement."""

    def __init__(
        self, changes: Sequence[str], likely: Collection[str], close: Close, voting: MajorityVote[Changes]
    ) -> None:
        """`changes` come in the order in which to suspect them, and the `likely` ones are first tried by themselves."""
        self._changes = changes
        self._likely = likely
        self._close = functools.cache(close)
        self._voting = voting

    def isolate(self) -> Isolation:
        """Returns every cause that is enough by itself. There are none if the ends don't differ."""
        causes: list[MinimalChanges] = []
        while True:
            measurements_before = self._voting.measurements
            agreeing, differing = self._try_without_causes(causes)
            if differing is None:
                if not causes or self._is_settled(agreeing, measurements_before):
                    return Isolation(causes, agreeing)
                continue
            cause = self.shrink(differing)
            without_each_culprit = [rest for rest in cause.culprits.values() if rest is not None]
            # Each cause multiplies the points to try, so none is kept while a repeat could overturn it.
            if self._is_settled([cause.point, *without_each_culprit, GOOD], measurements_before):
                causes.append(cause)

    def shrink(self, point: Changes) -> MinimalChanges:
        """Returns a part of a point that differs, which still differs and in which every culprit is needed."""
        suspects, point = self._delta_debug(point)
        culprits = {}
        for change in suspects:
            leader = self._leader(change, point)
            culprits[leader] = self._without(point, frozenset([change]))
        for culprit, rest in culprits.items():
            differs = self._differs(rest)
            if rest is not None and differs:
                # The cause is among the changes that this one dragged along.
                return self.shrink(rest)
            if differs is None:
                culprits[culprit] = None
        return MinimalChanges(point, culprits)

    def _is_settled(self, points: Sequence[Changes], measurements_before: int) -> bool:
        """Returns whether the points are all confirmed, with nothing new measured. It confirms one that isn't."""
        if self._voting.confirm_one(points):
            return False
        return self._voting.measurements == measurements_before

    def _try_without_causes(self, causes: list[MinimalChanges]) -> tuple[list[Changes], Changes | None]:
        """Tries the largest points that these causes don't explain, which each leave out one culprit of every cause.

        Returns no points and the first that differs; or, if none does, those that agree and None.
        """
        choices = itertools.product(*(cause.culprits for cause in causes))
        agreeing = []
        for left_out in dict.fromkeys(map(frozenset, choices)):
            rest = self._without(frozenset(self._changes), left_out)
            differs = self._differs(rest)
            if differs:
                return [], rest
            if rest is not None and differs is False:
                agreeing.append(rest)
        return agreeing, None

    def _differs(self, point: Changes | None) -> bool | None:
        """Returns whether the point differs from the good end, or None if it can't be used.

        This is for a point that has no substitute, so one crash must not rule it out.
        """
        if point is None:
            return None
        if self._voting.obstacle(point):
            self._voting.confirm(point)
        return self._voting.differ(GOOD, point)

    def _delta_debug(self, point: Changes) -> tuple[list[str], Changes]:
        """Returns the changes that are left when no part of them can be dropped, with the point that they close to."""
        suspects = [change for change in self._changes if change in point]
        likely_suspects = [change for change in suspects if change in self._likely]
        candidates = [likely_suspects]
        part_count = 1
        while True:
            smaller = self._first_differing(candidates, suspects, point)
            if smaller is not None:
                suspects, point = smaller
                is_complement = candidates.index(suspects) >= part_count
                # After a complement, the parts that are left stay as fine as they were.
                part_count = part_count - 1 if is_complement else 2
            elif part_count >= len(suspects):
                return suspects, point
            else:
                part_count *= 2
            part_count = min(max(part_count, 2), len(suspects))
            candidates = _parts_and_complements(suspects, part_count)

    def _first_differing(
        self, candidates: list[list[str]], suspects: list[str], point: Changes
    ) -> tuple[list[str], Changes] | None:
        """Returns the first candidate that is fewer than the suspects and still differs, with its closed point."""
        for candidate in candidates:
            if not 0 < len(candidate) < len(suspects):
                continue
            closed = self._close(frozenset(candidate))
            if closed is not None and closed <= point and self._voting.differ(GOOD, closed):
                return candidate, closed
        return None

    def _leader(self, change: str, point: Changes) -> str:
        """Returns the first in order of the changes that only resolve together with this one. It stands for all."""
        group = self._close(frozenset([change]))
        if group is None:
            return change
        for other in self._changes:
            if other in point and other in group and self._close(frozenset([other])) == group:
                return other
        return change

    def _without(self, point: Changes, left_out: Changes) -> Changes | None:
        """Returns as much of the point as can be had while the changes that are `left_out` are not made."""
        allowed = point - left_out
        wanted = [change for change in self._changes if change in allowed]
        kept = self._grow([], wanted, allowed)
        return self._close(frozenset(kept))

    def _grow(self, kept: list[str], wanted: list[str], allowed: Changes) -> list[str]:
        """Returns `kept` with those of the `wanted` changes that need only changes that are `allowed`."""
        closed = self._close(frozenset(kept + wanted))
        if closed is not None and closed <= allowed:
            return kept + wanted
        if len(wanted) <= 1:
            return kept
        half = len(wanted) // 2
        kept = self._grow(kept, wanted[:half], allowed)
        return self._grow(kept, wanted[half:], allowed)


def _parts_and_complements(changes: list[str], count: int) -> list[list[str]]:
    """Returns the changes in so many parts of about equal size, and then for each part all the changes outside it."""
    parts = []
    complements = []
    for number in range(count):
        start = len(changes) * number // count
        end = len(changes) * (number + 1) // count
        parts.append(changes[start:end])
        complements.append(changes[:start] + changes[end:])
    return parts + complements
