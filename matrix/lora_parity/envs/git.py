"""Reads git repositories, through copies of them in the cache."""

import os
import subprocess
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import not_fetched
from lora_parity.core.events import Listener

#: A caller such as a git hook may have pointed these at a repository of its own, so git is not given them.
CALLERS_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
#: Where a copy keeps the original's HEAD. The copy's own HEAD stays on the branch that it had when it was made.
ORIGIN_HEAD = "refs/origin-head"
FETCHED_REFS = ("refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*", f"HEAD:{ORIGIN_HEAD}")


class GitError(Exception):
    """A git command failed. The message is one line."""


def git(*arguments: str | Path, cwd: Path | None = None) -> str:
    """Runs git without letting it prompt, and returns what it printed. Raises GitError."""
    variables = {name: value for name, value in os.environ.items() if name not in CALLERS_VARIABLES}
    variables["GIT_TERMINAL_PROMPT"] = "0"
    try:
        process = subprocess.run(
            ["git", *map(str, arguments)],
            cwd=cwd,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except FileNotFoundError as error:
        raise GitError("git is not installed") from error
    if process.returncode:
        errors = [line for line in process.stderr.splitlines() if line.startswith(("fatal:", "error:"))]
        reason = errors[0] if errors else f"git {arguments[0]} failed"
        raise GitError(reason.removeprefix("fatal: ").rstrip("."))
    return process.stdout.strip()


class Repository:
    """A git repository, read through a copy in the cache. The original is never changed."""

    def __init__(self, url: str, cache: Cache, listener: Listener, *, refresh: bool = False) -> None:
        self.url = url
        self._cache = cache
        self._listener = listener
        # A folder costs nothing to ask, and its branches move often.
        self._must_fetch = refresh or self.is_local

    @property
    def is_local(self) -> bool:
        """Whether the original is a folder on this machine."""
        return self.url.startswith("file:")

    def commit(self, revision: str) -> str:
        """Returns the full hash of a commit, tag or branch. Raises LookupError if there is none."""
        # `_find` would take a clone that fails for a revision that is missing, so the copy is made first.
        self._copy()
        if self._must_fetch or not self._find(revision):
            self._fetch()
            self._must_fetch = False
        commit = self._find(revision)
        if not commit:
            raise LookupError(f"{self.url} has no commit, tag or branch `{revision}`.")
        return commit

    def first_parent_history(self, one: str, other: str) -> list[str]:
        """Returns the commits from the older of the two to the newer, with both.

        Raises LookupError unless one of them descends from the other.
        """
        try:
            older = self._git("merge-base", one, other)
        except GitError:
            raise LookupError(f"{one[:12]} and {other[:12]} have no history in common.") from None
        if older not in (one, other):
            raise LookupError(
                f"neither of {one[:12]} and {other[:12]} descends from the other. Their lines part at {older[:12]}: "
                "search from there."
            )
        newer = other if older == one else one
        span = f"{older}..{newer}"
        # An older end on a side branch enters the history at the commit that merges it.
        descendants = set(self._git("rev-list", "--ancestry-path", span).split())
        first_parents = self._git("rev-list", "--first-parent", "--reverse", span).split()
        return [older, *(commit for commit in first_parents if commit in descendants)]

    def time(self, commit: str) -> int:
        """Returns when the commit was made, in seconds since the epoch."""
        return int(self._show(commit, "%ct"))

    def subject(self, commit: str) -> str:
        """Returns the first line of the commit's message."""
        return self._show(commit, "%s")

    def check_out(self, commit: str, to: Path) -> None:
        """Makes a working tree that has the history and the tags too, since many packages take their version there."""
        git("clone", "--quiet", "--shared", "--no-checkout", "--", self._copy(), to)
        git("checkout", "--quiet", "--detach", commit, cwd=to)
        if (to / ".gitmodules").exists():
            git("remote", "set-url", "--", "origin", self.url, cwd=to)
            git("submodule", "update", "--quiet", "--init", "--recursive", cwd=to)

    def _copy(self) -> Path:
        """Returns the folder of the bare copy, which is cloned when it is first needed."""
        return self._cache.made("repositories", digest(self.url), self._clone)

    def _clone(self, to: Path) -> None:
        self._check_online()
        with self._listener.step(f"cloning {self.url}"):
            git("clone", "--quiet", "--bare", "--", self.url, to)

    def _fetch(self) -> None:
        self._check_online()
        with self._cache.exclusive(f"fetch-{digest(self.url)}"):
            self._git("fetch", "--quiet", "--force", "--", self.url, *FETCHED_REFS)

    def _check_online(self) -> None:
        if self._cache.offline and not self.is_local:
            raise GitError(not_fetched("the commit"))

    def _find(self, revision: str) -> str | None:
        """Returns the revision's full hash, or None if the copy doesn't have it."""
        if revision == "HEAD" or revision.startswith(("HEAD~", "HEAD^")):
            revision = ORIGIN_HEAD + revision.removeprefix("HEAD")
        try:
            return self._git("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            return None

    def _show(self, commit: str, placeholder: str) -> str:
        return self._git("show", "--no-patch", "--no-show-signature", f"--format={placeholder}", commit)

    def _git(self, *arguments: str) -> str:
        return git(f"--git-dir={self._copy()}", *arguments)
