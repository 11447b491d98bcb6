"""Decides whether two points of a search differ, and repeats the measurements that can't be taken on trust.

A point is whatever the oracle can measure: a release, a commit, a set of changes. Once a point is confirmed, no
single wrong measurement of it can change an answer.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

P = TypeVar("P", bound=Hashable)
P_contra = TypeVar("P_contra", bound=Hashable, contravariant=True)

MOST_REPEATS = 3
UNSTABLE = "its answers vary from run to run"


@dataclass(frozen=True)
class Vote:
    differs: bool
    #: Close enough to the tolerance for noise to have decided it.
    near: bool = False


class Oracle(Protocol[P_contra]):
    """Repeats count from 0, and each is a measurement of its own."""

    def obstacle(self, point: P_contra, repeat: int) -> str | None:
        """Measures the point. Returns why that measurement can't be used, if it can't."""

    def compare(self, one: tuple[P_contra, int], other: tuple[P_contra, int]) -> Vote:
        """Two usable measurements, each as a point and a repeat."""


class MajorityVote(Generic[P]):
    def __init__(self, oracle: Oracle[P], already: Callable[[P], int] = lambda _: 1) -> None:
        """`already` says how often an earlier search had a point measured."""
        self._already = already
        self._obstacle = functools.cache(oracle.obstacle)
        self._compare = functools.cache(oracle.compare)
        #: How often each point has been measured, in the order in which they were first tried.
        self.repeats: dict[P, int] = {}

    @property
    def measurements(self) -> int:
        """While this stays the same, so does every answer."""
        return sum(self.repeats.values())

    def _obstacles(self, point: P) -> list[str | None]:
        return [self._obstacle(point, repeat) for repeat in range(self._count(point))]

    def _count(self, point: P) -> int:
        if point not in self.repeats:
            self.repeats[point] = self._already(point)
        return self.repeats[point]

    def trusted(self, point: P) -> list[int]:
        """The only measurement; or of several, those that another one bears out."""
        usable = [repeat for repeat, obstacle in enumerate(self._obstacles(point)) if obstacle is None]
        if self.repeats[point] == 1:
            return usable
        return [
            repeat
            for repeat in usable
            if any(not self._compare((point, repeat), (point, other)).differs for other in usable if other != repeat)
        ]

    def obstacle(self, point: P) -> str | None:
        if self.trusted(point):
            return None
        found = [obstacle for obstacle in self._obstacles(point) if obstacle]
        return found[0] if 2 * len(found) > self.repeats[point] else UNSTABLE

    def confirm(self, point: P) -> bool:
        """Repeats the point until two measurements say the same. Returns whether that had not been done yet."""
        if self._count(point) > 1:
            return False
        self.repeats[point] = 2
        if self.obstacle(point) == UNSTABLE:
            self.repeats[point] = MOST_REPEATS
            self._obstacles(point)
        return True

    def confirm_one(self, points: Iterable[P]) -> bool:
        """Confirms the first point that needs it, since its outcome may make the others needless."""
        return any(self.confirm(point) for point in points)

    def differ(self, one: P, other: P) -> bool | None:
        """None if either can't be used."""
        if one == other:
            return False if self.trusted(one) else None
        if any(vote.near for vote in self._votes(one, other)):
            self.confirm(one)
            self.confirm(other)
        if len({vote.differs for vote in self._votes(one, other)}) > 1:
            self.repeats[one] = self.repeats[other] = MOST_REPEATS
        votes = [vote.differs for vote in self._votes(one, other)]
        return 2 * sum(votes) > len(votes) if votes else None

    def _votes(self, one: P, other: P) -> list[Vote]:
        return [self._compare((one, a), (other, b)) for a in self.trusted(one) for b in self.trusted(other)]
