"""Finds which of the differences between two environments breaks agreement."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from lora_parity.analysis.searches.delta_debugging import GOOD, Changes, Isolator, MinimalChanges
from lora_parity.core.cache import Cache
from lora_parity.core.engines import main_packages
from lora_parity.core.errors import InputError, JobError, RunFailure
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.envs.history import History, commits_between, releases_between
from lora_parity.envs.lock import Lock, commit_time
from lora_parity.envs.mixing import MixedLocks
from lora_parity.envs.runtimes.existing import look_into
from lora_parity.envs.wheels import PackageSources
from lora_parity.results import searches
from lora_parity.results.folder import EVIDENCE, check_writable, lock_path
from lora_parity.results.searches import Change, Probe, Search, SearchBoundary, SearchResult
from lora_parity.runner import open_executor
from lora_parity.runner.plan import Run
from lora_parity.spec.environments import environment_meant
from lora_parity.spec.load import Spec
from lora_parity.spec.pins import PinFile, pins_of_environment, read_pins
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import GIT, git_parts, requirement
from lora_parity.workflows.search.history import HistorySearch, RerunCommand, blame
from lora_parity.workflows.search.session import SearchSession, varied
from lora_parity.workflows.search.symptoms import Difference, ProbeOracle, SameEnds, Symptom, command, symptom_between


class MixedRuns:
    """The runs between two lists of packages, and the releases between each culprit's two versions."""

    def __init__(self, session: SearchSession, variant: Variant, good: PinFile, bad: PinFile) -> None:
        self._session = session
        self._variant = variant
        self._runs: dict[Changes, Run] = {}
        planner = session.planner
        targets = [planner.targets(variant.pinning(file.pins)) for file in (good, bad)]
        target = next((target for target in targets[0] if target in targets[1]), targets[0][0])
        try:
            pins = planner.wheels.pins(good.pins), planner.wheels.pins(bad.pins)
            self.locks = MixedLocks(planner.resolver, session.plan.index, planner.request(variant), target, *pins)
        except RunFailure as failure:
            raise JobError(f"A pinned commit can't be installed: {failure}") from failure
        for note in self.locks.notes:
            session.listener.note(note)
        if not self.locks.changes:
            raise SameEnds(f"The ends don't differ: {good.path} and {bad.path} come to the same packages here.")
        self.everything = frozenset(self.locks.changes)
        self.good, self.bad = self.run(GOOD), self.run(self.everything)

    def lock(self, point: Changes) -> Lock:
        return dataclasses.replace(self.locks.lock(point), origins=self._session.planner.wheels.origins)

    def run(self, point: Changes) -> Run:
        if point not in self._runs:
            lock = self.lock(point)
            pins = {name: lock.value(name) for name in (*self._variant.pins, *self.locks.changes) if name in lock.pins}
            self._runs[point] = self._session.planner.add(
                self._variant.pinning(pins), self.locks.label(point), lambda: lock
            )
        return self._runs[point]

    def line(self, culprit: str, rest: Changes | None, cause: Changes) -> HistorySearch:
        """From the cause without this culprit to the whole cause. Raises InputError if there is no such line."""
        if rest is None:
            raise InputError("the other culprits don't run without it.")
        history = self._history(culprit, self.lock(rest), self.lock(cause))
        request = self.locks.request(rest)
        # What only the lists pin gives way where a release in between needs it to.
        firm = {*request.force, *(name for name in self._variant.pins if name not in self.everything)}
        pins = {name: pin for name, pin in request.pins.items() if name in firm or commit_time(pin)}
        also = tuple(sorted({*request.pins, *request.also} - pins.keys() - {culprit}))
        request = dataclasses.replace(request, pins=pins, also=also, held=self.lock(rest).pins)
        return HistorySearch(self._session, history, request, self.run(rest), self.run(cause))

    def _history(self, package: str, old: Lock, new: Lock) -> History:
        if package not in old.pins or package not in new.pins:
            raise InputError("only one end has it.")
        values = old.value(package), new.value(package)
        if not any(value.startswith(GIT) for value in values):
            return releases_between(self._session.plan.index, package, *values)
        (url, good), (other_url, bad) = map(git_parts, values)
        if url != other_url:
            raise InputError("its two ends don't come from one repository.")
        return commits_between(self._session.planner.wheels.repository(url), package, good, bad)


CAME_AND_WENT = "In narrowing, a fault that came and went between two equal probes can be missed."


def isolate(
    spec: Spec,
    out: PathArgument,
    *,
    good: PathArgument,
    bad: PathArgument,
    narrow: bool = True,
    crash: bool = False,
    adapter: str | None = None,
    refresh: bool = False,
    listener: Listener | None = None,
) -> SearchResult:
    """Finds the fewest changes between two lists of packages that break agreement.

    With `narrow`, each culprit's releases are searched for every boundary.
    """
    out, good, bad, listener = user_path(out), user_path(good), user_path(bad), listener or LogListener()
    files = _pins(good, "--good"), _pins(bad, "--bad")
    notes = [note for file in files for note in file.notes]
    for note in notes:
        listener.note(note)
    check_writable(out)
    package_sources = PackageSources(spec, Cache.default(), listener, refresh=refresh)
    variant = varied(spec, package_sources, listener, [*files[0].pins, *files[1].pins])
    package_sources.index.prefetch(name for file in files for name, pin in file.pins.items() if not pin.startswith(GIT))
    with open_executor(spec.file, package_sources.cache, listener, refresh=refresh) as executor:
        session = SearchSession(
            spec, [variant.pinning(file.pins) for file in files], package_sources, executor, listener, adapter
        )
        return _search(
            session, MixedRuns(session, variant, *files), out, (good, bad), notes, narrow=narrow, crash=crash
        )


def _pins(given: Path, flag: str) -> PinFile:
    """Of an environment, only the list is taken. The environments between the two have to be built anyway."""
    if (environment := environment_meant(str(given), flag)) is None:
        return read_pins(given)
    return pins_of_environment(given, look_into(Cache.default(), environment).pins)


def _search(
    session: SearchSession,
    mixed: MixedRuns,
    out: Path,
    ends: tuple[Path, Path],
    notes: list[str],
    *,
    narrow: bool,
    crash: bool,
) -> SearchResult:
    locks = mixed.locks
    session.start()
    symptom = symptom_between(session, mixed.good, mixed.bad, crash=crash, follow=False)

    imported = session.imported(mixed.good, mixed.bad)
    rank = {name: at for at, name in enumerate(main_packages())}
    order = sorted(locks.changes, key=lambda name: (name not in imported, rank.get(name, len(rank))))
    trial = ProbeOracle(session, symptom, mixed.run, GOOD)
    isolation = Isolator(order, imported, locks.close, trial.voting).isolate()
    if not isolation.causes:
        obstacle = trial.voting.obstacle(GOOD) or trial.voting.obstacle(mixed.everything)
        raise SameEnds(f"An end can't be used: {obstacle}." if obstacle else "The ends don't differ when repeated.")
    cleared = {name for rest in isolation.agreeing for name in rest}
    causes = [_told_apart(session, symptom, mixed, cause, cleared) for cause in isolation.causes]

    def again(near: tuple[str, Run], far: tuple[str, Run], difference: Difference) -> str:
        locks = [str(out / EVIDENCE / lock_path(run.lock.digest)) for _, run in (near, far) if run.lock]
        return command(session, "isolate", difference, "--good", locks[0], "--bad", locks[1], "--no-bisect")

    notes += locks.notes
    probes = [trial.probe(point, locks.label(point)) for point in dict.fromkeys([GOOD, *trial.voting.repeats])]
    boundaries = _narrow(mixed, symptom, causes, again, probes, notes) if narrow else []
    # The fewest changes to take back, of those that were seen to be enough.
    undone = [name for name in order if name not in max(isolation.agreeing, key=len, default=GOOD)]
    old = mixed.lock(GOOD)
    search = Search(
        "isolate",
        str(ends[0]),
        str(ends[1]),
        list(symptom.scope.checks),
        list(symptom.scope.adapters),
        probes,
        [requirement(name, old.value(name)) for name in undone if name in old.pins],
        [name for name in undone if name not in old.pins],
        notes,
        causes=[_described(cause, symptom, mixed) for cause in causes],
        changes=_changes(mixed, order, {name for cause in causes for name in cause.culprits}, imported, cleared),
    )
    return session.write(out, search, boundaries)


def _told_apart(
    session: SearchSession, symptom: Symptom, mixed: MixedRuns, cause: MinimalChanges, cleared: set[str]
) -> MinimalChanges:
    """A culprit stands for all that only resolve with it. Swapping them by hand may show which one it really is."""
    culprits: dict[str, Changes | None] = {}
    for culprit, rest in cause.culprits.items():
        names = [culprit]
        if rest is not None and (group := cause.point - rest - cause.culprits.keys()):
            found = blame(session, symptom, culprit, mixed.run(rest), mixed.run(cause.point))
            if found.cause == "others" and group.issuperset(found.packages):
                names = found.packages
            elif found.cause == "package":
                cleared |= group
        culprits |= dict.fromkeys(names, rest)
    return MinimalChanges(cause.point, culprits)


def _narrow(
    mixed: MixedRuns,
    symptom: Symptom,
    causes: Iterable[MinimalChanges],
    again: RerunCommand,
    probes: list[Probe],
    notes: list[str],
) -> list[SearchBoundary]:
    """Adds to `probes` and `notes`."""
    boundaries = []
    for cause in causes:
        for culprit, rest in cause.culprits.items():
            try:
                found = mixed.line(culprit, rest, cause.point).search(symptom, again, every=True)
            except (InputError, SameEnds) as error:
                notes.append(f"{culprit} was not narrowed to releases: {error}")
                continue
            boundaries += found.boundaries
            notes += found.notes + [CAME_AND_WENT] * (CAME_AND_WENT not in notes)
            new = [probe for probe in found.probes if all(probe.cells != other.cells for other in probes)]
            probes += [dataclasses.replace(probe, name=f"{culprit} {probe.name}") for probe in new]
    return boundaries


def _described(cause: MinimalChanges, symptom: Symptom, mixed: MixedRuns) -> searches.CulpritGroup:
    differences = symptom.differences(mixed.good, mixed.run(cause.point))
    return searches.CulpritGroup(
        list(cause.culprits),
        sorted(cause.point - cause.culprits.keys()),
        None not in cause.culprits.values(),
        "".join(f"`{difference.check}`: {difference.finding.reason}" for difference in differences[:1]),
    )


def _changes(
    mixed: MixedRuns, order: list[str], culprits: set[str], imported: set[str], cleared: set[str]
) -> list[Change]:
    locks = mixed.lock(GOOD), mixed.lock(mixed.everything)

    def change(name: str) -> Change:
        good, bad = (lock.value(name) if name in lock.pins else None for lock in locks)
        if name not in order:
            return Change(name, good, bad, "assumed")
        if name in culprits:
            return Change(name, good, bad, "culprit")
        if name not in imported:
            return Change(name, good, bad, "not exercised")
        return Change(name, good, bad, "cleared" if name in cleared else "not told apart")

    return [change(name) for name in (*order, *sorted({*locks[0].pins, *locks[1].pins} - mixed.locks.listed))]
