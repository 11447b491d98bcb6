"""Asks the package index about releases. Its answers are kept, so a question about a known release asks nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import JobError, http_status, nearest
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.memory import how_long_ago
from lora_parity.core.packages import CONDA_PACKAGES
from lora_parity.core.text import listed
from lora_parity.core.threads import side_by_side
from lora_parity.envs import conda
from lora_parity.envs.installer_settings import installer_settings
from lora_parity.envs.releases import Release, releases_of
from lora_parity.spec.versions import GIT, is_range

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

T = TypeVar("T")

#: The seconds to wait before each further try of a request.
PAUSES = (1, 4, 10)
#: The client errors that may pass: Request Timeout and Too Many Requests.
PASSING_STATUSES = (408, 429)
#: The seconds to wait for a connection and for an answer; and the same where a kept answer can stand in.
TIMEOUTS = (120, 120)
SHORT_TIMEOUTS = (5, 20)
REQUESTS_AT_ONCE = 8
#: The names that are suggested for a package which the index doesn't have.
USUAL_PACKAGES = ("torch", "transformers", "peft", "accelerate", "tokenizers", "vllm", "sglang", "numpy", "triton")
#: The Pythons that an environment may have, best first: 3.11 has wheels for the widest span of torch and the engines.
PYTHONS = ("3.11", "3.12", "3.10", "3.13", "3.14", "3.9")


def patiently(request: Callable[[], T], *, briefly: bool = False) -> T:
    """Makes the request, and again after a lost connection, a cut download or a server's error, but not a refusal.

    With `briefly`, it is made twice at most.
    """
    import tenacity

    tries = 2 if briefly else len(PAUSES) + 1
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, PAUSES)),
        stop=tenacity.stop_after_attempt(tries),
        reraise=True,
    )
    return retrying(request)


def _may_pass(error: BaseException) -> bool:
    """Returns whether a request that failed in this way is worth making again."""
    import pypi_simple
    import requests

    if not isinstance(error, (requests.RequestException, pypi_simple.DigestMismatchError)):
        return False
    status = http_status(error)
    refused = status is not None and 400 <= status < 500
    return not refused or status in PASSING_STATUSES


def without_address(error: Exception) -> str:
    """Returns a request's error in a word or two. Its own text holds the address, and with it perhaps a password."""
    status = http_status(error)
    return f"HTTP {status}" if status else type(error).__name__


class NoSourceArchive(JobError):
    """The index answers, and has only wheels of the release."""


class IndexUnreachable(JobError):
    """An index doesn't answer, or may not be asked. One that refuses has answered."""


@dataclass(frozen=True)
class _ReleaseList:
    """A package's releases, oldest first."""

    releases: dict[Version, Release]
    #: It is False for a list that an earlier command has kept.
    current: bool

    @classmethod
    def of(cls, releases: Iterable[Release], *, current: bool) -> _ReleaseList:
        return cls({Version(release.version): release for release in releases}, current)


class Index:
    """The user's default package index and any others, seen as one. For a server, it asks conda-forge."""

    def __init__(
        self,
        cache: Cache,
        listener: Listener | None = None,
        *,
        refresh: bool = False,
        others: Sequence[str] = (),
        on_conda: Collection[str] = CONDA_PACKAGES,
    ) -> None:
        """`others` are the addresses of indexes beside the default one. With `refresh`, kept answers are not used.

        `on_conda` has the names that stand for conda-forge's packages. The Python index has an `ollama` too.
        """
        self._on_conda = on_conda
        self._settings = installer_settings()
        self._other_urls = [*others, *self._settings.extra_indexes]
        self._cache = cache
        self._listener = listener or LogListener()
        self._refresh = refresh
        self._lists: dict[str, _ReleaseList] = {}

    def releases(self, package: str, *, current: bool = False) -> dict[Version, Release]:
        """Returns the package's releases, oldest first, or none if the index has no such package.

        With `current`, the index is asked even if the cache has an answer, but only once in a command. If it can't be
        asked, the kept answer is used, and the user is told its age.
        """
        if current or self._refresh:
            self._lists[package] = self._latest_list(package)
        elif package not in self._lists:
            kept = self._kept_list(package)
            self._lists.setdefault(package, kept if kept and kept.releases else self._latest_list(package))
        return self._lists[package].releases

    def _key(self, package: str) -> str:
        if package in self._on_conda:
            return f"{package}-{conda.channel_key()}"
        return f"{package}-{digest(self._settings.index, *self._other_urls)}"

    def _kept_list(self, package: str) -> _ReleaseList | None:
        stored = self._cache.read("releases", self._key(package))
        if stored is None:
            return None
        return _ReleaseList.of([Release(**fields) for fields in stored], current=False)

    def _latest_list(self, package: str) -> _ReleaseList:
        return self._cache.memory.once(("releases", self._key(package)), lambda: self._ask_for_list(package))

    def _ask_for_list(self, package: str) -> _ReleaseList:
        key = self._key(package)
        kept = None if self._refresh else self._kept_list(package)
        try:
            releases = self._fetch_releases(package, briefly=kept is not None)
        except IndexUnreachable:
            if kept is None:
                raise
            age = how_long_ago(self._cache.written("releases", key))
            self._listener.note(f"The releases of {package} are those of {age}, since {self._why_not_asked()}.")
            return kept
        self._cache.write("releases", key, [dataclasses.asdict(release) for release in releases])
        return _ReleaseList.of(releases, current=True)

    def _fetch_releases(self, package: str, *, briefly: bool) -> list[Release]:
        if package not in self._on_conda:
            return releases_of(self.files(package, briefly=briefly))
        self._require_network(package)
        try:
            return conda.releases(self._cache, package)
        except conda.ChannelError as error:
            raise IndexUnreachable(str(error)) from error

    def _require_network(self, package: str) -> None:
        if self._cache.packages_offline():
            raise IndexUnreachable(
                f"The list of releases of {package} has to be fetched, and {self._why_not_asked()}. "
                "Run `lora-parity build` with a network first."
            )

    def _why_not_asked(self) -> str:
        switch = self._cache.packages_offline()
        return f"{switch} forbids asking the index" if switch else "the index can't be reached"

    def release(self, package: str, version: str) -> Release | None:
        """Returns one release, or None. The index is asked again if the kept list lacks it, since it may be new."""
        wanted = Version(version)
        return self.releases(package).get(wanted) or self.releases(package, current=True).get(wanted)

    def answers_about(self, package: str) -> bool:
        """Returns whether the index itself has listed the package. Only then is a release that it lacks no release."""
        return self._latest_list(package).current

    def stable(self, package: str, *, current: bool = True) -> list[Version]:
        """Returns the versions that are neither yanked nor pre-releases, oldest first.

        Without `current`, a kept list will do, which may lack the newest.
        """
        releases = self.releases(package, current=current)
        return [version for version, release in releases.items() if not (release.yanked or version.is_prerelease)]

    def newest(self, package: str) -> str:
        """Returns the newest stable release, and tells the user which that is. Raises JobError if there is none."""
        stable = self.stable(package)
        if not stable and package in self._on_conda:
            raise JobError(f"conda-forge has no build of {package} for this machine. Give your own `programs`.")
        if not stable:
            raise JobError(f"The package index has no release of {package}. Check the index in pip's or uv's settings.")
        self._cache.memory.note(self._listener, f"The newest {package} is {stable[-1]}.")
        return str(stable[-1])

    def meant_by(self, package: str, value: str) -> list[str]:
        """Returns the pins that a spec's value stands for. Raises LookupError for an unknown package or an empty range.

        A commit stays as it is, and a release gets the index's spelling. A range stands for the last patch of each
        minor release in it.
        """
        if value.startswith(GIT):
            return [value]
        if not self.releases(package):
            message = f"the index has no package `{package}`."
            if suggestion := nearest(package, USUAL_PACKAGES):
                message += f" Did you mean `{suggestion}`?"
            raise LookupError(message)
        if is_range(value):
            return self._last_patches(package, value)
        release = self.release(package, value)
        return [release.version if release else value]

    def _last_patches(self, package: str, version_range: str) -> list[str]:
        stable = self.stable(package)
        last_of_minor = {}
        for version in stable:
            if version in SpecifierSet(version_range):
                last_of_minor[version.release[:2]] = str(version)
        if not last_of_minor:
            known = stable or list(self.releases(package))
            raise LookupError(
                f"no release of {package} is in `{version_range}`; they run from {known[0]} to {known[-1]}."
            )
        patches = list(last_of_minor.values())
        self._cache.memory.note(self._listener, f"{package} `{version_range}` stands for {listed(patches)}.")
        return patches

    def not_released(self, package: str, version: str) -> str:
        """Returns the message for a release that the index lacks, which names the releases on either side of it."""
        if not self.answers_about(package):
            return f"{package} {version} is not among the releases in the cache, and {self._why_not_asked()}."
        stable = self.stable(package)
        wanted = Version(version)
        older = [str(other) for other in stable if other < wanted]
        newer = [str(other) for other in stable if other > wanted]
        neighbours = " and ".join(older[-1:] + newer[:1]) or "none"
        if package in self._on_conda:
            return f"conda-forge has no CPU build of {package} {version}. Nearest: {neighbours}."
        return f"{package} has no release {version}. Nearest: {neighbours}."

    def prefetch(self, packages: Iterable[str]) -> None:
        """Loads the releases of several packages at once, so that later questions about them need not wait."""
        side_by_side(self.releases, list(dict.fromkeys(packages)), REQUESTS_AT_ONCE)

    def adjacent(self, package: str, older: str, newer: str) -> bool:
        """Returns whether both are releases, with no stable release between them."""
        if older.startswith(GIT) or newer.startswith(GIT):
            return False
        stable = self.stable(package, current=False)
        return not any(Version(older) < version < Version(newer) for version in stable)

    def previous(self, package: str, version: str) -> str | None:
        """Returns the stable release before this one. A commit has none."""
        if version.startswith(GIT):
            return None
        older = [other for other in self.stable(package, current=False) if other < Version(version)]
        return str(older[-1]) if older else None

    def download_sdist(self, package: str, version: str, to: Path) -> None:
        """Saves the release's source archive as the file `to`. Raises NoSourceArchive, or another JobError."""
        import pypi_simple
        import requests

        sdists = [file for file in self.files(package) if file.package_type == "sdist" and file.version == version]
        if not sdists:
            raise NoSourceArchive(f"{package} {version} has no source archive on the index")
        sdist = sdists[0]
        try:
            with pypi_simple.PyPISimple(session=self._settings.session()) as client:
                patiently(lambda: client.download_package(sdist, to, verify=bool(sdist.digests), timeout=300))
        except (requests.RequestException, pypi_simple.DigestMismatchError) as error:
            reason = without_address(error)
            raise JobError(f"the source of {package} {version} could not be fetched: {reason}") from error

    def files(self, package: str, *, briefly: bool = False) -> list[DistributionPackage]:
        """Returns the package's files on all of the indexes. This always asks the network.

        With `briefly`, it gives up soon on an index that doesn't answer.
        """
        self._require_network(package)
        files = []
        for url in (self._settings.index, *self._other_urls):
            files += self._files_on(url, package, briefly)
        return files

    def _files_on(self, url: str | None, package: str, briefly: bool) -> list[DistributionPackage]:
        """Returns the package's files on one index, which is PyPI if `url` is None."""
        import pypi_simple
        import requests

        endpoint = url or pypi_simple.PYPI_SIMPLE_ENDPOINT
        timeouts = SHORT_TIMEOUTS if briefly else TIMEOUTS
        try:
            with pypi_simple.PyPISimple(endpoint, session=self._settings.session()) as client:
                page = patiently(lambda: client.get_project_page(package, timeout=timeouts), briefly=briefly)
        except pypi_simple.NoSuchProjectError:
            return []
        except (requests.RequestException, ValueError) as error:
            reason = without_address(error)
            error_type = IndexUnreachable if _may_pass(error) else JobError
            if url not in self._other_urls:
                raise error_type(
                    f"The package index did not answer for {package} ({reason}). "
                    "Check the network, and the index, proxy and certificates in pip's or uv's settings."
                ) from error
            # An index on object storage answers 403 for a package that it lacks.
            if http_status(error) == 403:
                return []
            raise error_type(
                f"One of the spec's `indexes`, or an extra one, did not answer for {package} ({reason})."
            ) from error
        return page.packages
