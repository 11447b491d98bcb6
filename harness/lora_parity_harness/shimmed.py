"""Prepares each process of an engine: puts the shims in place, lists what it loads, and lets it be traced.

As a program, it does so and then runs an engine's own program:

    python -m lora_parity_harness.shimmed MODULE ARGUMENT...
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

#: This environment variable holds the path of the setup's file, which lies in the mailbox.
SETUP_VARIABLE = "LORA_PARITY_SETUP"
#: Each worker process lists the files that it has loaded in the mailbox, under this name and its process id.
WORKER_LIST_PREFIX = "loaded-"


def loaded_files() -> set[str]:
    """Returns the paths of the Python modules and the shared libraries that this process has loaded."""
    files = set()
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError):
            # A lazy module would take a plain getattr as a reason to import.
            attributes = object.__getattribute__(module, "__dict__")
            files.add(attributes.get("__file__"))
    with contextlib.suppress(OSError):
        memory_map = Path("/proc/self/maps").read_text(errors="replace")
        files.update(re.findall(r" (/.*\.so\S*)$", memory_map, re.MULTILINE))
    return {file for file in files if isinstance(file, str)}


def keep_listing(folder: Path) -> None:
    """Keeps this process's list of loaded files in the mailbox `folder` up to date, and never returns.

    It runs in a thread in each of an engine's worker processes, whose imports the main process can't see.
    """
    listed_files: set[str] = set()
    module_count = 0
    while True:
        if module_count != len(sys.modules):
            module_count = len(sys.modules)
            new_files = loaded_files() - listed_files
            listed_files |= new_files
            worker_list = folder / f"{WORKER_LIST_PREFIX}{os.getpid()}"
            with worker_list.open("a", encoding="utf-8") as file:
                file.writelines(f"{path}\n" for path in new_files)
        time.sleep(1)


@functools.cache
def _packages_by_file() -> dict[str, str]:
    """Returns the package that installed each Python file and shared library, by the file's path."""
    packages = {}
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        site_folder = str(distribution.locate_file(""))
        record = distribution.read_text("RECORD") or ""
        paths = re.findall(r"^([^,\n]+\.(?:py|so[.\d]*)),", record, re.MULTILINE)
        # A loaded file may be known by its path with links followed.
        for root in {site_folder, os.path.realpath(site_folder)}:
            for path in paths:
                packages[f"{root}/{path}"] = name
    return packages


def imported_packages(folder: Path) -> list[str]:
    """Returns the installed packages that this process has loaded, or a worker with a list in the mailbox `folder`."""
    files = loaded_files()
    for worker_list in folder.glob(f"{WORKER_LIST_PREFIX}*"):
        files.update(worker_list.read_text("utf-8", "replace").splitlines())
    packages = _packages_by_file()
    return sorted({packages[file] for file in files if file in packages})


def prepare_worker() -> None:
    """Starts the threads that list and trace this process, and applies the setup's shims to it.

    It is for each process that the harness or an engine starts.
    """
    setup_file = Path(os.environ[SETUP_VARIABLE])
    mailbox_folder = setup_file.parent
    for task in (keep_listing, watch):
        threading.Thread(target=task, args=[mailbox_folder], daemon=True).start()
    setup = Setup(**fields_in(setup_file))
    shims.apply(setup.shims, setup.kernels)


# A process that multiprocessing spawns imports the main module again, as __mp_main__.
if __name__ in ("__main__", "__mp_main__"):
    prepare_worker()
if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
