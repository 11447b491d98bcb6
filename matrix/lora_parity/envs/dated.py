"""Resolves requirements as of a date, so that an old release gets the packages of its own time."""

import dataclasses
from collections.abc import Iterable
from datetime import datetime, timedelta

from packaging.version import Version

from lora_parity.core.cache import Cache, digest
from lora_parity.envs.index import Index
from lora_parity.envs.installer_settings import installer_settings
from lora_parity.envs.lock import Target, commit_time, in_layer, requirements
from lora_parity.envs.quirks import quirks
from lora_parity.envs.uv import Conflict, ResolverInput, Uv

#: Packages that came out up to this long after a release still count as being of its time.
GRACE = timedelta(days=7)


class DatedSolver:
    """Asks uv for versions under date limits. It raises Conflict if there is no solution, or another UvError."""

    def __init__(self, cache: Cache, index: Index) -> None:
        self._cache = cache
        self._index = index
        self._uv = Uv(cache)
        self._index_urls = installer_settings().indexes

    def date_limit(self, package: str, version: str) -> datetime | None:
        """Returns the latest upload time for the packages that go with this pin, or None if it has no date."""
        if committed := commit_time(version):
            return committed + GRACE
        # A build like +cu129 is as old as its release.
        release = self._index.release(package, Version(version).public)
        if release and release.date:
            return release.date + GRACE
        return None

    def solve(self, question: ResolverInput, target: Target) -> dict[str, str]:
        """Returns a version for every package. If it can, it gives torch the libraries that other locks give it."""
        pins = self._solve_lifting_limits(question, target)
        if "torch" not in pins:
            return pins
        shared = self.torch_layer_pins(pins["torch"], target)
        if all(pins.get(package, pin) == pin for package, pin in shared.items()):
            return pins
        with_shared = dataclasses.replace(question, constraints=[*question.constraints, *requirements(shared)])
        try:
            return self._solve_lifting_limits(_without_limits_for(shared, with_shared), target)
        except Conflict:
            return pins  # It needs other CUDA libraries than torch came with, and so gets a layer of its own.

    def torch_layer_pins(self, version: str, target: Target) -> dict[str, str]:
        """Returns torch and its heavy libraries as of torch's own release, so that locks with it share one layer."""
        question = ResolverInput([f"torch=={version}"], date_limit=self.date_limit("torch", version))
        # A build like +cu129 comes from an index that gives no upload times, and so does what is built with it.
        undated = quirks().built_with_torch if "+" in version else ["torch"]
        question = _without_limits_for(undated, question)
        key = digest(version, dataclasses.asdict(target), *self._index_urls)
        pins = self._cache.remember("locks", key, lambda: self._solve_lifting_limits(question, target))
        return in_layer("torch", pins)

    def _solve_lifting_limits(self, question: ResolverInput, target: Target) -> dict[str, str]:
        """Returns a solution for which the date limit is lifted for each package that is in the way, and only those."""
        try:
            return self._uv.compile(question, target)
        except Conflict as conflict:
            blocked = conflict.blocked_by_date
        # If there is no solution at any date, this raises with the true reason.
        at_any_date = self._uv.compile(dataclasses.replace(question, date_limit=None, package_limits={}), target)
        lifted: set[str] = set()
        while blocked - lifted:
            lifted |= blocked
            try:
                return self._uv.compile(_without_limits_for(lifted, question), target)
            except Conflict as conflict:
                blocked = conflict.blocked_by_date
        return at_any_date


def _without_limits_for(packages: Iterable[str], question: ResolverInput) -> ResolverInput:
    return dataclasses.replace(question, package_limits=question.package_limits | dict.fromkeys(packages))
