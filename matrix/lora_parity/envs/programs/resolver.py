"""Resolves a request whose engines have programs: its Python packages, its server and its converter, each apart."""

import dataclasses
from typing import Any

from lora_parity.core.cache import digest
from lora_parity.core.engines import families
from lora_parity.core.errors import FailureStatus, JobError, RunFailure
from lora_parity.core.packages import Packages, Programs
from lora_parity.envs import conda
from lora_parity.envs.lock import Lock, Target, without
from lora_parity.envs.locked_programs import CondaBuild, LockedPrograms
from lora_parity.envs.programs.converters import FURTHER_REQUIREMENTS
from lora_parity.envs.resolve import LockRequest, Resolver


class ResolverWithPrograms(Resolver):
    """Makes locks as `Resolver` does, and adds the engines' programs to them.

    The Python packages are resolved without the server and the converter, so that their releases share them.
    """

    def lock(self, request: LockRequest, targets: list[Target], label: str, neighbour: Lock | None = None) -> Lock:
        wanted = _programs_of(request)
        if not wanted:
            return super().lock(request, targets, label, neighbour)
        pins = {package: self._version(request, package) for package in _not_for_python(request)}
        for package, pin in pins.items():
            extras = request.extras + FURTHER_REQUIREMENTS.get((package, pin), ())
            request = dataclasses.replace(request, extras=extras)
        python_neighbour = neighbour.python_side() if neighbour else None
        lock = super().lock(_python_request(request), targets, label, python_neighbour)

        # torch's build has been chosen to suit the driver, so the server takes the same CUDA.
        cuda = lock.cuda if request.device == "cuda" else None
        locked = {}
        for package, programs in wanted.items():
            builds = () if request.own_programs else self._builds(package, pins[package], lock.target, cuda)
            locked[package] = LockedPrograms(programs.names, programs.converter, builds, request.own_programs)
        return dataclasses.replace(lock, pins=lock.pins | pins, programs=locked)

    def date_of(self, request: LockRequest) -> str | None:
        return super().date_of(_python_request(request))

    def _version(self, request: LockRequest, package: str) -> str:
        """Returns the release of a server or a converter that the request pins or holds, or else the newest."""
        if request.own_programs and package in _programs_of(request):
            return request.own_programs.version
        version = request.pins.get(package) or request.held.get(package)
        if version is None:
            try:
                return self._index.newest(package)
            except JobError as error:
                raise RunFailure("not_run", str(error)) from error
        if self._index.release(package, version) is None:
            status: FailureStatus = "unresolvable" if self._index.answers_about(package) else "not_run"
            raise RunFailure(status, self._index.not_released(package, version))
        return version

    def _builds(self, package: str, version: str, target: Target, cuda: str | None) -> tuple[CondaBuild, ...]:
        """Returns the release's build for this CUDA if there is one, or else for the CPU, with all that it needs."""
        if cuda:
            try:
                return self._solved(package, version, target, cuda)
            except conda.NoCondaSolution:
                note = f"conda-forge has no build of {package} {version} for CUDA {cuda}, so it computes on the CPU."
                self._cache.memory.note(self._listener, note)
        try:
            return self._solved(package, version, target, None)
        except conda.NoCondaSolution as error:
            reason = f"conda-forge's {package} {version} can't be installed here: {error}"
            raise RunFailure("unresolvable", reason) from error

    def _solved(self, package: str, version: str, target: Target, cuda: str | None) -> tuple[CondaBuild, ...]:
        """Returns the solver's answer, which the cache keeps. Raises NoCondaSolution or RunFailure."""

        def solve() -> list[dict[str, Any]] | str:
            if switch := self._cache.packages_offline():
                reason = f"{package} {version} has to be resolved, and {switch} forbids asking conda-forge"
                raise RunFailure("not_run", f"{reason}. Run `lora-parity build` with a network first.")
            try:
                with self._listener.step(f"resolving {package} {version}"):
                    builds = conda.solve(self._cache, package, version, target.platform, cuda)
            except conda.NoCondaSolution as conflict:
                return str(conflict)
            except conda.ChannelError as error:
                raise RunFailure("not_run", str(error)) from error
            return [dataclasses.asdict(build) for build in builds]

        key = digest(conda.channel_key(), package, version, target.platform, cuda)
        answer = self._cache.memory.once(key, lambda: self._cache.remember("locks", key, solve, refresh=self._refresh))
        if isinstance(answer, str):
            raise conda.NoCondaSolution(answer)
        return tuple(CondaBuild(**fields) for fields in answer)


def _programs_of(request: LockRequest) -> dict[str, Programs]:
    """Returns the programs that the request's engines need, by the name of their package."""
    programs = {}
    for engine in request.engines:
        packages = families()[engine]
        if packages.programs:
            programs[packages.package] = packages.programs
    return programs


def _not_for_python(request: LockRequest) -> list[str]:
    """Returns the packages of the request's servers and converters."""
    programs = _programs_of(request)
    converters = {program.converter for program in programs.values()}
    return [*programs, *sorted(converters)]


def _python_request(request: LockRequest) -> LockRequest:
    """Returns the request for the Python packages alone."""
    left_out = _not_for_python(request)
    engines = set()
    # The requirements are named in the request, so that its key changes with them.
    extras = set(request.extras)
    for engine in request.engines:
        packages = families()[engine]
        if packages.programs:
            engines.add(_first_family_like(packages))
            extras.update(packages.requires)
        else:
            engines.add(engine)
    return dataclasses.replace(
        request,
        engines=tuple(sorted(engines)),
        pins=without(request.pins, left_out),
        held=without(request.held, left_out),
        force=tuple(package for package in request.force if package not in left_out),
        also=tuple(package for package in request.also if package not in left_out),
        extras=tuple(sorted(extras)),
    )


def _first_family_like(packages: Packages) -> str:
    """Returns the first engine with programs that needs the same Python packages. All such engines share one answer."""
    return next(name for name, other in families().items() if other.programs and other.requires == packages.requires)
