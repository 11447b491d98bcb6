"""What the package index says about releases. Answers are kept, so a rerun needs no network."""

from __future__ import annotations

import dataclasses
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import JobError, http_status, nearest, not_fetched
from lora_parity.core.threads import side_by_side
from lora_parity.envs.uv import installer_settings
from lora_parity.spec.versions import GIT, is_range

T = TypeVar("T")

#: Seconds before each further try.
PAUSES = (1, 4, 10)


def patiently(request: Callable[[], T]) -> T:
    """Tries again after a lost connection, a cut download or a server's error, but not after a refusal."""
    import pypi_simple
    import requests
    import tenacity

    def may_pass(error: BaseException) -> bool:
        status = http_status(error) or 500
        failed = isinstance(error, (requests.RequestException, pypi_simple.DigestMismatchError))
        return failed and (not 400 <= status < 500 or status in (408, 429))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
        stop=tenacity.stop_after_attempt(len(PAUSES) + 1),
        reraise=True,
    )(request)


def briefly(error: Exception) -> str:
    """The error's own text would hold the address, and with it perhaps a password."""
    return f"HTTP {http_status(error)}" if http_status(error) else type(error).__name__


if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

USUAL_PACKAGES = ("torch", "transformers", "peft", "accelerate", "tokenizers", "vllm", "sglang", "numpy", "triton")


class NoSourceArchive(JobError):
    """The index answers, and has only wheels of the release."""


@dataclass(frozen=True)
class Release:
    version: str
    #: When its first file was uploaded, where the index says so.
    uploaded: str | None
    yanked: bool
    requires_python: str
    #: The size of a Linux or pure wheel, for each `python-abi` tag that it has.
    wheels: dict[str, int]

    @property
    def date(self) -> datetime | None:
        return datetime.fromisoformat(self.uploaded) if self.uploaded else None

    def wheel_size(self, python: str) -> int | None:
        minor = int(python.split(".")[1])
        for tag, size in self.wheels.items():
            built = re.fullmatch(r"cp3(\d+)-(\w+)", tag)
            if not built or int(built[1]) == minor or (built[2] == "abi3" and int(built[1]) < minor):
                return size
        return None

    def suits(self, python: str) -> bool:
        try:
            allowed = SpecifierSet(self.requires_python).contains(f"{python}.99")
        except InvalidSpecifier:
            allowed = True
        return allowed and (not self.wheels or self.wheel_size(python) is not None)


class Index:
    def __init__(self, cache: Cache, *, refresh: bool = False, others: Sequence[str] = ()) -> None:
        """`others` are indexes beside the default one."""
        self._settings = installer_settings()
        self._others = [*others, *self._settings.extra_indexes]
        self._cache = cache
        self._refresh = refresh
        self._known: dict[str, dict[Version, Release]] = {}
        self._fetched: set[str] = set()

    def releases(self, package: str, *, current: bool = False) -> dict[Version, Release]:
        """Oldest first; empty if the index has no such package. `current` asks the index, once a process."""
        fetch = (current or self._refresh) and package not in self._fetched and not self._cache.offline
        if fetch or package not in self._known:
            key = f"{package}-{digest(self._settings.index, *self._others)}"
            rows = None if fetch else self._cache.read("releases", key)
            if not rows:
                rows = [dataclasses.asdict(release) for release in _releases(self.files(package))]
                self._cache.write("releases", key, rows)
                self._fetched.add(package)
            self._known[package] = {Version(row["version"]): Release(**row) for row in rows}
        return self._known[package]

    def release(self, package: str, version: str) -> Release | None:
        wanted = Version(version)
        return self.releases(package).get(wanted) or self.releases(package, current=True).get(wanted)

    def stable(self, package: str) -> list[Version]:
        return [v for v, release in self.releases(package).items() if not release.yanked and not v.is_prerelease]

    def meant_by(self, package: str, value: str) -> list[str]:
        """A release in the index's spelling; or for a range, the last patch of each minor release in it."""
        if value.startswith(GIT):
            return [value]
        if not self.releases(package):
            match = nearest(package, USUAL_PACKAGES)
            raise LookupError(f"the index has no package `{package}`." + (f" Did you mean `{match}`?" if match else ""))
        if not is_range(value):
            release = self.release(package, value)
            return [release.version if release else value]
        last = {v.release[:2]: str(v) for v in self.stable(package) if v in SpecifierSet(value)}
        if not last:
            known = self.stable(package) or list(self.releases(package))
            raise LookupError(f"no release of {package} is in `{value}`; they run from {known[0]} to {known[-1]}.")
        return list(last.values())

    def not_released(self, package: str, version: str) -> str:
        """The message for a release that the index lacks."""
        known, wanted = self.stable(package), Version(version)
        around = [v for v in known if v < wanted][-1:] + [v for v in known if v > wanted][:1]
        return f"{package} has no release {version}. Nearest: {' and '.join(map(str, around)) or 'none'}."

    def prefetch(self, packages: Iterable[str]) -> None:
        side_by_side(self.releases, list(dict.fromkeys(packages)), 8)

    def adjacent(self, package: str, older: str, newer: str) -> bool:
        if older.startswith(GIT) or newer.startswith(GIT):
            return False
        return not any(Version(older) < version < Version(newer) for version in self.stable(package))

    def previous(self, package: str, version: str) -> str | None:
        """The stable release before this one. A commit has none."""
        older = [] if version.startswith(GIT) else [v for v in self.stable(package) if v < Version(version)]
        return str(older[-1]) if older else None

    def download_sdist(self, package: str, version: str, to: Path) -> None:
        import pypi_simple
        import requests

        files = [file for file in self.files(package) if file.package_type == "sdist" and file.version == version]
        if not files:
            raise NoSourceArchive(f"{package} {version} has no source archive on the index")
        try:
            with pypi_simple.PyPISimple(session=self._settings.session()) as client:
                patiently(lambda: client.download_package(files[0], to, verify=bool(files[0].digests), timeout=300))
        except (requests.RequestException, pypi_simple.DigestMismatchError) as error:
            raise JobError(f"the source of {package} {version} could not be fetched: {briefly(error)}") from error

    def files(self, package: str) -> list[DistributionPackage]:
        if self._cache.offline:
            raise JobError(f"{not_fetched(f'The list of releases of {package}')}.")
        return [file for url in (self._settings.index, *self._others) for file in self._page(package, url)]

    def _page(self, package: str, url: str | None) -> list[DistributionPackage]:
        import pypi_simple
        import requests

        try:
            with pypi_simple.PyPISimple(
                url or pypi_simple.PYPI_SIMPLE_ENDPOINT, session=self._settings.session()
            ) as client:
                return patiently(lambda: client.get_project_page(package, timeout=120)).packages
        except pypi_simple.NoSuchProjectError:
            return []
        except (requests.RequestException, ValueError) as error:
            if url in self._others:
                # An index on object storage answers 403 for a package that it lacks.
                if http_status(error) == 403:
                    return []
                raise JobError(
                    f"One of the spec's `indexes`, or an extra one, did not answer for {package} ({briefly(error)})."
                ) from error
            raise JobError(
                f"The package index did not answer for {package} ({briefly(error)}). "
                "Check the network, and the index, proxy and certificates in pip's or uv's settings."
            ) from error


def _releases(files: list[DistributionPackage]) -> list[Release]:
    grouped: dict[Version, list[DistributionPackage]] = defaultdict(list)
    for file in files:
        try:
            grouped[Version(file.version or "")].append(file)
        except InvalidVersion:
            continue
    return [_release(version, grouped[version]) for version in sorted(grouped)]


def _release(version: Version, files: list[DistributionPackage]) -> Release:
    wheels: dict[str, int] = {}
    # The newest x86-64 wheel of each tag is the one whose size stays.
    for file in sorted(files, key=lambda file: ("x86_64" in file.filename, file.filename)):
        if file.package_type == "wheel" and re.search(r"-(any\.whl|(many)?linux)", file.filename):
            wheels["-".join(file.filename.split("-")[-3:-1])] = file.size or 0
    first = min((file.upload_time for file in files if file.upload_time), default=None)
    yanked = all(file.is_yanked for file in files)
    return Release(str(version), first.isoformat() if first else None, yanked, files[0].requires_python or "", wheels)


#: Best first: 3.11 has wheels for the widest span of torch and the engines.
PYTHONS = ("3.11", "3.12", "3.10", "3.13", "3.14", "3.9")


def python_choices(index: Index, offered: Sequence[str], pins: Sequence[dict[str, str]]) -> list[list[str]]:
    """For each set of pins, the Pythons to try in turn.

    Each Python needs its own copy of torch, so the one that suits the most runs comes first for all of them.
    """

    def suits(python: str, pinned: dict[str, str]) -> bool:
        releases = (index.release(name, version) for name, version in pinned.items() if not version.startswith(GIT))
        return all(release is None or release.suits(python) for release in releases)

    suitable = [[python for python in offered if suits(python, pinned)] for pinned in pins]
    ranked = sorted(offered, key=lambda python: -sum(python in pythons for pythons in suitable))
    # Where none suits, the resolver is asked anyway, and gives the reason.
    return [[python for python in ranked if python in pythons] or ranked[:1] for pythons in suitable]
