"""Measures the disk that environments take, and removes the least recently used. It goes by the ledger alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.files import remove, remove_drafts
from lora_parity.runtimes.bytecode import shared_bytecode
from lora_parity.runtimes.installed import package_of
from lora_parity.runtimes.ledger import LEDGER, Entry, entries, home_of, use_lock

#: The cache's folders that environments fill.
FOLDERS = ("uv", "venvs", "homes", "bytecode")


def bytes_in(folders: Iterable[Path]) -> int:
    """Hard links count once."""
    sizes = {}
    waiting = list(map(str, folders))
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as listing:
            for found in listing:
                if found.is_dir(follow_symlinks=False):
                    waiting.append(found.path)
                elif found.inode() not in sizes:
                    sizes[found.inode()] = found.stat(follow_symlinks=False).st_size
    return sum(sizes.values())


def image_bytes(cache: Cache) -> int:
    """Shared layers count once, and the base image not at all. It is 0 while Docker doesn't answer."""
    parents = {tag: parent for e in entries(cache) if e.runtime == "docker" for tag, parent in e.parts.items()}
    if not parents:
        return 0
    from lora_parity.runtimes.containers import DOCKER_ERRORS, connect

    sizes: dict[str, int] = {}
    with contextlib.suppress(*DOCKER_ERRORS):
        client = connect()
        for name in {*parents, *parents.values()}:
            with contextlib.suppress(*DOCKER_ERRORS):
                sizes[name] = client.images.get(name).attrs["Size"]
    return sum(sizes[tag] - sizes.get(parent, 0) for tag, parent in parents.items() if tag in sizes)


def environment_bytes(cache: Cache) -> int:
    return bytes_in(cache.root / name for name in FOLDERS) + image_bytes(cache)


def trim(cache: Cache, limit: int) -> list[Entry]:
    """Evicts until the environments take at most `limit` bytes, or all that are left are in use."""
    evicted = []
    for entry in entries(cache):
        if limit and environment_bytes(cache) <= limit:
            break
        evicted += [entry] * evict(cache, entry)
    return evicted


def evict(cache: Cache, entry: Entry) -> bool:
    """What another environment shares with it stays."""
    with cache.if_free(use_lock(entry.key)) as free, cache.exclusive(LEDGER):
        others = [other for other in entries(cache) if other.key != entry.key]
        own = [part for part in entry.parts if all(part not in other.parts for other in others)]
        if not free or (entry.runtime == "docker" and not _remove_images(own[::-1])):
            return False
        for key in own if entry.runtime == "venv" else ():
            _discard(cache, cache.root / "venvs" / key)
            remove_drafts(cache.root / "venvs" / key)
        remove(home_of(cache, entry.key))
        unused = entry.pins.items() - {pin for other in others for pin in other.pins.items()}
        for package, pin in unused:
            remove(shared_bytecode(cache, entry.python, package, pin))
        # uv can forget only all releases of a package at once. It fetches a wheel again whose folder is gone.
        for info in list(cache.root.glob("uv/archive-v*/*/*.dist-info")):
            if package_of(info) in unused:
                _discard(cache, info.parent)
        remove(cache.root / LEDGER / f"{entry.key}.json")
    return True


def _discard(cache: Cache, folder: Path) -> None:
    """In one step, so that half of it is never taken for the whole."""
    with cache.scratch() as trash, contextlib.suppress(FileNotFoundError):
        folder.rename(trash / "gone")


def _remove_images(tags: list[str]) -> bool:
    """Never by force, so an image stays while any container has it."""
    from docker.errors import NotFound

    from lora_parity.runtimes.containers import DOCKER_ERRORS, connect

    try:
        client = connect()
        for tag in tags:
            with contextlib.suppress(NotFound):
                client.api.remove_image(tag)
    except DOCKER_ERRORS:
        return False
    return True
