"""Reads git repositories, through copies of them in the cache."""

import os
import re
import subprocess
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity.core.events import Listener
from lora_parity.core.memory import how_long_ago
from lora_parity.core.text import short

#: A caller such as a git hook may have pointed these at a repository of its own, so git is not given them.
CALLERS_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
#: Where a copy keeps the original's HEAD. The copy's own HEAD stays on the branch that it had when it was made.
ORIGIN_HEAD = "refs/origin-head"
FETCHED_REFS = ("refs/heads/*:refs/heads/*", "refs/tags/*:refs/tags/*", f"HEAD:{ORIGIN_HEAD}")
#: git abbreviates a hash to no fewer digits than this.
SHORTEST_HASH = 7
#: A server that has not answered within this many seconds counts as unreachable.
ANSWER_SECONDS = 15
#: Matches what git says when a server has answered, and turned it away.
REFUSAL = re.compile(r"Authentication failed|could not read Username|not found|error: 40[134]")


class GitError(Exception):
    """A git command failed. The message is one line."""


def git(*arguments: str | Path, cwd: Path | None = None, timeout: float | None = None) -> str:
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
            timeout=timeout,
        )
    except FileNotFoundError as error:
        raise GitError("git is not installed") from error
    except subprocess.TimeoutExpired as error:
        raise GitError(f"git {arguments[0]} got no answer") from error
    if process.returncode:
        errors = [line for line in process.stderr.splitlines() if line.startswith(("fatal:", "error:"))]
        reason = errors[0] if errors else f"git {arguments[0]} failed"
        raise GitError(reason.removeprefix("fatal: ").rstrip("."))
    return process.stdout.strip()


class Repository:
    """A git repository, read through a copy in the cache. The original is never changed."""

    def __init__(self, url: str, cache: Cache, listener: Listener, *, refresh: bool = False) -> None:
        """With `refresh`, the copy doesn't stand in for an original that can't be reached."""
        self.url = url
        self._cache = cache
        self._listener = listener
        self._refresh = refresh

    @property
    def is_local(self) -> bool:
        """Whether the original is a folder on this machine."""
        return self.url.startswith("file:")

    def commit(self, revision: str) -> str:
        """Returns the full hash of a commit, tag or branch. Raises LookupError if there is none.

        Each command asks the original once what a tag or branch stands for. Raises GitError if that fails.
        """
        return self._cache.memory.once(("git", self.url, revision), lambda: self._resolve(revision))

    def _resolve(self, revision: str) -> str:
        # `_find` would take a clone that fails for a revision that is missing, so the copy is made first.
        self._copy()
        commit = self._find(revision)
        if commit and _is_hash_of(revision, commit):
            return commit
        obstacle = self._cache.memory.once(("git", self.url), self._update_copy)
        commit = self._find(revision)
        if obstacle and not commit:
            raise GitError(f"its copy in the cache has no `{revision}`, and {obstacle}")
        if not commit:
            raise LookupError(f"{self.url} has no commit, tag or branch `{revision}`.")
        if obstacle:
            age = how_long_ago(self._last_updated())
            self._listener.note(
                f"{self.url}@{revision} is taken from the cache, since {obstacle}: commit {short(commit)}, as of {age}."
            )
        elif not _is_hash_of(revision, commit):
            self._listener.note(f"{self.url}@{revision} is at commit {short(commit)}.")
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
        if forbidden := self._why_forbidden():
            raise GitError(f"it is not in the cache, and {forbidden}. Run `lora-parity build` with a network first")
        with self._listener.step(f"cloning {self.url}"):
            git("clone", "--quiet", "--bare", "--", self.url, to)

    def _update_copy(self) -> str | None:
        """Fetches what is new in the original. Returns None, or the reason for which the copy has to do as it is."""
        if forbidden := self._why_forbidden():
            return forbidden
        try:
            # A fetch may rightly take long, so a quick question shows whether the server answers.
            git("ls-remote", "--", self.url, "HEAD", timeout=ANSWER_SECONDS)
        except GitError as error:
            if self._refresh or self.is_local or REFUSAL.search(str(error)):
                raise
            return "the repository can't be reached"
        with self._cache.exclusive(f"fetch-{digest(self.url)}"):
            self._git("fetch", "--quiet", "--force", "--prune", "--", self.url, *FETCHED_REFS)
        return None

    def _why_forbidden(self) -> str | None:
        switch = self._cache.packages_offline()
        if switch and not self.is_local:
            return f"{switch} forbids fetching it"
        return None

    def _last_updated(self) -> float:
        """Returns when the copy was last fetched into, or else made, in seconds since the epoch."""
        fetch_record = self._copy() / "FETCH_HEAD"
        dated_by = fetch_record if fetch_record.exists() else self._copy() / "HEAD"
        return dated_by.stat().st_mtime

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


def _is_hash_of(revision: str, commit: str) -> bool:
    """Returns whether the revision is the commit's hash or a usual abbreviation of it, and so can't move."""
    return len(revision) >= SHORTEST_HASH and commit.startswith(revision.lower())
