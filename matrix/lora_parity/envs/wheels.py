"""The wheel for a `git+URL@revision` pin: built once, or fetched from where its project publishes one."""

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
from lora_parity.core.errors import FailureStatus, InputError, RunFailure, http_status
from lora_parity.core.events import Listener
from lora_parity.core.files import atomically, write_text
from lora_parity.envs.history import GitError, Repository
from lora_parity.envs.index import Index, briefly, patiently
from lora_parity.envs.lock import commit_pin, wheel_of
from lora_parity.envs.uv import Uv, UvError, installer_settings
from lora_parity.spec.load import Spec
from lora_parity.spec.versions import GIT, git_parts


class Wheels:
    def __init__(
        self, cache: Cache, listener: Listener, *, templates: dict[str, str] | None = None, refresh: bool = False
    ) -> None:
        """`templates` has, for a package, the address of its wheels with `{commit}` in it."""
        self._cache = cache
        self._listener = listener
        self._templates = templates or {}
        self._refresh = refresh
        self._repositories: dict[str, Repository] = {}
        self._failed: dict[str, RunFailure] = {}
        #: `git+URL@commit` for each pin that has been given out.
        self.origins: dict[str, str] = {}

    def repository(self, url: str) -> Repository:
        return self._repositories.setdefault(url, Repository(url, self._cache, self._listener, refresh=self._refresh))

    def pins(self, values: dict[str, str]) -> dict[str, str]:
        """Releases as they are, and commits as they stand in a lock. Raises RunFailure."""
        return {name: self._pin(name, value) if value.startswith(GIT) else value for name, value in values.items()}

    def _pin(self, package: str, value: str) -> str:
        url, revision = git_parts(value)
        repository = self.repository(url)
        try:
            commit = repository.commit(revision)
        except LookupError as error:
            raise RunFailure("unresolvable", str(error)) from error
        except GitError as error:
            raise RunFailure("not_run", f"{url} could not be read: {error}") from error
        key = digest(package, commit, self._templates.get(package))
        # A second build would replace the wheel while another job is using it.
        with self._cache.exclusive(f"wheel-{key}"):
            pin = self._cache.read("commits", key)
            if not (pin and wheel_of(self._cache, package, pin)):
                if key in self._failed:
                    raise self._failed[key]
                try:
                    pin = self._make(package, repository, commit)
                except RunFailure as failure:
                    self._failed[key] = failure
                    raise
                self._cache.write("commits", key, pin)
        self.origins[pin] = f"{GIT}{url}@{commit}"
        return str(pin)

    def _make(self, package: str, repository: Repository, commit: str) -> str:
        template = self._templates.get(package)
        title = f"{'fetching' if template else 'building'} the wheel of {package} {commit[:12]}"
        with self._cache.scratch() as folder, self._listener.step(title):
            if template:
                wheel = _fetch(template.replace("{commit}", commit), folder)
            else:
                wheel = self._build(repository, commit, folder)
            name, version = _identity(wheel)
            if name != package:
                raise RunFailure("build_failed", f"the wheel of commit {commit[:12]} is {name}, not {package}")
            pin = commit_pin(version, repository.time(commit), commit, digest(template) if template else "")
            # Wheels that are published for each commit often have one fixed name, which installers would reject.
            filename = "-".join([name.replace("-", "_"), version, *wheel.name.split("-")[-3:]])
            with atomically(self._cache.root / "wheels" / f"{package}-{pin}") as draft:
                draft.mkdir()
                shutil.move(wheel, draft / filename)
        return pin

    def _build(self, repository: Repository, commit: str, folder: Path) -> Path:
        try:
            repository.check_out(commit, folder / "source")
            where = ("--out-dir", folder, folder / "source")
            Uv(self._cache).call("build", "--wheel", "--python", sys.executable, *where)
        except GitError as error:
            raise RunFailure("build_failed", f"commit {commit[:12]} could not be checked out: {error}") from error
        except UvError as error:
            log = self._cache.root / "logs" / f"wheel-{commit[:12]}.log"
            write_text(log, error.output)
            self._listener.note(f"The build's log is {log}")
            raise RunFailure("build_failed", f"its wheel does not build: {error.exception or error}") from error
        return next(folder.glob("*.whl"))


def _fetch(url: str, folder: Path) -> Path:
    """`url` is a wheel's, or that of a page with links to wheels."""
    import pypi_simple
    import requests

    def link() -> str:
        page = installer_settings().session().get(url, timeout=120)
        page.raise_for_status()
        links = pypi_simple.RepositoryPage.from_html(page.content, base_url=page.url).links
        suits = rf"(-any|linux[\w.]*_{platform.machine()})\.whl$"
        if found := [link.url for link in links if re.search(suits, urlsplit(link.url).path)]:
            return found[0]
        raise RunFailure("build_failed", "the page for this commit links to no wheel for this machine")

    def download() -> Path:
        address = url if urlsplit(url).path.endswith(".whl") else link()
        wheel = folder / Path(unquote(urlsplit(address).path)).name
        with (
            installer_settings().session().get(address, stream=True, timeout=300) as response,
            wheel.open("wb") as file,
        ):
            response.raise_for_status()
            file.writelines(response.iter_content(1 << 20))
        return wheel

    try:
        return patiently(download)
    except requests.RequestException as error:
        status: FailureStatus = "build_failed" if http_status(error) == 404 else "not_run"
        raise RunFailure(status, f"its wheel could not be fetched: {briefly(error)}") from error


def _identity(wheel: Path) -> tuple[str, str]:
    """The name and version in its metadata."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            (path,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            metadata = email.message_from_bytes(archive.read(path))
        return canonicalize_name(metadata["Name"] or ""), str(Version(metadata["Version"] or ""))
    except (zipfile.BadZipFile, ValueError) as error:
        raise RunFailure("build_failed", f"{wheel.name} is not a valid wheel") from error


class PackageSources:
    """Where a spec's releases and commits come from."""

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
        entries = [side.entry for side in filter(None, [spec.reference, *spec.matrix])]
        # One for each CUDA only has other builds of the same releases.
        others = [
            url
            for given in (spec.file.indexes, *(entry.indexes for entry in entries))
            for url in given
            if "{cuda}" not in url
        ]
        self.index = Index(cache, refresh=refresh, others=list(dict.fromkeys(others)))
        self.wheels = Wheels(cache, listener, templates=wheel_urls, refresh=refresh)
