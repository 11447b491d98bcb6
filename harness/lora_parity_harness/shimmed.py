"""Prepares each process of an engine: puts the shims in place, lists what it loads, and lets it be traced.

As a program, it runs an engine's own: python -m lora_parity_harness.shimmed MODULE ARGUMENT...
"""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import re
import runpy
import sys
import threading
import time
from pathlib import Path

from lora_parity_harness.cpu import shims
from lora_parity_harness.protocol import Setup, fields_in
from lora_parity_harness.tracing import watch

#: How a worker's list in the mailbox is named.
WORKER_LISTS = "loaded-"


def loaded_files() -> set[str]:
    files = set()
    for module in list(sys.modules.values()):
        # Not getattr: a lazy module would take it as a reason to import.
        with contextlib.suppress(AttributeError):
            files.add(object.__getattribute__(module, "__dict__").get("__file__"))
    with contextlib.suppress(OSError):
        files.update(re.findall(r" (/.*\.so\S*)$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE))
    return {file for file in files if isinstance(file, str)}


def keep_listing(folder: Path) -> None:
    """For a thread in each of an engine's worker processes, whose imports the main process can't see."""
    listed: set[str] = set()
    count = 0
    while True:
        if count != len(sys.modules):
            count, new = len(sys.modules), loaded_files() - listed
            listed |= new
            with (folder / f"{WORKER_LISTS}{os.getpid()}").open("a", encoding="utf-8") as file:
                file.writelines(f"{path}\n" for path in new)
        time.sleep(1)


@functools.cache
def _owners() -> dict[str, str]:
    owners = {}
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        site = str(distribution.locate_file(""))
        paths = re.findall(r"^([^,\n]+\.(?:py|so[.\d]*)),", distribution.read_text("RECORD") or "", re.MULTILINE)
        for root in {site, os.path.realpath(site)}:
            owners.update({f"{root}/{path}": name for path in paths})
    return owners


def imported_packages(folder: Path) -> list[str]:
    files = loaded_files()
    for listing in folder.glob(f"{WORKER_LISTS}*"):
        files.update(listing.read_text("utf-8", "replace").splitlines())
    return sorted({_owners()[file] for file in files if file in _owners()})


SETUP_VARIABLE = "LORA_PARITY_SETUP"


def prepare_worker() -> None:
    """For each process that the harness or an engine starts. A spawned one imports the main module again."""
    setup = Path(os.environ[SETUP_VARIABLE])
    for task in (keep_listing, watch):
        threading.Thread(target=task, args=[setup.parent], daemon=True).start()
    chosen = Setup(**fields_in(setup))
    shims.apply(chosen.shims, chosen.kernels)


if __name__ in ("__main__", "__mp_main__"):
    prepare_worker()
if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
