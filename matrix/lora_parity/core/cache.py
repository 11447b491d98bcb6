"""The folder in which everything that can be reused is kept, addressed by content."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import platformdirs

from lora_parity.core.files import atomically, remove, remove_drafts, write_text
from lora_parity.core.memory import CommandMemory, is_set

T = TypeVar("T")


def digest(*parts: Any) -> str:
    """Returns a short hash of values that JSON can hold. The order of a mapping's keys doesn't change it."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Cache:
    """A folder with one folder for each kind of thing. Several processes and threads may use it at once.

    Each command makes one object of this class, and passes it to all of its parts.
    """

    root: Path
    #: Whether what it lacks may not be fetched.
    offline: bool = False
    #: Whether Docker images may be pulled.
    pulls: bool = True
    #: It holds what this command has learned about names that move. The next command asks again.
    memory: CommandMemory = field(default_factory=CommandMemory, compare=False, repr=False)

    @classmethod
    def default(cls, *, offline: bool = False) -> Cache:
        """Returns the cache that LORA_PARITY_CACHE names, or else the one in the user's folder for caches."""
        chosen = os.environ.get("LORA_PARITY_CACHE") or platformdirs.user_cache_dir("lora-parity")
        return cls(Path(chosen).expanduser().resolve(), offline)

    def packages_offline(self) -> str | None:
        """Returns the flag or variable that forbids fetching packages, if one does."""
        if self.offline:
            return "--offline"
        return "UV_OFFLINE" if is_set("UV_OFFLINE") else None

    def read(self, kind: str, key: str) -> Any:
        """Returns a stored value, or None if there is none or it is damaged."""
        try:
            return json.loads((self.root / kind / f"{key}.json").read_text("utf-8"))
        except (OSError, ValueError):
            return None

    def write(self, kind: str, key: str, value: Any) -> None:
        """Stores a value as JSON."""
        write_text(self.root / kind / f"{key}.json", json.dumps(value))

    def written(self, kind: str, key: str) -> float:
        """Returns when a value was last stored, in seconds since the epoch."""
        return (self.root / kind / f"{key}.json").stat().st_mtime

    def remember(self, kind: str, key: str, find: Callable[[], T], *, refresh: bool = False) -> T:
        """Returns the stored value. If there is none, or with `refresh`, it stores and returns what `find` gives."""
        value = None if refresh else self.read(kind, key)
        if value is None:
            value = find()
            self.write(kind, key, value)
        return cast(T, value)

    @contextlib.contextmanager
    def _locked(self, name: str, how: int) -> Iterator[bool]:
        """Holds the lock of this name for the block, and yields whether it got it.

        These are the kernel's locks, which end with their process and can be shared. They also hold between threads.
        """
        folder = self.root / "busy"
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("a") as file:
            yield _lock(file, how)

    def exclusive(self, name: str) -> AbstractContextManager[bool]:
        """Returns a lock that only one can hold. It keeps two processes from making the same thing at once."""
        return self._locked(name, fcntl.LOCK_EX)

    def shared(self, name: str) -> AbstractContextManager[bool]:
        """Returns a lock that any number can hold. While one does, nobody has it exclusively."""
        return self._locked(name, fcntl.LOCK_SH)

    def if_free(self, name: str) -> AbstractContextManager[bool]:
        """Returns a lock like `exclusive`, which never waits and yields whether it was free."""
        return self._locked(name, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def made(self, kind: str, key: str, make: Callable[[Path], object]) -> Path:
        """Returns the path of a file or folder, which `make` creates the first time that it is asked for."""
        path = self.root / kind / key
        if path.exists():
            return path
        with self.exclusive(f"{kind}-{key}"):
            # Another may have made it while this one waited.
            if not path.exists():
                remove_drafts(path)
                with atomically(path) as draft:
                    make(draft)
        return path

    @contextlib.contextmanager
    def claim(self, kind: str) -> Iterator[Path]:
        """Yields an empty file that is `abandoned` if it outlasts the block, or this process. The caller removes it."""
        path = self.root / kind / f"{uuid.uuid4().hex[:12]}.claim"
        with contextlib.ExitStack() as held:
            # It is locked before it has its name, so that it never looks abandoned.
            with atomically(path) as draft:
                file = held.enter_context(draft.open("w"))
                _lock(file, fcntl.LOCK_EX)
            yield path

    def abandoned(self, kind: str) -> Iterator[Path]:
        """Yields each claim of this kind that nobody holds any more. It is held until the next one is asked for."""
        for path in (self.root / kind).glob("*.claim"):
            with contextlib.suppress(FileNotFoundError, PermissionError), path.open("r+") as file:
                if _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    yield path

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder on the cache's file system, so that hard links reach it."""
        with self.claim("scratch") as claim:
            folder = claim.with_suffix("")
            try:
                folder.mkdir()
                yield folder
            finally:
                clear_scratch(claim)

    def discard(self, folder: Path) -> None:
        """Removes a folder in one step, so that half of it is never taken for the whole."""
        with self.scratch() as trash, contextlib.suppress(FileNotFoundError):
            folder.rename(trash / "gone")


def clear_scratch(claim: Path) -> None:
    """Removes a temporary folder, and then the claim on it."""
    remove(claim.with_suffix(""))
    remove(claim)


def _lock(file: IO[str], how: int) -> bool:
    """Locks an open file until it is closed. Returns False if `how` forbids waiting, and another holds it."""
    try:
        fcntl.flock(file, how)
    except BlockingIOError:
        return False
    return True
