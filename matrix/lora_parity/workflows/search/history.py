"""Searches along one package's releases or commits, with the rest of the environment held still."""

import dataclasses
import itertools
from dataclasses import dataclass

from lora_parity.analysis.boundaries import direction
from lora_parity.analysis.searches.bisection import ParallelProbes, Step, every_step, first_step
from lora_parity.analysis.searches.voting import MajorityVote
from lora_parity.core.threads import side_by_side
from lora_parity.envs.history import History
from lora_parity.envs.lock import Lock
from lora_parity.envs.resolve import LockRequest
from lora_parity.reports.statement import with_full_stop
from lora_parity.results.model import PACKAGES
from lora_parity.results.searches import Probe, SearchBoundary
from lora_parity.runner.plan import Run
from lora_parity.spec.versions import requirement, short_label
from lora_parity.workflows.search.blame import blame
from lora_parity.workflows.search.ends import SameEnds
from lora_parity.workflows.search.probes import ProbeOracle
from lora_parity.workflows.search.rerun import BoundarySide, RerunCommand
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Difference, Symptom


@dataclass(frozen=True)
class HistoryFindings:
    """What a search along one package's history has found."""

    #: The oldest is first.
    boundaries: list[SearchBoundary]
    probes: list[Probe]
    #: These requirements keep the good end's answers.
    pin: list[str]
    notes: list[str]
    #: Counted from the good end, it is the first run whose answers have changed.
    first_changed: Run | None


class HistorySearch:
    """The runs of one package's releases or commits, which are called points, and the search among them."""

    def __init__(
        self, session: SearchSession, history: History, request: LockRequest, good: Run, bad: Run | None = None
    ) -> None:
        """Each point's lock is resolved from `request`, with the package's own pin added."""
        self._session = session
        self._history = history
        self._request = request
        self._good = good
        self._runs = {history.points[0]: good}
        if bad:
            self._runs[history.points[-1]] = bad
        #: A new run is tried on this, to see whether it works at all.
        self._scope = session.full_scope
        self._notes: list[str] = []

    def run(self, point: str) -> Run:
        """Returns the run for a point. The first call plans and measures it."""
        if point not in self._runs:
            run = self._plan(point, self._request)
            if self._is_broken(run):
                run = self._retry_with_packages_of_its_time(point, run)
            self._runs[point] = run
        return self._runs[point]

    def _retry_with_packages_of_its_time(self, point: str, broken: Run) -> Run:
        """Returns a run that works, or else `broken`. The held packages may be too old or new for this release."""
        request = self._request
        still_held = {name: pin for name, pin in request.held.items() if name in request.also}
        since = request.since if still_held else None
        retry = self._plan(point, dataclasses.replace(request, held=still_held, since=since))
        if not retry.lock or retry.lock == broken.lock or self._is_broken(retry):
            self._session.set_aside(retry)
            return broken
        self._notes.append(f"{broken.label} fails with the good end's packages, so it has those of its own time.")
        self._session.set_aside(broken)
        return retry

    def _is_broken(self, run: Run) -> bool:
        """Measures the run, and returns whether it has a lock but can't be built, crashes or hangs."""
        trouble = self._session.trouble(run, self._scope)
        if not run.lock or not trouble:
            return False
        return trouble.is_crash or trouble.status == "build_failed"

    def _plan(self, point: str, request: LockRequest) -> Run:
        planner = self._session.planner
        package = self._history.package
        value = self._history.value(point)
        variant = self._good.variant.pinning({package: value})
        label = f"{package} {short_label(value)}"

        def find_lock() -> Lock:
            assert self._good.lock
            pins = request.pins | planner.wheels.pins({package: value})
            # Which build of torch it takes is settled anew for each release.
            preferred_target = dataclasses.replace(self._good.lock.target, torch_backend=None)
            targets = list(dict.fromkeys([preferred_target, *planner.targets(variant)]))
            return planner.lock(variant, dataclasses.replace(request, pins=pins), targets, label)

        return planner.add(variant, label, find_lock)

    def search(
        self, symptom: Symptom, rerun: RerunCommand, *, every: bool, exhaustive: bool = False
    ) -> HistoryFindings:
        """Finds the boundary nearest the good end, or with `every` all of them. `exhaustive` tries each point."""
        self._scope = symptom.scope
        points = self._history.points
        oracle = ProbeOracle(self._session, symptom, self.run, points[0])
        voting = oracle.voting
        steps = self._find_steps(voting, every=every, exhaustive=exhaustive)
        if not exhaustive:
            self._require_different_ends(voting, steps)
        boundaries_by_step = [self._boundaries(step, symptom, voting, rerun) for step in steps]
        if not any(boundaries_by_step) and voting.differ(points[0], points[-1]):
            self._note_gradual_change(steps)
        oldest_first = boundaries_by_step if self._history.forward else boundaries_by_step[::-1]
        boundaries = list(itertools.chain.from_iterable(oldest_first))
        probes = self._probes(oracle)
        if not steps:
            return HistoryFindings(boundaries, probes, [], self._notes, None)
        last_unchanged, first_changed = steps[0]
        pin = self._pin(points[last_unchanged], boundaries_by_step[0])
        return HistoryFindings(boundaries, probes, pin, self._notes, self.run(points[first_changed]))

    def _find_steps(self, voting: MajorityVote[str], *, every: bool, exhaustive: bool) -> list[Step]:
        """Returns the pairs of positions between which the answers change, from the good end on."""
        points = self._history.points
        at_once = self._session.probes_at_once
        parallel = ParallelProbes(at_once, lambda chosen: side_by_side(self.run, chosen, at_once))
        if every:
            return every_step(points, voting, parallel, exhaustive=exhaustive)
        step = first_step(points, voting, parallel)
        return [step] if step else []

    def _require_different_ends(self, voting: MajorityVote[str], steps: list[Step]) -> None:
        """Raises SameEnds if, now that they have been measured again, the ends can't be used or don't differ."""
        good = self._history.points[0]
        bad = self._history.points[-1]
        for end in (good, bad):
            obstacle = voting.obstacle(end)
            if obstacle:
                raise SameEnds(f"{self.run(end).label} can't be an end: {with_full_stop(obstacle)}")
        if not steps and not voting.differ(good, bad):
            raise SameEnds(f"The ends don't differ: measured again, {self._history.package} {good} and {bad} agree.")

    def _note_gradual_change(self, steps: list[Step]) -> None:
        points = self._history.points
        note = "The ends differ, but no two neighbours do: the difference builds up in small steps."
        for start, end in steps:
            note += f" It crosses the tolerance from {points[start]} to {points[end]}."
        self._notes.append(note)

    def _probes(self, oracle: ProbeOracle[str]) -> list[Probe]:
        """Returns a probe for each point that was tried, in the order of trying."""
        history = self._history
        oldest_first = history.points if history.forward else history.points[::-1]
        probes = []
        for point in list(oracle.voting.repeats):
            probe = oracle.probe(point, point)
            probes.append(dataclasses.replace(probe, position=oldest_first.index(point)))
        return probes

    def _pin(self, point: str, boundaries: list[SearchBoundary]) -> list[str]:
        """Returns requirements that hold the package, and any others that share the blame, as they are at a point."""
        lock = self.run(point).lock
        assert lock
        names = [self._history.package]
        if boundaries:
            names += boundaries[0].blame.packages
        return [requirement(name, lock.value(name)) for name in names if name in lock.pins]

    def _boundaries(
        self, step: Step, symptom: Symptom, voting: MajorityVote[str], rerun: RerunCommand
    ) -> list[SearchBoundary]:
        """Returns a boundary for each adapter whose answers change at a step. There is none if its sides agree."""
        history = self._history
        start, end = step
        good_point, *stepped_around, bad_point = history.points[start : end + 1]
        if not voting.differ(good_point, bad_point):
            return []
        good = BoundarySide(good_point, self.run(good_point))
        bad = BoundarySide(bad_point, self.run(bad_point))
        older, newer = (good, bad) if history.forward else (bad, good)
        assert older.run.lock and newer.run.lock
        if not history.forward:
            stepped_around.reverse()
        hidden_by = {point: str(voting.obstacle(point)) for point in stepped_around}
        blamed = blame(self._session, symptom, history.package, good.run, bad.run)
        boundaries = []
        for difference in symptom.differences(older.run, newer.run):
            older_wrong, newer_wrong = self._which_are_wrong(symptom, older.run, newer.run, difference)
            boundary = SearchBoundary(
                axis=PACKAGES + history.package,
                package=history.package,
                before=older.point,
                after=newer.point,
                exact=not hidden_by,
                change=direction(older_wrong, newer_wrong),
                check=difference.check,
                adapter=difference.adapter,
                also_moved=sorted(older.run.lock.moved(newer.run.lock) - {history.package}),
                cells=[self._session.cell(side.run, difference.adapter) for side in (older, newer)],
                reason=difference.finding.reason,
                **difference.finding.coding,
                agreeing=difference.agreeing,
                figures=difference.finding.figures,
                hidden_by=hidden_by,
                blame=blamed,
                command=rerun(good, bad, difference),
                commit=history.repository.subject(newer.point) if history.repository else None,
            )
            boundaries.append(boundary)
        return boundaries

    def _which_are_wrong(self, symptom: Symptom, older: Run, newer: Run, difference: Difference) -> tuple[bool, bool]:
        """Returns whether each side is wrong. The reference is the judge, or the good end if that faults neither."""
        for right in (self._session.reference, self._good):
            older_wrong = symptom.shows(older, right, difference)
            newer_wrong = symptom.shows(newer, right, difference)
            if older_wrong or newer_wrong:
                return older_wrong, newer_wrong
        return False, False
