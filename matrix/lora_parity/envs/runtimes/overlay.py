"""Builds an overlay: the few packages that the training library needs on top of an environment of the user's.

An overlay is a folder in the cache that comes first on PYTHONPATH, so the environment itself stays as it is.
"""

import sys
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.base import append_to_log, build_failure
from lora_parity.envs.runtimes.site_packages import damaged_packages
from lora_parity.envs.uv import Uv, UvError


def overlay_key(lock: Lock) -> str:
    """Returns a key that is equal for the locks whose overlays have the same files."""
    return digest("overlay", lock.target.python, lock.target.platform, lock.overlay)


def overlay_folder(cache: Cache, lock: Lock) -> Path:
    """Returns where the lock's overlay is. It lies among the venvs, and is evicted like one."""
    return cache.root / "venvs" / overlay_key(lock)


def build_overlay(cache: Cache, lock: Lock, log: Path) -> None:
    """Installs the lock's overlay, unless it is there and whole. Raises RunFailure."""
    folder = overlay_folder(cache, lock)

    def install(target: Path, *options: str) -> None:
        where = ["--python", sys.executable, "--target", str(target), *lock.target.platform_arguments()]
        Uv(cache).install(lock.overlay, lock.target, *where, *options)

    try:
        with cache.exclusive(f"mending-{folder.name}"):
            cache.made("venvs", folder.name, install)
            if damaged_packages(folder, lock.overlay):
                cache.discard(folder)
                # uv's cache has the same files, under other names.
                cache.made("venvs", folder.name, lambda draft: install(draft, "--no-cache"))
    except UvError as error:
        append_to_log(log, error.output)
        raise build_failure(str(error), error) from error
