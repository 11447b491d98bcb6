"""A search along one package's history, with the rest of the environment held still."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from lora_parity.environments.history import History
from lora_parity.environments.lock import Lock
from lora_parity.environments.resolve import Wish
from lora_parity.jobs.blame import blame
from lora_parity.jobs.lab import Lab
from lora_parity.jobs.symptoms import CRASHES, Difference, SameEnds, Symptom, Trial
from lora_parity.plan import Run
from lora_parity.results.searches import Located, Probe
from lora_parity.results.values import PACKAGES
from lora_parity.search.bisect import Crew, Step, every_step, first_step
from lora_parity.search.boundaries import direction
from lora_parity.spec.versions import brief, requirement
from lora_parity.threads import side_by_side

#: The command that shows a difference again, given the two sides with the one towards the good end first.
Again = Callable[[tuple[str, Run], tuple[str, Run], Difference], str]


@dataclass(frozen=True)
class Found:
    #: From the oldest on.
    boundaries: list[Located]
    probes: list[Probe]
    #: Requirements that keep the good end's answers.
    pin: list[str]
    notes: list[str]
    #: The first run past the first step.
    past: Run | None


class Line:
    """`wish` is what each probe asks for, but for the package's own pin."""

    def __init__(self, lab: Lab, history: History, wish: Wish, good: Run, bad: Run | None = None) -> None:
        self._lab = lab
        self._history = history
        self._wish = wish
        self._good = good
        self._runs = {history.points[0]: good} | ({history.points[-1]: bad} if bad else {})
        self._scope = lab.whole
        self._notes: list[str] = []

    def run(self, point: str) -> Run:
        """Where the held packages are too old or new to work with a release, it gets those of its own time."""
        if point not in self._runs:
            run = self._add(point, self._wish)
            if self._broken(run):
                listed = {name: pin for name, pin in self._wish.held.items() if name in self._wish.also}
                dated = self._add(
                    point, dataclasses.replace(self._wish, held=listed, since=self._wish.since if listed else None)
                )
                if dated.lock and dated.lock != run.lock and not self._broken(dated):
                    self._notes.append(
                        f"{run.label} fails with the good end's packages, so it has those of its own time."
                    )
                    run, dated = dated, run
                self._lab.set_aside(dated)
            self._runs[point] = run
        return self._runs[point]

    def _broken(self, run: Run) -> bool:
        trouble = self._lab.trouble(run, self._scope)
        return bool(run.lock and trouble and trouble[0] in (*CRASHES, "build_failed"))

    def _add(self, point: str, wish: Wish) -> Run:
        planner, package, value = self._lab.planner, self._history.package, self._history.value(point)
        variant, label = self._good.variant.pinning({package: value}), f"{package} {brief(value)}"

        def find_lock() -> Lock:
            assert self._good.lock
            own = dataclasses.replace(wish, pins=wish.pins | planner.wheels.pins({package: value}))
            # Which build of torch it takes is settled anew for each release.
            first = dataclasses.replace(self._good.lock.target, torch_backend=None)
            return planner.lock(variant, own, list(dict.fromkeys([first, *planner.targets(variant)])), label)

        return planner.add(variant, label, find_lock)

    def search(self, symptom: Symptom, again: Again, *, every: bool, exhaustive: bool = False) -> Found:
        self._scope = symptom.scope
        points, package = self._history.points, self._history.package
        trial = Trial(self._lab, symptom, self.run, points[0])
        jury = trial.jury
        crew = Crew(self._lab.width, lambda chosen: side_by_side(self.run, chosen, self._lab.width))
        if every:
            steps = every_step(points, jury, crew, exhaustive=exhaustive)
        else:
            steps = list(filter(None, [first_step(points, jury, crew)]))
        for end in (points[0], points[-1]):
            if not exhaustive and (obstacle := jury.obstacle(end)):
                raise SameEnds(f"{self.run(end).label} can't be an end: {obstacle.rstrip('.')}.")
        if not steps and not exhaustive and not jury.differ(points[0], points[-1]):
            raise SameEnds(f"The ends don't differ: measured again, {package} {points[0]} and {points[-1]} agree.")
        located = [
            self._locate(step, symptom, trial, again) if jury.differ(points[step[0]], points[step[1]]) else []
            for step in steps
        ]
        if not any(located) and jury.differ(points[0], points[-1]):
            where = "".join(f" It crosses the tolerance from {points[low]} to {points[high]}." for low, high in steps)
            self._notes.append(
                f"The ends differ, but no two neighbours do: the difference builds up in small steps.{where}"
            )
        by_age = points if self._history.forward else points[::-1]
        return Found(
            [boundary for group in (located if self._history.forward else located[::-1]) for boundary in group],
            [dataclasses.replace(trial.probe(point, point), position=by_age.index(point)) for point in [*jury.repeats]],
            self._pin(points[steps[0][0]], located[0]) if steps else [],
            self._notes,
            self.run(points[steps[0][1]]) if steps else None,
        )

    def _pin(self, point: str, boundaries: list[Located]) -> list[str]:
        lock = self.run(point).lock
        assert lock
        names = [self._history.package, *(boundaries[0].blame.packages if boundaries else ())]
        return [requirement(name, lock.value(name)) for name in names if name in lock.pins]

    def _locate(self, step: Step, symptom: Symptom, trial: Trial[str], again: Again) -> list[Located]:
        history, lab = self._history, self._lab
        near, *inside, far = history.points[step[0] : step[1] + 1]
        before, after = (near, far) if history.forward else (far, near)
        older, newer = self.run(before), self.run(after)
        assert older.lock and newer.lock
        hidden = {point: str(trial.jury.obstacle(point)) for point in (inside if history.forward else inside[::-1])}
        blamed = blame(lab, symptom, history.package, self.run(near), self.run(far))

        def change(difference: Difference) -> list[bool]:
            """Against the reference; or against the good end, where the reference can't tell the sides apart."""
            verdicts = (
                [symptom.shows(side, right, difference) for side in (older, newer)]
                for right in (lab.plan.runs[0], self._good)
            )
            return next(filter(any, verdicts), [False, False])

        return [
            Located(
                axis=PACKAGES + history.package,
                package=history.package,
                before=before,
                after=after,
                exact=not hidden,
                change=direction(*change(difference)),
                check=difference.check,
                adapter=difference.adapter,
                also_moved=sorted(older.lock.moved(newer.lock) - {history.package}),
                cells=[lab.cell(side, difference.adapter) for side in (older, newer)],
                reason=difference.reason,
                agreeing=difference.agreeing,
                figures=difference.figures,
                hidden_by=hidden,
                blame=blamed,
                command=again((near, self.run(near)), (far, self.run(far)), difference),
                commit=history.repository.subject(after) if history.repository else None,
            )
            for difference in symptom.differences(older, newer)
        ]
