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
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import platformdirs

from lora_parity.core.files import atomically, remove, remove_drafts, write_text

T = TypeVar("T")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Cache:
    root: Path
    #: Whether what it lacks may not be fetched.
    offline: bool = False
    #: Whether Docker images may be pulled.
    pulls: bool = True

    @classmethod
    def default(cls, *, offline: bool = False) -> Cache:
        chosen = os.environ.get("LORA_PARITY_CACHE") or platformdirs.user_cache_dir("lora-parity")
        return cls(Path(chosen).expanduser().resolve(), offline)

    def read(self, kind: str, key: str) -> Any:
        """A stored value; None if there is none, or if it is damaged."""
        try:
            return json.loads((self.root / kind / f"{key}.json").read_text("utf-8"))
        except (OSError, ValueError):
            return None

    def write(self, kind: str, key: str, value: Any) -> None:
        write_text(self.root / kind / f"{key}.json", json.dumps(value))

    def remember(self, kind: str, key: str, find: Callable[[], T], *, refresh: bool = False) -> T:
        value = None if refresh else self.read(kind, key)
        if value is None:
            value = find()
            self.write(kind, key, value)
        return cast(T, value)

    @contextlib.contextmanager
    def _locked(self, name: str, how: int) -> Iterator[bool]:
        """The kernel's locks, which end with their process and can be shared. They also hold between threads."""
        (self.root / "busy").mkdir(parents=True, exist_ok=True)
        with (self.root / "busy" / name).open("a") as file:
            yield _lock(file, how)

    def exclusive(self, name: str) -> AbstractContextManager[bool]:
        """Keeps two processes from making the same thing at once."""
        return self._locked(name, fcntl.LOCK_EX)

    def shared(self, name: str) -> AbstractContextManager[bool]:
        """Any number can hold it, and while one does, nobody has it exclusively."""
        return self._locked(name, fcntl.LOCK_SH)

    def if_free(self, name: str) -> AbstractContextManager[bool]:
        """Like `exclusive`, but says at once whether it got it."""
        return self._locked(name, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def made(self, kind: str, key: str, make: Callable[[Path], object]) -> Path:
        """A file or folder that `make` creates the first time that it is asked for."""
        path = self.root / kind / key
        if not path.exists():
            with self.exclusive(f"{kind}-{key}"):
                if not path.exists():
                    remove_drafts(path)
                    with atomically(path) as draft:
                        make(draft)
        return path

    @contextlib.contextmanager
    def claim(self, kind: str) -> Iterator[Path]:
        """An empty file that is `abandoned` if it outlasts the block, or this process. The caller removes it."""
        path = self.root / kind / f"{uuid.uuid4().hex[:12]}.claim"
        with contextlib.ExitStack() as held:
            with atomically(path) as draft:
                _lock(held.enter_context(draft.open("w")), fcntl.LOCK_EX)
            yield path

    def abandoned(self, kind: str) -> Iterator[Path]:
        for path in (self.root / kind).glob("*.claim"):
            with contextlib.suppress(FileNotFoundError, PermissionError), path.open("r+") as file:
                if _lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    yield path

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's file system, so that hard links reach it."""
        with self.claim("scratch") as claim:
            try:
                claim.with_suffix("").mkdir()
                yield claim.with_suffix("")
            finally:
                clear_scratch(claim)

    def discard(self, folder: Path) -> None:
        """Removes it in one step, so that half of it is never taken for the whole."""
        with self.scratch() as trash, contextlib.suppress(FileNotFoundError):
            folder.rename(trash / "gone")


def clear_scratch(claim: Path) -> None:
    remove(claim.with_suffix(""))
    remove(claim)


def _lock(file: IO[str], how: int) -> bool:
    try:
        fcntl.flock(file, how)
    except BlockingIOError:
        return False
    return True
