"""Ends what a killed invocation left running. Each program is noted in a claim for as long as it may be alive."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from lora_parity.cache import Cache, clear_scratch
from lora_parity.files import remove

STARTED = "started"


def sweep(cache: Cache) -> None:
    for claim in cache.abandoned(STARTED):
        try:
            noted: dict[str, Any] = json.loads(claim.read_text("utf-8"))
        except (OSError, ValueError):
            noted = {}
        if "session" in noted:
            _end_processes(noted["session"], Path(noted["folder"]))
        if "container" not in noted or _remove_container(noted["container"]):
            remove(claim)
    for claim in cache.abandoned("scratch"):
        clear_scratch(claim)


def _end_processes(session: int, folder: Path) -> None:
    """Process ids are used again, so the session counts only if one of its processes works in the program's folder."""
    import psutil

    members, ours = [], False
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session:
                members.append(process)
                ours |= Path(process.cwd()) == folder
    for process in members if ours else ():
        with contextlib.suppress(psutil.Error):
            process.kill()
    if folder.name.startswith("lp-"):
        remove(folder)


def _remove_container(name: str) -> bool:
    from lora_parity.runtimes.containers import DOCKER_ERRORS, connect, removed

    try:
        return removed(connect(), name)
    except DOCKER_ERRORS:
        return False
