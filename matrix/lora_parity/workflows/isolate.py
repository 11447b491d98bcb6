"""Finds which of the differences between two environments breaks agreement."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from lora_parity.analysis.searches.delta_debugging import GOOD, Changes, Isolation, Isolator, MinimalChanges
from lora_parity.core.cache import Cache
from lora_parity.core.engines import families, main_packages
from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.existing import look_into
from lora_parity.envs.wheels import PackageSources
from lora_parity.results.folder import EVIDENCE, check_writable, lock_path
from lora_parity.results.searches import Change, CulpritGroup, Probe, Search, SearchBoundary, SearchResult
from lora_parity.runner import open_executor
from lora_parity.spec.environments import environment_meant
from lora_parity.spec.load import Spec
from lora_parity.spec.pins import PinFile, pins_of_environment, read_pins
from lora_parity.spec.versions import GIT, requirement
from lora_parity.workflows.search.blame import blame
from lora_parity.workflows.search.ends import SameEnds, SearchEnds, symptom_between
from lora_parity.workflows.search.mixtures import MixedRuns
from lora_parity.workflows.search.probes import ProbeOracle
from lora_parity.workflows.search.rerun import BoundarySide, rerun_command
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Difference, Symptom, first_reason
from lora_parity.workflows.search.variant import variant_to_search

CAME_AND_WENT = "In narrowing, a fault that came and went between two equal probes can be missed."


@dataclass(frozen=True)
class IsolateOptions:
    """What `isolate` is asked. Making one reads both ends, and raises InputError if either can't be used."""

    out: Path
    #: Each end is a list of packages, or an environment that has them.
    good: Path
    bad: Path
    #: It says whether to search each culprit's releases for every boundary.
    narrow: bool
    #: It says whether to look for a crash, and not for other answers.
    crash: bool
    #: If it is set, the spec's other adapters are left out.
    adapter: str | None
    refresh: bool
    good_list: PinFile = dataclasses.field(init=False)
    bad_list: PinFile = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "good_list", _read_list(self.good, "--good"))
        object.__setattr__(self, "bad_list", _read_list(self.bad, "--bad"))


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
    options = IsolateOptions(
        out=user_path(out),
        good=user_path(good),
        bad=user_path(bad),
        narrow=narrow,
        crash=crash,
        adapter=adapter,
        refresh=refresh,
    )
    return _isolate(spec, options, listener or LogListener())


def _read_list(path: Path, flag: str) -> PinFile:
    """Returns the packages that a file lists, or that an environment has.

    Of an environment only the list is taken, since the environments between the two ends have to be built anyway.
    """
    environment = environment_meant(str(path), flag)
    if environment is None:
        return read_pins(path)
    return pins_of_environment(path, look_into(Cache.default(), environment).pins)


def _isolate(spec: Spec, options: IsolateOptions, listener: Listener) -> SearchResult:
    good = options.good_list
    bad = options.bad_list
    for note in [*good.notes, *bad.notes]:
        listener.note(note)
    check_writable(options.out)
    package_sources = PackageSources(spec, Cache.default(), listener, refresh=options.refresh)
    variant = variant_to_search(spec, package_sources, listener, [*good.pins, *bad.pins])
    if families()[variant.family].programs and variant.package in good.pins | bad.pins:
        listener.note(f"In the lists, {variant.package} is taken to be the server, not a Python package of that name.")
    all_pins = [*good.pins.items(), *bad.pins.items()]
    package_sources.index.prefetch(name for name, pin in all_pins if not pin.startswith(GIT))
    with open_executor(spec.file, package_sources.cache, listener, refresh=options.refresh) as executor:
        end_variants = [variant.pinning(good.pins), variant.pinning(bad.pins)]
        session = SearchSession(spec, end_variants, package_sources, executor, listener, options.adapter)
        mixed = MixedRuns(session, variant, good, bad)
        session.start()
        ends = SearchEnds(mixed.good, mixed.bad, have_names=False)
        symptom = symptom_between(session, ends, crash=options.crash, follow_one=False)
        return _CulpritSearch(options, session, mixed, symptom).carry_out()


class _CulpritSearch:
    """A search among the changes between two ends that have been measured, and are known to differ."""

    def __init__(self, options: IsolateOptions, session: SearchSession, mixed: MixedRuns, symptom: Symptom) -> None:
        self._options = options
        self._session = session
        self._mixed = mixed
        self._symptom = symptom
        self._oracle = ProbeOracle(session, symptom, mixed.run, GOOD)
        self._imported = session.imported(mixed.good, mixed.bad)
        self._changed = _likeliest_first(mixed.locks.changes, self._imported)
        #: These changes have been seen to do no harm.
        self._cleared: set[str] = set()
        self._probes: list[Probe] = []
        self._notes = [*options.good_list.notes, *options.bad_list.notes, *mixed.locks.notes]

    def carry_out(self) -> SearchResult:
        """Finds the culprits, narrows them to releases if that is asked for, and writes the result folder."""
        isolation = self._find_causes()
        self._cleared.update(*isolation.agreeing)
        causes = [self._with_true_culprits(cause) for cause in isolation.causes]
        for changes in dict.fromkeys([GOOD, *self._oracle.voting.repeats]):
            self._probes.append(self._oracle.probe(changes, self._mixed.locks.label(changes)))
        boundaries = self._narrow(causes) if self._options.narrow else []
        # These are the fewest changes to take back, of those that were seen to be enough.
        most_that_agree = max(isolation.agreeing, key=len, default=GOOD)
        to_undo = [name for name in self._changed if name not in most_that_agree]
        good_lock = self._mixed.lock(GOOD)
        search = Search(
            job="isolate",
            good=str(self._options.good),
            bad=str(self._options.bad),
            checks=list(self._symptom.scope.checks),
            adapters=list(self._symptom.scope.adapters),
            tried=self._probes,
            pin=[requirement(name, good_lock.value(name)) for name in to_undo if name in good_lock.pins],
            remove=[name for name in to_undo if name not in good_lock.pins],
            notes=self._notes,
            causes=[self._culprit_group(cause) for cause in causes],
            changes=self._changes(causes),
        )
        return self._session.write(self._options.out, search, boundaries)

    def _find_causes(self) -> Isolation:
        """Returns the smallest sets of changes that break agreement. Raises SameEnds if there is none."""
        voting = self._oracle.voting
        isolation = Isolator(self._changed, self._imported, self._mixed.locks.close, voting).isolate()
        if isolation.causes:
            return isolation
        obstacle = voting.obstacle(GOOD) or voting.obstacle(self._mixed.all_changes)
        if obstacle:
            raise SameEnds(f"An end can't be used: {obstacle}.")
        raise SameEnds("The ends don't differ when repeated.")

    def _with_true_culprits(self, cause: MinimalChanges) -> MinimalChanges:
        """Returns the cause, with each culprit replaced by the packages that are really to blame for its part."""
        culprits: dict[str, Changes | None] = {}
        for culprit, without_culprit in cause.culprits.items():
            for name in self._really_to_blame(cause, culprit):
                culprits[name] = without_culprit
        return MinimalChanges(cause.point, culprits)

    def _really_to_blame(self, cause: MinimalChanges, culprit: str) -> list[str]:
        """Returns the culprit, or those of its companions that are to blame in its place.

        A culprit stands for all the changes that only resolve with it. Swapping those by hand may show which one it
        really is, or clear them.
        """
        without_culprit = cause.culprits[culprit]
        if without_culprit is None:
            return [culprit]
        companions = cause.point.difference(without_culprit, cause.culprits)
        if not companions:
            return [culprit]
        good = self._mixed.run(without_culprit)
        bad = self._mixed.run(cause.point)
        blamed = blame(self._session, self._symptom, culprit, good, bad)
        if blamed.cause == "others" and companions.issuperset(blamed.packages):
            return blamed.packages
        if blamed.cause == "package":
            self._cleared |= companions
        return [culprit]

    def _narrow(self, causes: list[MinimalChanges]) -> list[SearchBoundary]:
        """Returns every boundary among each culprit's releases. It also keeps those searches' probes and notes."""
        boundaries = []
        has_warned = False
        for cause in causes:
            for culprit, without_culprit in cause.culprits.items():
                try:
                    releases = self._mixed.history_search(culprit, without_culprit, cause.point)
                    findings = releases.search(self._symptom, self._rerun_command, every=True)
                except (InputError, SameEnds) as error:
                    self._notes.append(f"{culprit} was not narrowed to releases: {error}")
                    continue
                boundaries += findings.boundaries
                self._notes += findings.notes
                if not has_warned:
                    self._notes.append(CAME_AND_WENT)
                    has_warned = True
                self._keep_new_probes(culprit, findings.probes)
        return boundaries

    def _keep_new_probes(self, culprit: str, probes: list[Probe]) -> None:
        """Keeps the probes of a culprit's releases, but for those that were already tried as a set of changes."""
        already_tried = [probe.cells for probe in self._probes]
        for probe in probes:
            if probe.cells not in already_tried:
                self._probes.append(dataclasses.replace(probe, name=f"{culprit} {probe.name}"))

    def _rerun_command(self, good: BoundarySide, bad: BoundarySide, difference: Difference) -> str:
        """Returns the command that compares the two sides' locks, which the result folder keeps."""
        assert good.run.lock and bad.run.lock
        evidence = self._options.out / EVIDENCE
        good_lock = evidence / lock_path(good.run.lock.digest)
        bad_lock = evidence / lock_path(bad.run.lock.digest)
        arguments = ["--good", str(good_lock), "--bad", str(bad_lock), "--no-bisect"]
        return rerun_command(self._session, "isolate", arguments, difference)

    def _culprit_group(self, cause: MinimalChanges) -> CulpritGroup:
        differences = self._symptom.differences(self._mixed.good, self._mixed.run(cause.point))
        return CulpritGroup(
            culprits=list(cause.culprits),
            moved_with=sorted(cause.point.difference(cause.culprits)),
            each_needed=None not in cause.culprits.values(),
            reason=first_reason(differences),
        )

    def _changes(self, causes: list[MinimalChanges]) -> list[Change]:
        """Returns the verdict on each listed package that differs, and then the packages that neither list has."""
        good = self._mixed.lock(GOOD)
        bad = self._mixed.lock(self._mixed.all_changes)
        culprits: set[str] = set()
        for cause in causes:
            culprits.update(cause.culprits)
        unlisted = sorted({*good.pins, *bad.pins} - self._mixed.locks.listed)
        return [self._change(name, good, bad, culprits) for name in (*self._changed, *unlisted)]

    def _change(self, name: str, good_lock: Lock, bad_lock: Lock, culprits: set[str]) -> Change:
        good = good_lock.value(name) if name in good_lock.pins else None
        bad = bad_lock.value(name) if name in bad_lock.pins else None
        if name not in self._changed:
            return Change(name, good, bad, "assumed")
        if name in culprits:
            return Change(name, good, bad, "culprit")
        if name not in self._imported:
            return Change(name, good, bad, "not exercised")
        if name in self._cleared:
            return Change(name, good, bad, "cleared")
        return Change(name, good, bad, "not told apart")


def _likeliest_first(packages: list[str], imported: set[str]) -> list[str]:
    """Sorts packages so that those that the engine imported come first, and among them the main libraries."""
    rank = {name: position for position, name in enumerate(main_packages())}
    return sorted(packages, key=lambda name: (name not in imported, rank.get(name, len(rank))))
