"""Progress on standard error: live on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lora_parity.events import Update
from lora_parity.words import printable

if TYPE_CHECKING:
    import rich.progress

#: When piped, a step's detail is printed no more often than this.
QUIET_SECONDS = 15


class Progress:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None

    def note(self, text: str) -> None:
        with self._lock:
            print(printable(text), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Update]:
        began = time.monotonic()
        outcome = "done"
        try:
            with self._live(title) if sys.stderr.isatty() else self._plain(title) as update:
                yield update
        except BaseException as error:
            outcome = "failed" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            self.note(f"{title}: {outcome} ({time.monotonic() - began:.1f} s)")

    @contextlib.contextmanager
    def _plain(self, title: str) -> Iterator[Update]:
        self.note(f"{title} ...")
        last = time.monotonic()

        def update(detail: str) -> None:
            nonlocal last
            if time.monotonic() - last >= QUIET_SECONDS:
                last = time.monotonic()
                self.note(f"{title}: {detail}")

        yield update

    @contextlib.contextmanager
    def _live(self, title: str) -> Iterator[Update]:
        """All the steps that are going on share one display."""
        from rich import console, progress

        with self._lock:
            if self._display is None:
                text = progress.TextColumn("{task.description}", markup=False)
                columns = (progress.SpinnerColumn(), text, progress.TimeElapsedColumn())
                self._display = progress.Progress(*columns, console=console.Console(stderr=True), transient=True)
                self._display.start()
                # A thread that is still building never ends its step, and the cursor must come back.
                atexit.register(self._display.stop)
            display = self._display
            task = display.add_task(printable(title), total=None)
        try:
            yield lambda detail: display.update(task, description=printable(f"{title}: {detail}"))
        finally:
            with self._lock:
                display.remove_task(task)
                if not display.tasks:
                    display.stop()
                    atexit.unregister(display.stop)
                    self._display = None
