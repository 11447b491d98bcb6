"""Lets one process wake another as soon as it has written a file for it.

A signal is a named pipe, which also works between a container and its host. It carries no message. Whoever waits
looks at the files again after each wake, and after LONGEST_WAIT_SECONDS without one.
"""

from __future__ import annotations

import contextlib
import os
import select
import time
from pathlib import Path

LONGEST_WAIT_SECONDS = 0.5
#: On a file system that has no named pipes, the files are looked at this often instead.
PAUSE_SECONDS = 0.02


def wake(pipe: Path) -> None:
    """Wakes the process that waits on this pipe, if there is one."""
    with contextlib.suppress(OSError):
        descriptor = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


class Waiter:
    """The waiting end of a signal. A wake that comes between two waits ends the second one at once."""

    def __init__(self, pipe: Path) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            if not pipe.exists():
                os.mkfifo(pipe)
            # If it were open only for reading, it would count as readable for good once a writer had left.
            self._descriptor = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)

    def wait(self) -> None:
        """Returns when it is woken, or has waited long enough to look again anyway."""
        if self._descriptor is None:
            time.sleep(PAUSE_SECONDS)
            return
        watched = select.poll()
        watched.register(self._descriptor, select.POLLIN)
        if watched.poll(1000 * LONGEST_WAIT_SECONDS):
            os.read(self._descriptor, 4096)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
