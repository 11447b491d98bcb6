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

#: No point is measured more often than this.
MOST_REPEATS = 3
#: What the user is told about a point whose measurements contradict each other.
UNSTABLE = "its answers vary from run to run"


@dataclass(frozen=True)
class Vote:
    """Holds the outcome of comparing two measurements."""

    differs: bool
    #: Whether it is close enough to the tolerance for noise to have decided it.
    near: bool = False


class Oracle(Protocol[P_contra]):
    """Measures points and compares them. Repeats count from 0, and each is a measurement of its own."""

    def obstacle(self, point: P_contra, repeat: int) -> str | None:
        """Measures the point. Returns why that measurement can't be used, if it can't."""

    def compare(self, one: tuple[P_contra, int], other: tuple[P_contra, int]) -> Vote:
        """Compares two usable measurements, each of which is given as a point and a repeat."""


class MajorityVote(Generic[P]):
    """Answers a search's questions by what most of an oracle's measurements say."""

    def __init__(self, oracle: Oracle[P], already: Callable[[P], int] = lambda _: 1) -> None:
        """`already` says how often an earlier search had a point measured."""
        self._already = already
        self._measure = functools.cache(oracle.obstacle)
        self._compare = functools.cache(oracle.compare)
        #: How often each point has been measured, in the order in which they were first tried.
        self.repeats: dict[P, int] = {}

    @property
    def measurements(self) -> int:
        """Returns how many measurements there are. While this stays the same, so does every answer."""
        return sum(self.repeats.values())

    def obstacle(self, point: P) -> str | None:
        """Returns why the point can't be used, or None if it can."""
        if self.trusted(point):
            return None
        return self._usual_obstacle(point) or UNSTABLE

    def trusted(self, point: P) -> list[int]:
        """Returns the repeats to go by: the only one if it is usable, or of several, those that another bears out."""
        usable = [repeat for repeat, obstacle in enumerate(self._obstacles(point)) if obstacle is None]
        if self.repeats[point] == 1:
            return usable
        return [repeat for repeat in usable if self._is_borne_out(point, repeat, usable)]

    def confirm(self, point: P) -> bool:
        """Repeats the point until two measurements say the same. Returns whether that had not been done yet."""
        if self._count(point) > 1:
            return False
        self.repeats[point] = 2
        is_settled = self.trusted(point) or self._usual_obstacle(point)
        if not is_settled:
            self.repeats[point] = MOST_REPEATS
            # This makes the further measurement now, and not whenever it is first needed.
            self._obstacles(point)
        return True

    def confirm_one(self, points: Iterable[P]) -> bool:
        """Confirms only the first point that needs it, since its outcome may make the others needless.

        Returns whether there was such a point.
        """
        return any(self.confirm(point) for point in points)

    def differ(self, one: P, other: P) -> bool | None:
        """Returns whether the two points differ, or None if either can't be used."""
        if one == other:
            return False if self.trusted(one) else None
        if any(vote.near for vote in self._votes(one, other)):
            self.confirm(one)
            self.confirm(other)
        outcomes = {vote.differs for vote in self._votes(one, other)}
        if len(outcomes) > 1:
            self.repeats[one] = MOST_REPEATS
            self.repeats[other] = MOST_REPEATS
        votes = self._votes(one, other)
        if not votes:
            return None
        return 2 * sum(vote.differs for vote in votes) > len(votes)

    def _count(self, point: P) -> int:
        """Returns how often the point is measured, and notes it as tried."""
        if point not in self.repeats:
            self.repeats[point] = self._already(point)
        return self.repeats[point]

    def _obstacles(self, point: P) -> list[str | None]:
        """Makes each of the point's measurements that is still due. Returns for each why it can't be used, or None."""
        return [self._measure(point, repeat) for repeat in range(self._count(point))]

    def _usual_obstacle(self, point: P) -> str | None:
        """Returns the point's first obstacle, if most of its measurements met one."""
        obstacles = [obstacle for obstacle in self._obstacles(point) if obstacle]
        if 2 * len(obstacles) > self.repeats[point]:
            return obstacles[0]
        return None

    def _is_borne_out(self, point: P, repeat: int, usable: list[int]) -> bool:
        """Returns whether another of the point's usable measurements agrees with this one."""
        others = [other for other in usable if other != repeat]
        return any(not self._compare((point, repeat), (point, other)).differs for other in others)

    def _votes(self, one: P, other: P) -> list[Vote]:
        """Compares each trusted measurement of one point with each of the other, which is measured only if needed."""
        votes = []
        for repeat in self.trusted(one):
            for other_repeat in self.trusted(other):
                votes.append(self._compare((one, repeat), (other, other_repeat)))
        return votes
