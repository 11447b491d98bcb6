"""Lists the releases or commits of one package, from the good end of a search to the bad one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from lora_parity.core.errors import InputError, JobError
from lora_parity.envs.git import GitError, Repository
from lora_parity.envs.index import Index
from lora_parity.spec.versions import GIT, check_address

#: The start of an address in scp's form, such as git@github.com:owner/name.
SCP_ADDRESS = re.compile(r"^([\w.-]+@[\w.-]+):(?!//)/?")


@dataclass(frozen=True)
class History:
    """The releases or commits that a search goes through."""

    package: str
    #: Versions or full hashes. The good end is first.
    points: list[str]
    #: Whether the good end is the older one.
    forward: bool
    #: Where the commits are. It is None if the points are releases.
    repository: Repository | None = None

    def value(self, point: str) -> str:
        """Returns the point as a spec would pin it."""
        if self.repository:
            return f"{GIT}{self.repository.url}@{point}"
        return point


def releases_between(index: Index, package: str, good: str, bad: str) -> History:
    """Returns the releases from `good` to `bad`. Yanked releases and pre-releases count only if they are those ends."""
    good_version = _released_version(index, package, good, "--good")
    bad_version = _released_version(index, package, bad, "--bad")
    older, newer = sorted([good_version, bad_version])
    if older == newer:
        raise InputError(f"--good and --bad are both {older}. Name two releases.")
    between = [version for version in index.stable(package) if older < version < newer]
    points = [str(version) for version in (older, *between, newer)]
    forward = good_version == older
    if not forward:
        points.reverse()
    return History(package, points, forward)


def _released_version(index: Index, package: str, text: str, flag: str) -> Version:
    """Returns the release that the user gave as `flag`. Raises InputError if the index doesn't have it."""
    try:
        asked = Version(text.strip().removeprefix("==")).public
        (version,) = index.meant_by(package, asked)
    except InvalidVersion as error:
        raise InputError(f"{flag}: `{text}` is not a release, like 4.36.0. Commits need --repo.") from error
    except LookupError as error:
        raise InputError(f"--package: {error}") from error
    if index.release(package, version) is None:
        error_type = InputError if index.answers_about(package) else JobError
        raise error_type(f"{flag}: {index.not_released(package, version)}")
    return Version(version)


def repository_url(text: str) -> str:
    """Returns the URL for the value of --repo, which is a folder or any address that git takes."""
    folder = os.path.expanduser(text)
    if os.path.isdir(folder):
        return Path(folder).resolve().as_uri()
    url = SCP_ADDRESS.sub(r"ssh://\1/", text.removeprefix(GIT))
    if "://" not in url:
        raise InputError(f"--repo: there is no folder `{text}`. Give a git repository's folder or URL.")
    try:
        return check_address(url)
    except ValueError as error:
        raise InputError(f"--repo: {error}") from error


def commits_between(repository: Repository, package: str, good: str, bad: str) -> History:
    """Returns the commits from `good` to `bad`, along first parents. Each end may also be a tag or a branch."""
    try:
        good_commit = repository.commit(good)
        bad_commit = repository.commit(bad)
        if good_commit == bad_commit:
            raise InputError(f"--good and --bad are both commit {good_commit[:12]}. Name two commits.")
        commits = repository.first_parent_history(good_commit, bad_commit)
    except LookupError as error:
        raise InputError(f"--repo: {error}") from error
    except GitError as error:
        error_type = InputError if repository.is_local else JobError
        raise error_type(f"--repo: {repository.url} could not be read: {error}.") from error
    forward = commits[0] == good_commit
    if not forward:
        commits.reverse()
    return History(package, commits, forward, repository)
