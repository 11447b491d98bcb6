"""The folder in which everything that can be reused is kept, addressed by content."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import platformdirs

T = TypeVar("T")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A name at which to make a file or folder, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        if draft.is_dir():
            remove(path)
        os.replace(draft, path)
    finally:
        remove(draft)


@contextlib.contextmanager
def staging(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """A folder to write in. If all goes well, `folder` then has what was written under these names, or nothing."""
    draft = folder / f".draft.{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
        for name in names:
            if not (draft / name).is_file():
                remove(folder / name)
            if (draft / name).exists():
                os.replace(draft / name, folder / name)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, "utf-8", errors="backslashreplace")


@dataclass(frozen=True)
class Cache:
    root: Path
    #: Whether what it lacks may not be fetched.
    offline: bool = False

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
    def exclusive(self, name: str) -> Iterator[None]:
        """Keeps two processes from making the same thing at once."""
        import filelock

        (self.root / "busy").mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.root / "busy" / name):
            yield

    @contextlib.contextmanager
    def if_free(self, name: str) -> Iterator[bool]:
        """Like `exclusive`, but says at once whether it got it."""
        import filelock

        (self.root / "busy").mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.root / "busy" / name, timeout=0)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire()
        try:
            yield lock.is_locked
        finally:
            lock.release()

    def made(self, kind: str, key: str, make: Callable[[Path], object]) -> Path:
        """A file or folder that `make` creates the first time that it is asked for."""
        path = self.root / kind / key
        if not path.exists():
            with self.exclusive(f"{kind}-{key}"):
                if not path.exists():
                    with atomically(path) as draft:
                        make(draft)
        return path

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder on the cache's file system, so that hard links reach it."""
        folder = self.root / "scratch" / uuid.uuid4().hex[:12]
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            remove(folder)
