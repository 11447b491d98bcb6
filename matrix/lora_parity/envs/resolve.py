"""Resolves pins to a lock, as of the time of those pins, and for the CUDA that an entry asks for."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.engines import families
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.index import PYTHONS, Index
from lora_parity.envs.lock import Lock, Target, commit_time, cuda_of, in_layer, requirements
from lora_parity.envs.quirks import quirks
from lora_parity.envs.uv import Conflict, ResolverInput, Uv, UvError, installer_settings
from lora_parity.spec.versions import cuda_tag

GRACE = timedelta(days=7)
#: Each pass learns from the last which dates and quirks apply. One or two usually settle it.
MOST_PASSES = 6


@dataclass(frozen=True)
class LockRequest:
    """What an entry asks of an environment."""

    engines: tuple[str, ...]
    pins: dict[str, str]
    force: tuple[str, ...]
    device: str
    weights: bool
    #: Packages to install at no particular version.
    also: tuple[str, ...] = ()
    #: Versions that open packages keep if they can.
    held: dict[str, str] = field(default_factory=dict)
    #: The date limit is no earlier than this ISO time, or it would shut the held versions out.
    since: str | None = None
    #: Packages for which the date limit is lifted.
    undated: tuple[str, ...] = ()
    #: What the entry's `settings` need.
    extras: tuple[str, ...] = ()

    def needs(self) -> tuple[list[str], set[str]]:
        """The engines' own requirements, and the packages that are left out because no weights are loaded."""
        engines = [families()[name] for name in self.engines]
        always = [line for engine in engines for line in engine.requires] + list(self.extras)
        heavy = [line for engine in engines for line in engine.with_weights]
        if self.weights or not all(engine.with_weights for engine in engines):
            return always + heavy, set()
        return always, {Requirement(line).name for line in heavy}


class Resolver:
    def __init__(self, cache: Cache, index: Index, listener: Listener, *, refresh: bool = False) -> None:
        self._cache = cache
        self._index = index
        self._listener = listener
        self._uv = Uv(cache)
        self._indexes = installer_settings().indexes
        self._refresh = refresh
        self._done: dict[str, Any] = {}

    def lock(self, request: LockRequest, targets: list[Target], label: str, neighbour: Lock | None = None) -> Lock:
        """The lock for the first target that has wheels. Open packages keep the neighbour's versions if they can."""
        self._check_released(request, targets[0])
        # Asking about every pin takes seconds, which the best Python is spared.
        choosing = len(targets) > 1 and targets[0].python != PYTHONS[0]
        from_source, conflicts = [], []
        for target in targets:
            answer = self._kept_answer(request, target, label, neighbour)
            if "pins" in answer:
                lock = Lock(target, answer["pins"], answer["torch_packages"])
                if not choosing or self._has_wheels(lock):
                    return lock
                from_source.append(lock)
            elif answer["about_python"] or from_source:
                conflicts.append(answer["conflict"])
            else:
                raise RunFailure("unresolvable", answer["conflict"])
        if from_source:
            return from_source[0]
        raise RunFailure("unresolvable", conflicts[0])

    def _has_wheels(self, lock: Lock) -> bool:
        """False if some pin has wheels only for other Pythons. Its source may need any compiler."""

        def ask() -> list[str]:
            pins = {
                name: pin for name, pin in lock.pins.items() if not (commit_time(pin) or lock.target.wheel_of(name))
            }
            self._index.prefetch(pins)
            releases = {name: self._index.release(name, pin) for name, pin in pins.items()}
            return [name for name, release in releases.items() if release and not release.suits(lock.target.python)]

        key = digest("without wheels", lock.pins, lock.target.python, *self._indexes)
        return not self._cache.remember("locks", key, ask)

    def _kept_answer(self, request: LockRequest, target: Target, label: str, neighbour: Lock | None) -> Any:
        key = digest(dataclasses.asdict(request), dataclasses.asdict(target), quirks().digest, *self._indexes)
        if (answer := self._known(key)) is None:
            with self._cache.exclusive(f"lock-{key}"):
                if (answer := self._known(key)) is None:
                    with self._listener.step(f"resolving {label}"):
                        answer = self._answer(request, target, neighbour)
                    self._cache.write("locks", key, answer)
                self._done[key] = answer
        self._done[key] = answer
        return answer

    def _known(self, key: str) -> Any:
        return self._done.get(key) or (None if self._refresh else self._cache.read("locks", key))

    def date_of(self, request: LockRequest) -> str | None:
        """The ISO time as of which it is resolved."""
        dates = [date.isoformat() for name, pin in request.pins.items() if (date := self._limit(name, pin))]
        return max(filter(None, [*dates, request.since]), default=None)

    def holding(self, request: LockRequest, lock: Lock, origin: LockRequest) -> LockRequest:
        """The request, with open packages held as they are in `lock`, which `origin` resolved to."""
        return dataclasses.replace(request, held=lock.pins, since=self.date_of(origin))

    def _check_released(self, request: LockRequest, target: Target) -> None:
        for name, version in request.pins.items():
            if not (commit_time(version) or target.wheel_of(name)) and self._index.release(name, version) is None:
                raise RunFailure("unresolvable", self._index.not_released(name, version))

    def _answer(self, request: LockRequest, target: Target, neighbour: Lock | None) -> dict[str, Any]:
        nearby = {
            name: pin for name, pin in (neighbour.pins if neighbour else {}).items() if name not in quirks().dated_by
        }
        preferred = {
            name: pin
            for name, pin in (request.held or nearby).items()
            if name not in request.pins and not commit_time(pin)
        }
        try:
            try:
                pins = self._settle(request, target, preferred)
            except Conflict:
                # The resolver gives up a preference by itself, unless it is a torch that is too old.
                if not (heavy := in_layer("torch", preferred)):
                    raise
                pins = self._settle(
                    request, target, {name: pin for name, pin in preferred.items() if name not in heavy}
                )
            torch = self.torch_alone(pins["torch"], target) if "torch" in pins else {}
        except Conflict as conflict:
            return {"conflict": str(conflict), "about_python": conflict.about_python}
        except UvError as error:
            raise RunFailure("not_run", f"uv could not resolve it: {error}") from error
        return {"pins": pins, "torch_packages": [name for name in torch if name in pins]}

    def _settle(self, request: LockRequest, target: Target, preferred: dict[str, str]) -> dict[str, str]:
        known: dict[str, str | None] = {families()[name].package: None for name in request.engines}
        known |= request.pins
        asked = None
        pins: dict[str, str] = {}
        for _ in range(MOST_PASSES):
            question = self._question(request, known, preferred)
            if question == asked:
                break
            pins = self._with_shared_torch(question, target)
            asked, known = question, dict(pins)
        self._check_least_torch(request, pins, target)
        return pins

    def _question(self, request: LockRequest, known: dict[str, str | None], preferred: dict[str, str]) -> ResolverInput:
        needs, left_out = request.needs()
        pinned = {name: pin for name, pin in request.pins.items() if name not in left_out}
        rules = quirks().applying({name: v for name, v in known.items() if name not in left_out}, request.device)
        date = self.date_of(request)
        limits: dict[str, datetime | None] = dict.fromkeys([*pinned, *request.undated])
        for name, leader in quirks().dated_by.items():
            if name not in pinned and name not in request.held and (version := known.get(leader)):
                limits[name] = self._limit(leader, version)
        return ResolverInput(
            requires=[
                *(line for line in needs if Requirement(line).name not in pinned),
                *requirements(pinned),
                *request.also,
                *(line for rule in rules for line in rule.require),
            ],
            constraints=[line for rule in rules for line in rule.constrain],
            overrides=requirements({name: pinned[name] for name in request.force if name in pinned}),
            excludes=[*sorted(left_out), *(name for rule in rules for name in rule.exclude if name not in pinned)],
            preferred=preferred,
            limit=datetime.fromisoformat(date) if date else None,
            limits=limits,
        )

    def _limit(self, package: str, version: str) -> datetime | None:
        if committed := commit_time(version):
            return committed + GRACE
        # A build like +cu129 is as old as its release.
        release = self._index.release(package, Version(version).public)
        return release.date + GRACE if release and release.date else None

    def torch_alone(self, version: str, target: Target) -> dict[str, str]:
        """torch's heavy pins as of its own release, so that every lock with this torch shares one layer."""
        undated: dict[str, datetime | None] = dict.fromkeys(quirks().built_with_torch if "+" in version else ["torch"])
        question = ResolverInput([f"torch=={version}"], limit=self._limit("torch", version), limits=undated)
        key = digest(version, dataclasses.asdict(target), *self._indexes)
        return in_layer("torch", self._cache.remember("locks", key, lambda: self._dated(question, target)))

    def _with_shared_torch(self, question: ResolverInput, target: Target) -> dict[str, str]:
        pins = self._dated(question, target)
        shared = self.torch_alone(pins["torch"], target) if "torch" in pins else {}
        if all(pins.get(name, pin) == pin for name, pin in shared.items()):
            return pins
        held = dataclasses.replace(
            question,
            constraints=[*question.constraints, *requirements(shared)],
            limits=question.limits | dict.fromkeys(shared),
        )
        try:
            return self._dated(held, target)
        except Conflict:
            return pins  # It needs other CUDA libraries than torch came with, and so gets a layer of its own.

    def _dated(self, question: ResolverInput, target: Target) -> dict[str, str]:
        """Lifts the date limit for each package that is in the way, and only for those."""
        try:
            return self._uv.compile(question, target)
        except Conflict as conflict:
            in_the_way = conflict.dated_out
        # If there is no solution at any date, this raises with the true reason.
        undated = self._uv.compile(dataclasses.replace(question, limit=None, limits={}), target)
        lifted: set[str] = set()
        while in_the_way - lifted:
            lifted |= in_the_way
            try:
                return self._uv.compile(
                    dataclasses.replace(question, limits=question.limits | dict.fromkeys(lifted)), target
                )
            except Conflict as conflict:
                in_the_way = conflict.dated_out
        return undated

    def _check_least_torch(self, request: LockRequest, pins: dict[str, str], target: Target) -> None:
        """Where torch is no requirement of the engine's own package, the resolver has not held it against anything."""
        if not any(families()[name].with_weights for name in request.engines) or "torch" not in pins or request.force:
            return
        for name, extra in quirks().torch_stated_in.items():
            if name in pins:
                self._uv.compile(ResolverInput([f"{name}[{extra}]=={pins[name]}", f"torch=={pins['torch']}"]), target)


def for_cuda(resolver: Resolver, request: LockRequest, lock: Lock, cuda: str, label: str) -> Lock:
    """`lock` is what the request resolves to as it is. Its torch release stays, in another build if need be."""
    if "torch" not in lock.pins:
        return lock
    torch = Version(lock.pins["torch"]).public
    if not lock.target.indexes:
        # No other index has the engine's wheels, so this is known before PyTorch's is asked.
        _check_engines(resolver, request, lock, cuda)
    if lock.cuda != cuda:
        lock = _with_other_torch(resolver, request, lock, torch, cuda, label)
    _check_engines(resolver, request, lock, cuda)
    return lock


def _with_other_torch(resolver: Resolver, request: LockRequest, lock: Lock, torch: str, cuda: str, label: str) -> Lock:
    """From the spec's own indexes, or else from PyTorch's."""
    undated = (*quirks().built_with_torch, *_cuda_wheels(request))
    # Named in full, or the resolver would fall back on the plain build where the other one's libraries are undated.
    also = (*request.also, f"torch=={torch}+{cuda_tag(cuda)}")
    request = dataclasses.replace(request, pins=request.pins | {"torch": torch}, undated=undated, also=also)
    label = f"{label} for CUDA {cuda}"
    if lock.target.indexes:
        with contextlib.suppress(RunFailure):
            return resolver.lock(request, [lock.target], label)
    try:
        return resolver.lock(request, [dataclasses.replace(lock.target, torch_backend=cuda_tag(cuda))], label)
    except RunFailure as failure:
        if failure.status == "unresolvable" or "--torch-backend" in failure.reason:
            raise RunFailure("unresolvable", f"no build of torch {torch} for CUDA {cuda} fits: {failure}") from failure
        reason = f"the index's torch {torch} is for CUDA {lock.cuda}, and PyTorch's own index did not answer"
        raise RunFailure("not_run", f"{reason}. Give a mirror of it under `indexes`.") from failure


def _cuda_wheels(request: LockRequest) -> list[str]:
    return [name for engine in request.engines for name in families()[engine].cuda_wheels]


def _check_engines(resolver: Resolver, request: LockRequest, lock: Lock, cuda: str) -> None:
    """Builds for one major release of CUDA work together. A wheel that the spec brings is taken on trust."""
    for name in _cuda_wheels(request):
        if name not in lock.pins or lock.target.wheel_of(name) or "+git." in lock.pins[name]:
            continue
        built = cuda_of({"torch": lock.pins[name]}) or _default_cuda(resolver, lock)
        if built and Version(built).major != Version(cuda).major:
            raise RunFailure(
                "unresolvable",
                f"{name} {lock.pins[name]} is built for CUDA {Version(built).major}, not {cuda}. If its makers publish "
                f"a {cuda_tag(cuda)} build, give it under `wheels` or `indexes`.",
            )


def _default_cuda(resolver: Resolver, lock: Lock) -> str | None:
    if "+" not in lock.pins["torch"]:
        return lock.cuda
    try:
        plain = Target(lock.target.python, lock.target.platform)
        return cuda_of(resolver.torch_alone(Version(lock.pins["torch"]).public, plain))
    except UvError:
        return None
