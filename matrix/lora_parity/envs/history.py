"""The releases or commits of one package, from the good end of a search to the bad one."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import InputError, JobError, not_fetched
from lora_parity.core.events import Listener
from lora_parity.envs.index import Index
from lora_parity.spec.versions import GIT, check_address


class GitError(Exception):
    """Its message is one line."""


def git(*arguments: str | Path, cwd: Path | None = None) -> str:
    # A caller such as a git hook may have pointed these at a repository of its own.
    env = {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    try:
        done = subprocess.run(
            ["git", *map(str, arguments)],
            cwd=cwd,
            env=env | {"GIT_TERMINAL_PROMPT": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except FileNotFoundError as error:
        raise GitError("git is not installed") from error
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if line.startswith(("fatal:", "error:"))]
        raise GitError((said or [f"git {arguments[0]} failed"])[0].removeprefix("fatal: ").rstrip("."))
    return done.stdout.strip()


class Repository:
    """A git repository, read through a copy in the cache. The original is never changed."""

    def __init__(self, url: str, cache: Cache, listener: Listener, *, refresh: bool = False) -> None:
        self.url = url
        self._cache = cache
        self._listener = listener
        # A folder costs nothing to ask, and its branches move often.
        self._stale = refresh or url.startswith("file:")

    def _copy(self) -> Path:
        def clone(to: Path) -> None:
            self._check_online()
            with self._listener.step(f"cloning {self.url}"):
                git("clone", "--quiet", "--bare", "--", self.url, to)

        return self._cache.made("repositories", digest(self.url), clone)

    def _check_online(self) -> None:
        if self._cache.offline and not self.url.startswith("file:"):
            raise GitError(not_fetched("the commit"))

    def _git(self, *arguments: str) -> str:
        return git(f"--git-dir={self._copy()}", *arguments)

    def _fetch(self, *what: str) -> None:
        self._copy()
        self._check_online()
        with self._cache.exclusive(f"fetch-{digest(self.url)}"):
            self._git("fetch", "--quiet", "--force", "--", self.url, *what)

    def _find(self, revision: str) -> str | None:
        # The copy's own HEAD stays on the branch that it had when it was made.
        name = f"refs/origin-head{revision[4:]}" if revision[:5] in ("HEAD", "HEAD~", "HEAD^") else revision
        try:
            return self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
        except GitError:
            return None

    def commit(self, revision: str) -> str:
        """The full hash of a commit, tag or branch. Raises LookupError if there is none."""
        self._copy()
        if self._stale or not self._find(revision):
            self._fetch("refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*", "HEAD:refs/origin-head")
            self._stale = False
        if found := self._find(revision):
            return found
        raise LookupError(f"{self.url} has no commit, tag or branch `{revision}`.")

    def line(self, one: str, other: str) -> list[str]:
        """The first-parent history between two commits, oldest first and with both. Raises LookupError."""
        try:
            older = self._git("merge-base", one, other)
        except GitError:
            raise LookupError(f"{one[:12]} and {other[:12]} have no history in common.") from None
        if older not in (one, other):
            raise LookupError(
                f"neither of {one[:12]} and {other[:12]} descends from the other. Their lines part at {older[:12]}: "
                "search from there."
            )
        span = f"{older}..{other if older == one else one}"
        # An older end on a side branch enters the line at the commit that merges it.
        descendants = set(self._git("rev-list", "--ancestry-path", span).split())
        return [
            older,
            *(c for c in self._git("rev-list", "--first-parent", "--reverse", span).split() if c in descendants),
        ]

    def time(self, commit: str) -> int:
        return int(self._git("show", "--no-patch", "--no-show-signature", "--format=%ct", commit))

    def subject(self, commit: str) -> str:
        return self._git("show", "--no-patch", "--no-show-signature", "--format=%s", commit)

    def check_out(self, commit: str, to: Path) -> None:
        """With its history and tags, from which many packages take their version."""
        git("clone", "--quiet", "--shared", "--no-checkout", "--", self._copy(), to)
        git("checkout", "--quiet", "--detach", commit, cwd=to)
        if (to / ".gitmodules").exists():
            git("remote", "set-url", "--", "origin", self.url, cwd=to)
            git("submodule", "update", "--quiet", "--init", "--recursive", cwd=to)


@dataclass(frozen=True)
class History:
    package: str
    #: Versions or full hashes. The good end is first.
    points: list[str]
    #: Whether the good end is the older one.
    forward: bool
    repository: Repository | None = None

    def value(self, point: str) -> str:
        """As a spec would pin it."""
        return f"{GIT}{self.repository.url}@{point}" if self.repository else point


def releases_between(index: Index, package: str, good: str, bad: str) -> History:
    """Yanked releases and pre-releases count only as ends."""
    ends = []
    for flag, text in (("--good", good), ("--bad", bad)):
        try:
            version = Version(text.strip().removeprefix("==")).public
            (version,) = index.meant_by(package, version)
        except InvalidVersion as error:
            raise InputError(f"{flag}: `{text}` is not a release, like 4.36.0. Commits need --repo.") from error
        except LookupError as error:
            raise InputError(f"--package: {error}") from error
        if index.release(package, version) is None:
            raise InputError(f"{flag}: {index.not_released(package, version)}")
        ends.append(Version(version))
    older, newer = sorted(ends)
    if older == newer:
        raise InputError(f"--good and --bad are both {older}. Name two releases.")
    line = [older, *(version for version in index.stable(package) if older < version < newer), newer]
    forward = ends[0] == older
    return History(package, [str(version) for version in (line if forward else reversed(line))], forward)


def repository_url(text: str) -> str:
    """For --repo, which takes a folder or any address that git does."""
    if os.path.isdir(folder := os.path.expanduser(text)):
        return Path(folder).resolve().as_uri()
    url = re.sub(r"^([\w.-]+@[\w.-]+):(?!//)/?", r"ssh://\1/", text.removeprefix(GIT))
    if "://" not in url:
        raise InputError(f"--repo: there is no folder `{text}`. Give a git repository's folder or URL.")
    try:
        return check_address(url)
    except ValueError as error:
        raise InputError(f"--repo: {error}") from error


def commits_between(repository: Repository, package: str, good: str, bad: str) -> History:
    try:
        ends = repository.commit(good), repository.commit(bad)
        if ends[0] == ends[1]:
            raise InputError(f"--good and --bad are both commit {ends[0][:12]}. Name two commits.")
        line = repository.line(*ends)
    except LookupError as error:
        raise InputError(f"--repo: {error}") from error
    except GitError as error:
        kind = InputError if repository.url.startswith("file:") else JobError
        raise kind(f"--repo: {repository.url} could not be read: {error}.") from error
    forward = line[0] == ends[0]
    return History(package, line if forward else line[::-1], forward, repository)
