"""Plans the runs that `isolate` tries: the good list of packages, with some of the bad list's changes made."""

import dataclasses

from lora_parity.analysis.searches.delta_debugging import GOOD, Changes
from lora_parity.core.errors import InputError, JobError, RunFailure
from lora_parity.envs.history import History, commits_between, releases_between
from lora_parity.envs.lock import Lock, commit_time
from lora_parity.envs.mixing import MixedLocks
from lora_parity.envs.resolve import LockRequest
from lora_parity.runner.plan import Run
from lora_parity.spec.pins import PinFile
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import GIT, git_parts
from lora_parity.workflows.search.ends import SameEnds
from lora_parity.workflows.search.history import HistorySearch
from lora_parity.workflows.search.session import SearchSession


class MixedRuns:
    """The runs between two lists of packages, and the releases between each culprit's two versions."""

    def __init__(self, session: SearchSession, variant: Variant, good: PinFile, bad: PinFile) -> None:
        """Resolves and plans both ends. Raises JobError if one can't be installed, or if they are the same."""
        self._session = session
        self._variant = variant
        self._runs: dict[Changes, Run] = {}
        self.locks = _resolve_ends(session, variant, good, bad)
        for note in self.locks.notes:
            session.listener.note(note)
        if not self.locks.changes:
            raise SameEnds(f"The ends don't differ: {good.path} and {bad.path} come to the same packages here.")
        self.all_changes = frozenset(self.locks.changes)
        self.good = self.run(GOOD)
        self.bad = self.run(self.all_changes)

    def lock(self, changes: Changes) -> Lock:
        """Returns the lock of the good end with these changes made."""
        return dataclasses.replace(self.locks.lock(changes), origins=self._session.planner.wheels.origins)

    def run(self, changes: Changes) -> Run:
        """Returns the run of the good end with these changes made. The first call plans it."""
        if changes not in self._runs:
            lock = self.lock(changes)
            names = [*self._variant.pins, *self.locks.changes]
            variant = self._variant.pinning({name: lock.value(name) for name in names if name in lock.pins})
            self._runs[changes] = self._session.planner.add(variant, self.locks.label(changes), lambda: lock)
        return self._runs[changes]

    def history_search(self, culprit: str, without_culprit: Changes | None, cause: Changes) -> HistorySearch:
        """Returns a search among the culprit's releases, from the cause without it to the whole cause.

        Raises InputError if there are no such releases to go through.
        """
        if without_culprit is None:
            raise InputError("the other culprits don't run without it.")
        history = self._history(culprit, self.lock(without_culprit), self.lock(cause))
        request = self._request_between(culprit, without_culprit)
        return HistorySearch(self._session, history, request, self.run(without_culprit), self.run(cause))

    def _request_between(self, culprit: str, without_culprit: Changes) -> LockRequest:
        """Returns the request for the culprit's releases, in which what only the lists pin gives way if it must."""
        request = self.locks.request(without_culprit)
        pinned_by_spec = {name for name in self._variant.pins if name not in self.all_changes}
        firm = pinned_by_spec.union(request.force)
        pins = {name: pin for name, pin in request.pins.items() if name in firm or commit_time(pin)}
        unpinned = {*request.pins, *request.also} - pins.keys() - {culprit}
        held = self.lock(without_culprit).pins
        return dataclasses.replace(request, pins=pins, also=tuple(sorted(unpinned)), held=held)

    def _history(self, package: str, good: Lock, bad: Lock) -> History:
        """Returns the package's releases or commits from one lock to the other, or raises InputError."""
        if package not in good.pins or package not in bad.pins:
            raise InputError("only one end has it.")
        good_value = good.value(package)
        bad_value = bad.value(package)
        if not good_value.startswith(GIT) and not bad_value.startswith(GIT):
            return releases_between(self._session.plan.index, package, good_value, bad_value)
        good_url, good_commit = git_parts(good_value)
        bad_url, bad_commit = git_parts(bad_value)
        if good_url != bad_url:
            raise InputError("its two ends don't come from one repository.")
        repository = self._session.planner.wheels.repository(good_url)
        return commits_between(repository, package, good_commit, bad_commit)


def _resolve_ends(session: SearchSession, variant: Variant, good: PinFile, bad: PinFile) -> MixedLocks:
    """Resolves both lists for one target: the first that suits both, or else the good end's first."""
    planner = session.planner
    good_targets = planner.targets(variant.pinning(good.pins))
    bad_targets = planner.targets(variant.pinning(bad.pins))
    shared_targets = [target for target in good_targets if target in bad_targets]
    target = (shared_targets or good_targets)[0]
    try:
        good_pins = planner.wheels.pins(good.pins)
        bad_pins = planner.wheels.pins(bad.pins)
        return MixedLocks(planner.resolver, session.plan.index, planner.request(variant), target, good_pins, bad_pins)
    except RunFailure as failure:
        raise JobError(f"A pinned commit can't be installed: {failure}") from failure
