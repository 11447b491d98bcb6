"""Gets the wheel for a `git+URL@revision` pin. It is built once, or fetched from where its project publishes one."""

import email
import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name
from packaging.version import Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.engines import families, family
from lora_parity.core.errors import FailureStatus, InputError, RunFailure, http_status
from lora_parity.core.events import Listener
from lora_parity.core.files import atomically, write_text
from lora_parity.envs.git import GitError, Repository
from lora_parity.envs.index import Index, patiently, without_address
from lora_parity.envs.installer_settings import installer_settings
from lora_parity.envs.lock import commit_pin, wheel_folder, wheel_of
from lora_parity.envs.uv import Uv, UvError
from lora_parity.spec.load import Spec
from lora_parity.spec.versions import GIT, git_parts

DOWNLOAD_CHUNK_BYTES = 1 << 20


class Wheels:
    """Turns commits into pins, and keeps a wheel in the cache for each."""

    def __init__(
        self, cache: Cache, listener: Listener, *, templates: dict[str, str] | None = None, refresh: bool = False
    ) -> None:
        """`templates` has, for a package, the address of its published wheels with `{commit}` in it."""
        self._cache = cache
        self._listener = listener
        self._templates = templates or {}
        self._refresh = refresh
        #: A wheel that could not be had is not tried again during this job.
        self._failures: dict[str, RunFailure] = {}
        #: `git+URL@commit` for each pin that has been given out.
        self.origins: dict[str, str] = {}

    def repository(self, url: str) -> Repository:
        """Returns the git repository at an address."""
        return Repository(url, self._cache, self._listener, refresh=self._refresh)

    def pins(self, values: dict[str, str]) -> dict[str, str]:
        """Returns a spec's values as they stand in a lock, for which only commits change. Raises RunFailure."""
        pins = dict(values)
        for package, value in values.items():
            if value.startswith(GIT):
                pins[package] = self._pin_of_commit(package, value)
        return pins

    def _pin_of_commit(self, package: str, value: str) -> str:
        url, revision = git_parts(value)
        repository = self.repository(url)
        try:
            commit = repository.commit(revision)
        except LookupError as error:
            raise RunFailure("unresolvable", str(error)) from error
        except GitError as error:
            raise RunFailure("not_run", f"{url} could not be read: {error}") from error
        pin = self._ensure_wheel(package, repository, commit)
        self.origins[pin] = f"{GIT}{url}@{commit}"
        return pin

    def _ensure_wheel(self, package: str, repository: Repository, commit: str) -> str:
        """Returns the commit's pin, once its wheel is in the cache."""
        key = digest(package, commit, self._templates.get(package))
        # A second build would replace the wheel while another job is using it.
        with self._cache.exclusive(f"wheel-{key}"):
            pin: str | None = self._cache.read("commits", key)
            if pin and wheel_of(self._cache, package, pin):
                return pin
            if key in self._failures:
                raise self._failures[key]
            try:
                pin = self._add_wheel(package, repository, commit)
            except RunFailure as failure:
                self._failures[key] = failure
                raise
            self._cache.write("commits", key, pin)
            return pin

    def _add_wheel(self, package: str, repository: Repository, commit: str) -> str:
        """Fetches or builds the commit's wheel, moves it into the cache, and returns its pin."""
        template = self._templates.get(package)
        action = "fetching" if template else "building"
        with self._cache.scratch() as folder, self._listener.step(f"{action} the wheel of {package} {commit[:12]}"):
            if template:
                wheel = _fetch(template.replace("{commit}", commit), folder)
                source = digest(template)
            else:
                wheel = self._build(repository, commit, folder)
                source = ""
            name, version = _name_and_version(wheel)
            if name != package:
                raise RunFailure("build_failed", f"the wheel of commit {commit[:12]} is {name}, not {package}")
            pin = commit_pin(version, repository.time(commit), commit, source)
            # Wheels that are published for each commit often have one fixed name, which installers would reject.
            tags = wheel.name.split("-")[-3:]
            filename = "-".join([name.replace("-", "_"), version, *tags])
            with atomically(wheel_folder(self._cache, package, pin)) as draft:
                draft.mkdir()
                shutil.move(wheel, draft / filename)
        return pin

    def _build(self, repository: Repository, commit: str, folder: Path) -> Path:
        source = folder / "source"
        try:
            repository.check_out(commit, source)
            Uv(self._cache).call("build", "--wheel", "--python", sys.executable, "--out-dir", folder, source)
        except GitError as error:
            raise RunFailure("build_failed", f"commit {commit[:12]} could not be checked out: {error}") from error
        except UvError as error:
            log = self._cache.root / "logs" / f"wheel-{commit[:12]}.log"
            write_text(log, error.output)
            self._listener.note(f"The build's log is {log}")
            raise RunFailure("build_failed", f"its wheel does not build: {error.exception or error}") from error
        return next(folder.glob("*.whl"))


def _fetch(url: str, folder: Path) -> Path:
    """Downloads a wheel into the folder, and returns its path. `url` is a wheel's, or a page's with links to wheels."""
    import requests

    try:
        return patiently(lambda: _download(url, folder))
    except requests.RequestException as error:
        status: FailureStatus = "build_failed" if http_status(error) == 404 else "not_run"
        raise RunFailure(status, f"its wheel could not be fetched: {without_address(error)}") from error


def _download(url: str, folder: Path) -> Path:
    if not urlsplit(url).path.endswith(".whl"):
        url = _wheel_linked_from(url)
    wheel = folder / Path(unquote(urlsplit(url).path)).name
    session = installer_settings().session()
    with session.get(url, stream=True, timeout=300) as response, wheel.open("wb") as file:
        response.raise_for_status()
        file.writelines(response.iter_content(DOWNLOAD_CHUNK_BYTES))
    return wheel


def _wheel_linked_from(page_url: str) -> str:
    """Returns the address of the first wheel on the page that suits this machine."""
    import pypi_simple

    response = installer_settings().session().get(page_url, timeout=120)
    response.raise_for_status()
    page = pypi_simple.RepositoryPage.from_html(response.content, base_url=response.url)
    for_this_machine = rf"(-any|linux[\w.]*_{platform.machine()})\.whl$"
    for link in page.links:
        if re.search(for_this_machine, urlsplit(link.url).path):
            return link.url
    raise RunFailure("build_failed", "the page for this commit links to no wheel for this machine")


def _name_and_version(wheel: Path) -> tuple[str, str]:
    """Returns the name and the version in the wheel's metadata, both in their normal forms."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            (metadata_path,) = [path for path in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", path)]
            metadata = email.message_from_bytes(archive.read(metadata_path))
        name = canonicalize_name(metadata["Name"] or "")
        version = Version(metadata["Version"] or "")
    except (zipfile.BadZipFile, ValueError) as error:
        raise RunFailure("build_failed", f"{wheel.name} is not a valid wheel") from error
    return name, str(version)


class PackageSources:
    """Where a spec's packages come from: `index` for releases, and `wheels` for commits."""

    def __init__(
        self,
        spec: Spec,
        cache: Cache,
        listener: Listener,
        *,
        refresh: bool = False,
        wheel_urls: dict[str, str] | None = None,
    ) -> None:
        if refresh and cache.offline:
            raise InputError("--refresh asks the network again, so it can't go with --offline.")
        self.cache = cache
        self.refresh = refresh
        others = _indexes_with_releases(spec)
        self.index = Index(cache, listener, refresh=refresh, others=others, on_conda=_packages_on_conda(spec))
        self.wheels = Wheels(cache, listener, templates=wheel_urls, refresh=refresh)


def _packages_on_conda(spec: Spec) -> set[str]:
    """Returns the packages of the spec's engines that come from conda-forge."""
    names = set()
    for side in filter(None, (spec.reference, *spec.matrix)):
        for engine in side.entry.engine:
            packages = families()[family(engine, side.entry.packages)]
            if packages.programs:
                names.add(packages.package)
    return names


def _indexes_with_releases(spec: Spec) -> list[str]:
    """Returns each index that the spec names once, but for those with `{cuda}`, which only have other builds."""
    urls = list(spec.file.indexes)
    for side in (spec.reference, *spec.matrix):
        if side:
            urls += side.entry.indexes
    return [url for url in dict.fromkeys(urls) if "{cuda}" not in url]
