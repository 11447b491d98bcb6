"""Prints results to standard output. Notes, the log and, on a terminal, the steps under way go to standard error."""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import shlex
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import rich.progress

    from lora_parity import api

Result = TypeVar("Result")


def note(line: str) -> None:
    """Prints one line to standard error, with any character that could upset a terminal made harmless."""
    from lora_parity.api import text

    # The line and its end are one write, so that two threads don't share a line.
    print(f"{text.printable(line)}\n", end="", file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=1))


def show(result: Result, as_text: Callable[[Result], str], *, as_json: bool) -> None:
    """Prints what a function of the API returned, as JSON or as the text that `as_text` makes of it."""
    if as_json:
        print_json(result)
    else:
        print(as_text(result))


def show_matrix(
    matrix: api.Matrix, out: Path, *, as_json: bool, measured: bool = True, servers: Sequence[str] = ()
) -> None:
    """Prints a matrix that was written to `out`, after a note on how to see the evidence for its first failure.

    `measured` says whether this command made the matrix's runs. `servers` are the running servers that it asked.
    """
    from lora_parity.api import text

    if measured:
        note(f"Runs: {matrix.runs['executed']} executed, {matrix.runs['cached']} cached. The results are in {out}")
    failed_cells = [cell for cell in matrix.cells if cell.failed_checks]
    if failed_cells:
        command = shlex.join(["lora-parity", "explain", str(out), failed_cells[0].id])
        note(f"For a cell's evidence: {command}")
    if as_json:
        print_json(matrix.to_json())
    else:
        print(f"\n{text.terminal_report(matrix, servers)}")


class _NoteHandler(logging.Handler):
    """Prints each record of the log as a note."""

    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def show_log(*, verbose: bool) -> None:
    """Sends the log's warnings to standard error, and with `verbose` its other lines too."""
    handler = _NoteHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log = logging.getLogger("lora_parity")
    log.handlers = [handler]
    log.setLevel(logging.INFO if verbose else logging.WARNING)


class Progress:
    """The listener that commands give to the API. It prints notes, and on a terminal shows the steps under way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: All the steps that are under way share this. It is None while there are none.
        self._display: rich.progress.Progress | None = None

    def note(self, text: str) -> None:
        note(text)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Callable[[str], None]]:
        """Logs a step, and shows it while it lasts. Yields a function that takes the step's latest detail."""
        from lora_parity import api

        with api.LogListener().step(title) as log_detail:
            if sys.stderr.isatty():
                with self._displayed(title) as show_detail:
                    yield show_detail
            else:
                yield log_detail

    @contextlib.contextmanager
    def _displayed(self, title: str) -> Iterator[Callable[[str], None]]:
        """Gives a step a line of the display. The first step starts the display, and the last one stops it."""
        from lora_parity.api.text import printable

        with self._lock:
            if self._display is None:
                self._display = _start_display()
            display = self._display
            task = display.add_task(printable(title), total=None)

        def show_detail(detail: str) -> None:
            display.update(task, description=printable(f"{title}: {detail}"))

        try:
            yield show_detail
        finally:
            with self._lock:
                display.remove_task(task)
                if not display.tasks:
                    display.stop()
                    atexit.unregister(display.stop)
                    self._display = None


def _start_display() -> rich.progress.Progress:
    """Starts a display on standard error that has a spinner, a text and a clock for each step."""
    from rich import console, progress

    display = progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
    display.start()
    # A thread that is still building never ends its step, and the cursor must come back.
    atexit.register(display.stop)
    return display
