"""Progress on standard error: live on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator

from lora_parity.events import Update
from lora_parity.reports.words import printable

#: When piped, a step's detail is printed no more often than this.
QUIET_SECONDS = 15


class Progress:
    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Update]:
        began = time.monotonic()
        outcome = "failed"
        try:
            with self._live(title) if sys.stderr.isatty() else self._plain(title) as update:
                yield update
            outcome = "done"
        except KeyboardInterrupt:
            outcome = "interrupted"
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
        from rich import console, progress

        text = progress.TextColumn("{task.description}", markup=False)
        columns = (progress.SpinnerColumn(), text, progress.TimeElapsedColumn())
        with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as display:
            task = display.add_task(printable(title), total=None)
            yield lambda detail: display.update(task, description=printable(f"{title}: {detail}"))
