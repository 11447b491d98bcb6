"""The runs between two lists of packages, and the line of releases between each culprit's two versions."""

from __future__ import annotations

import dataclasses

from lora_parity.environments.commits import commit_time
from lora_parity.environments.history import History, commits_between, releases_between
from lora_parity.environments.lock import Lock
from lora_parity.environments.mixing import Mixer
from lora_parity.errors import InputError, JobError, RunFailure
from lora_parity.jobs.lab import Lab
from lora_parity.jobs.line import Line
from lora_parity.jobs.symptoms import SameEnds
from lora_parity.plan import Run
from lora_parity.search.isolate import GOOD, Changes
from lora_parity.spec.pins import PinFile
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import GIT, git_parts


class Mixtures:
    def __init__(self, lab: Lab, variant: Variant, good: PinFile, bad: PinFile) -> None:
        self._lab = lab
        self._variant = variant
        self._runs: dict[Changes, Run] = {}
        planner = lab.planner
        targets = [planner.targets(variant.pinning(file.pins)) for file in (good, bad)]
        target = next((target for target in targets[0] if target in targets[1]), targets[0][0])
        try:
            pins = planner.wheels.pins(good.pins), planner.wheels.pins(bad.pins)
            self.mixer = Mixer(planner.resolver, lab.plan.index, planner.wish(variant), target, *pins)
        except RunFailure as failure:
            raise JobError(f"A pinned commit can't be installed: {failure}") from failure
        for note in self.mixer.notes:
            lab.listener.note(note)
        if not self.mixer.changes:
            raise SameEnds(f"The ends don't differ: {good.path} and {bad.path} come to the same packages here.")
        self.everything = frozenset(self.mixer.changes)
        self.good, self.bad = self.run(GOOD), self.run(self.everything)

    def lock(self, point: Changes) -> Lock:
        return dataclasses.replace(self.mixer.lock(point), origins=self._lab.planner.wheels.origins)

    def run(self, point: Changes) -> Run:
        if point not in self._runs:
            lock = self.lock(point)
            pins = {name: lock.value(name) for name in (*self._variant.pins, *self.mixer.changes) if name in lock.pins}
            self._runs[point] = self._lab.planner.add(
                self._variant.pinning(pins), self.mixer.label(point), lambda: lock
            )
        return self._runs[point]

    def line(self, culprit: str, rest: Changes | None, cause: Changes) -> Line:
        """From the cause without this culprit to the whole cause. Raises InputError if there is no such line."""
        if rest is None:
            raise InputError("the other culprits don't run without it.")
        history = self._history(culprit, self.lock(rest), self.lock(cause))
        wish = self.mixer.wish(rest)
        # What only the lists pin gives way where a release in between needs it to.
        firm = {*wish.force, *(name for name in self._variant.pins if name not in self.everything)}
        pins = {name: pin for name, pin in wish.pins.items() if name in firm or commit_time(pin)}
        also = tuple(sorted({*wish.pins, *wish.also} - pins.keys() - {culprit}))
        wish = dataclasses.replace(wish, pins=pins, also=also, held=self.lock(rest).pins)
        return Line(self._lab, history, wish, self.run(rest), self.run(cause))

    def _history(self, package: str, old: Lock, new: Lock) -> History:
        if package not in old.pins or package not in new.pins:
            raise InputError("only one end has it.")
        values = old.value(package), new.value(package)
        if not any(value.startswith(GIT) for value in values):
            return releases_between(self._lab.plan.index, package, *values)
        (url, good), (other_url, bad) = map(git_parts, values)
        if url != other_url:
            raise InputError("its two ends don't come from one repository.")
        return commits_between(self._lab.planner.wheels.repository(url), package, good, bad)
