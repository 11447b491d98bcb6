"""Joins the pure searches, which know only points such as releases, to the runs that measure those points."""

from collections.abc import Callable
from typing import Generic, Literal

from lora_parity.analysis.searches.voting import MajorityVote, P, Vote
from lora_parity.results.searches import Probe
from lora_parity.runner.plan import Run
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Symptom, first_reason


class ProbeOracle(Generic[P]):
    """Answers a majority vote's questions about points, by asking the symptom about the run of each."""

    def __init__(self, session: SearchSession, symptom: Symptom, run_of: Callable[[P], Run], good: P) -> None:
        self._session = session
        self._symptom = symptom
        self._run_of = run_of
        self._good = good
        self.voting: MajorityVote[P] = MajorityVote(self, self._measurements_to_start_with)

    def _measurements_to_start_with(self, point: P) -> int:
        """Returns how often an earlier search had the point measured, and at least 1."""
        return max(1, self._session.times_measured(self._run_of(point)))

    def obstacle(self, point: P, repeat: int) -> str | None:
        """Measures the point, and returns why that can't be used, if it can't. A new point gets a line of progress."""
        run = self._run_of(point)
        obstacle = self._symptom.obstacle(run, repeat)
        if not repeat and point != self._good:
            self._session.listener.note(f"{run.label}: {self._first_impression(run, obstacle)}")
        return obstacle

    def _first_impression(self, run: Run, obstacle: str | None) -> str:
        if obstacle:
            return f"stepped around ({obstacle})"
        good = self._session.last(self._run_of(self._good))
        if self._symptom.compare(good, (run, 0)).differs:
            return "differs from the good end"
        return "agrees with the good end"

    def compare(self, one: tuple[P, int], other: tuple[P, int]) -> Vote:
        one_point, one_repeat = one
        other_point, other_repeat = other
        return self._symptom.compare((self._run_of(one_point), one_repeat), (self._run_of(other_point), other_repeat))

    def probe(self, point: P, name: str) -> Probe:
        """Returns what the result keeps of a point that was tried."""
        run = self._run_of(point)
        verdict, reason = self._verdict(point)
        return Probe(name, verdict, reason, self._session.times_measured(run), self._session.cells(run))

    def _verdict(self, point: P) -> tuple[Literal["same", "differs", "unusable"], str]:
        """Returns how the point compares with the good end, and the reason."""
        obstacle = self.voting.obstacle(point)
        if obstacle:
            return "unusable", obstacle
        if not self.voting.differ(self._good, point):
            return "same", ""
        differences = self._symptom.differences(self._run_of(self._good), self._run_of(point))
        return "differs", first_reason(differences)
