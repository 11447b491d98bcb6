"""Resolves an entry's pins to a lock, as of the time of those pins.

A package is open if the entry doesn't pin it.
"""

import dataclasses
from dataclasses import dataclass, field
from datetime import datetime

from packaging.requirements import Requirement
from packaging.version import Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.engines import families
from lora_parity.core.errors import FailureStatus, RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.dated import DatedSolver
from lora_parity.envs.index import PYTHONS, Index
from lora_parity.envs.installer_settings import installer_settings
from lora_parity.envs.lock import Lock, Target, commit_time, cuda_of, in_layer, requirements, without
from lora_parity.envs.locked_programs import OwnPrograms
from lora_parity.envs.quirks import quirks
from lora_parity.envs.uv import Conflict, ResolverInput, Uv, UvError

#: Each pass learns from the last which dates and quirks apply. One or two usually settle it.
MOST_PASSES = 6


@dataclass(frozen=True)
class LockRequest:
    """What an entry asks of an environment. Cache keys hold these fields by name."""

    engines: tuple[str, ...]
    pins: dict[str, str]
    #: The packages whose pins hold whatever other packages require.
    force: tuple[str, ...]
    device: str
    #: Whether any check loads the model's weights.
    weights: bool
    #: Packages to install at no particular version.
    also: tuple[str, ...] = ()
    #: Versions that open packages keep if they can.
    held: dict[str, str] = field(default_factory=dict)
    #: The date limit is no earlier than this ISO time, or it would shut the held versions out.
    since: str | None = None
    #: Packages for which the date limit is lifted.
    undated: tuple[str, ...] = ()
    #: The packages that the entry's `settings` need.
    extras: tuple[str, ...] = ()
    #: The packages that an existing environment supplies. They and their own requirements stay out of the lock.
    supplied: dict[str, str] = field(default_factory=dict)
    #: The user's programs, which take the place of conda-forge's. They move no Python package, so no key holds them.
    own_programs: OwnPrograms | None = None

    def at_newest(self) -> list[str]:
        """Returns the engines' packages if no pin dates the request, which then stands for their newest releases."""
        if self.pins or self.held:
            return []
        return sorted({families()[engine].python_package for engine in self.engines})

    def needs(self) -> tuple[list[str], set[str]]:
        """Returns the engines' own requirements, and the packages that are left out because no weights are loaded."""
        engines = [families()[name] for name in self.engines]
        always: list[str] = []
        for_weights: list[str] = []
        for engine in engines:
            always += engine.requires
            for_weights += engine.with_weights
        always += self.extras
        can_go_without = all(engine.with_weights for engine in engines)
        if can_go_without and not self.weights:
            return always, {Requirement(line).name for line in for_weights}
        return always + for_weights, set()


@dataclass(frozen=True)
class ResolvedPins:
    """The answer for a request that has a solution. The cache stores these fields by name."""

    pins: dict[str, str]
    torch_packages: list[str]


@dataclass(frozen=True)
class NoSolution:
    """The answer for a request that has none. The cache stores these fields by name."""

    conflict: str
    #: Whether another Python might have one.
    about_python: bool


ResolverAnswer = ResolvedPins | NoSolution


class Resolver:
    """Makes locks. It keeps its answers in the cache, also for requests that have no solution."""

    def __init__(self, cache: Cache, index: Index, listener: Listener, *, refresh: bool = False) -> None:
        self._cache = cache
        self._index = index
        self._listener = listener
        self._uv = Uv(cache)
        self._solver = DatedSolver(cache, index)
        self._index_urls = installer_settings().indexes
        self._refresh = refresh
        self._answers: dict[str, ResolverAnswer] = {}

    def lock(self, request: LockRequest, targets: list[Target], label: str, neighbour: Lock | None = None) -> Lock:
        """Returns the lock for the first target that has wheels, or else for the first that resolves.

        Open packages keep the neighbour's versions if they can. `label` names the step for the user. Raises RunFailure.
        """
        self._check_released(request, targets[0])
        # Asking the index about every pin takes seconds, which the best Python is spared.
        look_for_wheels = len(targets) > 1 and targets[0].python != PYTHONS[0]
        needing_builds: list[Lock] = []
        conflicts = []
        for target in targets:
            answer = self._answer(request, target, label, neighbour)
            if isinstance(answer, ResolvedPins):
                lock = Lock(target, answer.pins, answer.torch_packages)
                if not look_for_wheels or self._has_wheels(lock):
                    return lock
                needing_builds.append(lock)
            elif answer.about_python or needing_builds:
                conflicts.append(answer.conflict)
            else:
                raise RunFailure("unresolvable", answer.conflict)
        if needing_builds:
            return needing_builds[0]
        raise RunFailure("unresolvable", conflicts[0])

    def date_of(self, request: LockRequest) -> str | None:
        """Returns the ISO time as of which the request is resolved: that of its newest pin, unless `since` is later."""
        limits = [self._solver.date_limit(package, pin) for package, pin in request.pins.items()]
        dates = [limit.isoformat() for limit in limits if limit]
        if request.since:
            dates.append(request.since)
        return max(dates, default=None)

    def holding(self, request: LockRequest, lock: Lock, origin: LockRequest) -> LockRequest:
        """Returns the request with its open packages held as they are in `lock`, which `origin` resolved to."""
        return dataclasses.replace(request, held=lock.pins, since=self.date_of(origin))

    def default_cuda(self, lock: Lock) -> str | None:
        """Returns the CUDA of the default index's build of the lock's torch release, or None if that is unknown."""
        torch = lock.pins["torch"]
        if "+" not in torch:
            return lock.cuda
        default_index = Target(lock.target.python, lock.target.platform)
        try:
            return cuda_of(self._solver.torch_layer_pins(Version(torch).public, default_index))
        except UvError:
            return None

    def _check_released(self, request: LockRequest, target: Target) -> None:
        for package, pin in _from_an_index(request.pins, target).items():
            if self._index.release(package, pin) is None:
                status: FailureStatus = "unresolvable" if self._index.answers_about(package) else "not_run"
                raise RunFailure(status, self._index.not_released(package, pin))

    def _has_wheels(self, lock: Lock) -> bool:
        """Returns False if some pin has wheels only for other Pythons. Its source may need any compiler."""
        key = digest("without wheels", lock.pins, lock.target.python, *self._index_urls)
        return not self._cache.remember("locks", key, lambda: self._packages_without_wheels(lock))

    def _packages_without_wheels(self, lock: Lock) -> list[str]:
        pins = _from_an_index(lock.pins, lock.target)
        self._index.prefetch(pins)
        packages = []
        for package, pin in pins.items():
            release = self._index.release(package, pin)
            if release and not release.suits(lock.target.python):
                packages.append(package)
        return packages

    def _answer(self, request: LockRequest, target: Target, label: str, neighbour: Lock | None) -> ResolverAnswer:
        """Returns the kept answer, or else resolves the request and keeps that."""
        newest = [self._index.newest(package) for package in request.at_newest()]
        asked = dataclasses.asdict(request)
        del asked["own_programs"]
        key = digest(asked, dataclasses.asdict(target), quirks().digest, *self._index_urls, *newest)
        if answer := self._kept_answer(key):
            return answer
        with self._cache.exclusive(f"lock-{key}"):
            # Another thread or job may have resolved it while this one waited.
            if answer := self._kept_answer(key):
                return answer
            with self._listener.step(f"resolving {label}"):
                answer = self._resolve(request, target, neighbour)
            self._cache.write("locks", key, dataclasses.asdict(answer))
            self._answers[key] = answer
        return answer

    def _kept_answer(self, key: str) -> ResolverAnswer | None:
        if key not in self._answers and not self._refresh:
            stored = self._cache.read("locks", key)
            if stored is not None:
                self._answers[key] = ResolvedPins(**stored) if "pins" in stored else NoSolution(**stored)
        return self._answers.get(key)

    def _resolve(self, request: LockRequest, target: Target, neighbour: Lock | None) -> ResolverAnswer:
        try:
            pins = self._resolve_preferring(request, target, _preferred_versions(request, neighbour))
            torch_layer = self._solver.torch_layer_pins(pins["torch"], target) if "torch" in pins else {}
        except Conflict as conflict:
            return NoSolution(str(conflict), conflict.about_python)
        except UvError as error:
            raise RunFailure("not_run", f"uv could not resolve it: {error}") from error
        return ResolvedPins(pins, [package for package in torch_layer if package in pins])

    def _resolve_preferring(self, request: LockRequest, target: Target, preferred: dict[str, str]) -> dict[str, str]:
        try:
            return self._resolve_until_settled(request, target, preferred)
        except Conflict:
            # uv gives up a preference by itself, unless it is a torch that is too old.
            preferred_torch = in_layer("torch", preferred)
            if not preferred_torch:
                raise
            return self._resolve_until_settled(request, target, without(preferred, preferred_torch))

    def _resolve_until_settled(self, request: LockRequest, target: Target, preferred: dict[str, str]) -> dict[str, str]:
        """Resolves again and again, since the versions that come out decide which quirks and dates apply."""
        known: dict[str, str | None] = {families()[engine].python_package: None for engine in request.engines}
        known |= request.pins
        last_question = None
        pins: dict[str, str] = {}
        for _ in range(MOST_PASSES):
            question = self._question(request, known, preferred)
            if question == last_question:
                break
            pins = self._solver.solve(question, target)
            last_question = question
            known = dict(pins)
        self._check_least_torch(request, pins, target)
        return pins

    def _question(self, request: LockRequest, known: dict[str, str | None], preferred: dict[str, str]) -> ResolverInput:
        """Returns what to ask uv. `known` has the versions that are known so far, and None for those that are not."""
        required, left_out = request.needs()
        left_out |= request.supplied.keys()
        pinned = without(request.pins, left_out)
        requires = [line for line in required if Requirement(line).name not in pinned]
        requires += requirements(pinned)
        requires += request.also
        constraints: list[str] = []
        excludes = sorted(left_out)
        installed = {package: version for package, version in known.items() if package not in left_out}
        for rule in quirks().applying(installed | request.supplied, request.device):
            requires += rule.require
            constraints += rule.constrain
            excludes += [package for package in rule.exclude if package not in pinned]
        forced = {package: pin for package, pin in pinned.items() if package in request.force}
        date = self.date_of(request)
        return ResolverInput(
            requires=requires,
            constraints=constraints,
            overrides=requirements(forced),
            excludes=excludes,
            preferred=preferred,
            date_limit=datetime.fromisoformat(date) if date else None,
            package_limits=self._package_limits(request, pinned, known),
            wants_newest=bool(request.at_newest()),
        )

    def _package_limits(
        self, request: LockRequest, pinned: dict[str, str], known: dict[str, str | None]
    ) -> dict[str, datetime | None]:
        """Returns the exceptions to the date limit. Pinned packages have none, and some follow another's date."""
        limits: dict[str, datetime | None] = dict.fromkeys([*pinned, *request.undated])
        if request.supplied:
            # Only the training libraries are dated, all alike. A further pass would fetch the index's pages again.
            return limits
        for follower, leader in quirks().dated_by.items():
            leader_version = known.get(leader)
            if leader_version and follower not in pinned and follower not in request.held:
                limits[follower] = self._solver.date_limit(leader, leader_version)
        return limits

    def _check_least_torch(self, request: LockRequest, pins: dict[str, str], target: Target) -> None:
        """Raises Conflict if torch is older than a package asks for in an extra.

        Where torch is no requirement of the engine's own package, uv has not held its version against anything.
        """
        torch_is_optional = any(families()[engine].with_weights for engine in request.engines)
        if not torch_is_optional or "torch" not in pins or request.force:
            return
        for package, extra in quirks().torch_stated_in.items():
            if package in pins:
                question = ResolverInput([f"{package}[{extra}]=={pins[package]}", f"torch=={pins['torch']}"])
                self._uv.compile(question, target)


def _from_an_index(pins: dict[str, str], target: Target) -> dict[str, str]:
    """Returns the pins that are neither commits nor single wheels."""
    return {package: pin for package, pin in pins.items() if not (commit_time(pin) or target.wheel_of(package))}


def _preferred_versions(request: LockRequest, neighbour: Lock | None) -> dict[str, str]:
    """Returns the releases that open packages should keep: those that the request holds, or else the neighbour's."""
    versions = request.held
    if neighbour and not versions:
        versions = without(neighbour.pins, quirks().dated_by)
    return {package: pin for package, pin in without(versions, request.pins).items() if not commit_time(pin)}
