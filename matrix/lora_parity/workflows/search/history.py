"""A search along one package's history, with the rest of the environment held still."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

from lora_parity.analysis.boundaries import direction
from lora_parity.analysis.searches.bisection import ParallelProbes, Step, every_step, first_step
from lora_parity.analysis.searches.delta_debugging import GOOD, Changes, Isolator
from lora_parity.core.text import listed, some
from lora_parity.core.threads import side_by_side
from lora_parity.envs.history import History
from lora_parity.envs.lock import Lock
from lora_parity.envs.resolve import LockRequest
from lora_parity.results.model import PACKAGES
from lora_parity.results.searches import Blame, Probe, SearchBoundary
from lora_parity.runner.plan import Run
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import brief, requirement
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Difference, ProbeOracle, SameEnds, Symptom


def blame(session: SearchSession, symptom: Symptom, package: str, near: Run, far: Run) -> Blame:
    """Tests whether a boundary is its package's doing, or that of the packages that had to move with it.

    The resolver can't separate them, so releases are swapped between the two locks. `near` is towards the good end.
    """
    assert near.lock and far.lock
    before, after = near.lock, far.lock
    moved = before.moved(after) - {package}
    if "torch" in moved | {package}:
        moved -= {*before.torch_packages, *after.torch_packages} - {"torch"}
    # A run that crashed can't say what it had imported.
    known = session.imported(near) and session.imported(far)
    suspects = sorted(moved & session.imported(near, far) if known else moved)
    python = ["python"] if before.target != after.target else []
    if not suspects + python:
        return Blame("package", [], "The engine imported none of them." if moved else "")
    everything = frozenset([package, *suspects])
    old, new = (f"{package} {brief(lock.value(package))}" for lock in (before, after))

    @functools.cache
    def run_of(point: Changes) -> Run:
        if point in (GOOD, everything):
            return far if point else near
        if package in point:
            lock, label = before.swapped(after, point), f"{new} with the other side's packages"
        else:
            lock, label = (
                after.swapped(before, everything - point),
                f"{old} with the other side's {some(sorted(point), 3)}",
            )
        pinned = near.variant.pinning({name: lock.value(name) for name in everything if name in lock.pins})
        variant = Variant(pinned.side, pinned.engine, pinned.axes | {"swapped": sorted(point)})
        return session.planner.add(variant, label, lambda: lock)

    voting = ProbeOracle(session, symptom, run_of, GOOD).voting
    others, alone = frozenset(suspects), frozenset([package])
    if suspects and voting.differ(GOOD, others) is False:
        return Blame("package", [], f"That is not the cause: with those releases and {old}, nothing changes.")
    if suspects and voting.differ(others, everything) is False:
        fewest = (
            suspects + python
            if python
            else [*Isolator(suspects, (), lambda point: point, voting).shrink(others).culprits]
        )
        return Blame(
            "others", fewest, f"The cause is {listed(fewest)}, not {package}: the change shows with {old} too."
        )
    if suspects and voting.differ(alone, everything) is False:
        return Blame("package", [], f"That is not the cause: {new} alone brings the change.")
    if suspects and voting.differ(GOOD, alone) is False and voting.obstacle(others) is None:
        return Blame("together", suspects, f"It takes {package} and {listed(suspects)} together.")
    why = (
        voting.obstacle(others) or voting.obstacle(alone) or "each side's part changes the answers"
        if suspects
        else "Python moved"
    )
    return Blame(
        "unknown",
        suspects + python,
        f"Can't tell {package} from {listed(suspects + python)}: swapped, {why.rstrip('.')}.",
    )


#: The command that shows a difference again, given the two sides with the one towards the good end first.
RerunCommand = Callable[[tuple[str, Run], tuple[str, Run], Difference], str]


@dataclass(frozen=True)
class HistoryFindings:
    #: From the oldest on.
    boundaries: list[SearchBoundary]
    probes: list[Probe]
    #: Requirements that keep the good end's answers.
    pin: list[str]
    notes: list[str]
    #: The first run past the first step.
    past: Run | None


class HistorySearch:
    """`request` is what each probe asks for, but for the package's own pin."""

    def __init__(
        self, session: SearchSession, history: History, request: LockRequest, good: Run, bad: Run | None = None
    ) -> None:
        self._session = session
        self._history = history
        self._request = request
        self._good = good
        self._runs = {history.points[0]: good} | ({history.points[-1]: bad} if bad else {})
        self._scope = session.whole
        self._notes: list[str] = []

    def run(self, point: str) -> Run:
        """Where the held packages are too old or new to work with a release, it gets those of its own time."""
        if point not in self._runs:
            run = self._add(point, self._request)
            if self._broken(run):
                listed = {name: pin for name, pin in self._request.held.items() if name in self._request.also}
                dated = self._add(
                    point,
                    dataclasses.replace(self._request, held=listed, since=self._request.since if listed else None),
                )
                if dated.lock and dated.lock != run.lock and not self._broken(dated):
                    self._notes.append(
                        f"{run.label} fails with the good end's packages, so it has those of its own time."
                    )
                    run, dated = dated, run
                self._session.set_aside(dated)
            self._runs[point] = run
        return self._runs[point]

    def _broken(self, run: Run) -> bool:
        trouble = self._session.trouble(run, self._scope)
        return bool(run.lock and trouble and (trouble.is_crash or trouble.status == "build_failed"))

    def _add(self, point: str, request: LockRequest) -> Run:
        planner, package, value = self._session.planner, self._history.package, self._history.value(point)
        variant, label = self._good.variant.pinning({package: value}), f"{package} {brief(value)}"

        def find_lock() -> Lock:
            assert self._good.lock
            own = dataclasses.replace(request, pins=request.pins | planner.wheels.pins({package: value}))
            # Which build of torch it takes is settled anew for each release.
            first = dataclasses.replace(self._good.lock.target, torch_backend=None)
            return planner.lock(variant, own, list(dict.fromkeys([first, *planner.targets(variant)])), label)

        return planner.add(variant, label, find_lock)

    def search(
        self, symptom: Symptom, again: RerunCommand, *, every: bool, exhaustive: bool = False
    ) -> HistoryFindings:
        self._scope = symptom.scope
        points, package = self._history.points, self._history.package
        trial = ProbeOracle(self._session, symptom, self.run, points[0])
        voting = trial.voting
        parallel = ParallelProbes(
            self._session.width, lambda chosen: side_by_side(self.run, chosen, self._session.width)
        )
        if every:
            steps = every_step(points, voting, parallel, exhaustive=exhaustive)
        else:
            steps = list(filter(None, [first_step(points, voting, parallel)]))
        for end in (points[0], points[-1]):
            if not exhaustive and (obstacle := voting.obstacle(end)):
                raise SameEnds(f"{self.run(end).label} can't be an end: {obstacle.rstrip('.')}.")
        if not steps and not exhaustive and not voting.differ(points[0], points[-1]):
            raise SameEnds(f"The ends don't differ: measured again, {package} {points[0]} and {points[-1]} agree.")
        located = [
            self._locate(step, symptom, trial, again) if voting.differ(points[step[0]], points[step[1]]) else []
            for step in steps
        ]
        if not any(located) and voting.differ(points[0], points[-1]):
            where = "".join(f" It crosses the tolerance from {points[low]} to {points[high]}." for low, high in steps)
            self._notes.append(
                f"The ends differ, but no two neighbours do: the difference builds up in small steps.{where}"
            )
        by_age = points if self._history.forward else points[::-1]
        return HistoryFindings(
            [boundary for group in (located if self._history.forward else located[::-1]) for boundary in group],
            [
                dataclasses.replace(trial.probe(point, point), position=by_age.index(point))
                for point in [*voting.repeats]
            ],
            self._pin(points[steps[0][0]], located[0]) if steps else [],
            self._notes,
            self.run(points[steps[0][1]]) if steps else None,
        )

    def _pin(self, point: str, boundaries: list[SearchBoundary]) -> list[str]:
        lock = self.run(point).lock
        assert lock
        names = [self._history.package, *(boundaries[0].blame.packages if boundaries else ())]
        return [requirement(name, lock.value(name)) for name in names if name in lock.pins]

    def _locate(
        self, step: Step, symptom: Symptom, trial: ProbeOracle[str], again: RerunCommand
    ) -> list[SearchBoundary]:
        history, session = self._history, self._session
        near, *inside, far = history.points[step[0] : step[1] + 1]
        before, after = (near, far) if history.forward else (far, near)
        older, newer = self.run(before), self.run(after)
        assert older.lock and newer.lock
        hidden = {point: str(trial.voting.obstacle(point)) for point in (inside if history.forward else inside[::-1])}
        blamed = blame(session, symptom, history.package, self.run(near), self.run(far))

        def change(difference: Difference) -> list[bool]:
            """Against the reference; or against the good end, where the reference can't tell the sides apart."""
            verdicts = (
                [symptom.shows(side, right, difference) for side in (older, newer)]
                for right in (session.plan.runs[0], self._good)
            )
            return next(filter(any, verdicts), [False, False])

        return [
            SearchBoundary(
                axis=PACKAGES + history.package,
                package=history.package,
                before=before,
                after=after,
                exact=not hidden,
                change=direction(*change(difference)),
                check=difference.check,
                adapter=difference.adapter,
                also_moved=sorted(older.lock.moved(newer.lock) - {history.package}),
                cells=[session.cell(side, difference.adapter) for side in (older, newer)],
                reason=difference.finding.reason,
                **difference.finding.coding,
                agreeing=difference.agreeing,
                figures=difference.finding.figures,
                hidden_by=hidden,
                blame=blamed,
                command=again((near, self.run(near)), (far, self.run(far)), difference),
                commit=history.repository.subject(after) if history.repository else None,
            )
            for difference in symptom.differences(older, newer)
        ]
