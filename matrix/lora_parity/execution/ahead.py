"""Builds the next environment while an engine runs. A Docker build is slow, yet keeps barely one core busy."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from lora_parity.environments.lock import Lock
from lora_parity.errors import RunFailure
from lora_parity.runtimes.base import Runtime


def build_ahead(runtime: Runtime, lock: Lock) -> None:
    """Returns at once. The run's own build waits for this one; or if it failed, tries again and reports why."""

    def build() -> None:
        with contextlib.suppress(RunFailure, OSError):
            runtime.build(lock, Path(os.devnull), lambda _: None)

    # Not waited for, so that Ctrl-C ends the job at once. Nothing half-built ever gets an environment's name.
    threading.Thread(target=build, daemon=True).start()
