"""The releases or commits of one package, from the good end to the bad one."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from lora_parity.environments.git import GitError, Repository
from lora_parity.environments.index import Index
from lora_parity.errors import InputError, JobError
from lora_parity.spec.versions import GIT, check_address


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
