"""Results go to standard output. Notes, the log and, on a terminal, the steps under way go to standard error."""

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
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import rich.progress

    from lora_parity import api


def note(line: str) -> None:
    from lora_parity.api import text

    # In one write, so that threads don't share a line.
    print(f"{text.printable(line)}\n", end="", file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=1))


def show(found: dict[str, Any], as_text: Callable[[dict[str, Any]], str], *, as_json: bool) -> None:
    if as_json:
        print_json(found)
    else:
        print(as_text(found))


def show_matrix(
    matrix: api.Matrix, out: Path, *, as_json: bool, measured: bool = True, servers: Sequence[str] = ()
) -> None:
    from lora_parity.api import text

    if measured:
        note(f"Runs: {matrix.runs['executed']} executed, {matrix.runs['cached']} cached. The results are in {out}")
    if cell := next((cell for cell in matrix.cells if cell.failed_checks), None):
        note(f"For a cell's evidence: {shlex.join(['lora-parity', 'explain', str(out), cell.id])}")
    if as_json:
        print_json(matrix.to_json())
    else:
        print(f"\n{text.terminal_report(matrix, servers)}")


class _NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def show_log(*, verbose: bool) -> None:
    handler, log = _NoteHandler(), logging.getLogger("lora_parity")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    log.handlers = [handler]
    log.setLevel(logging.INFO if verbose else logging.WARNING)


class Progress:
    """The command line's listener."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._display: rich.progress.Progress | None = None

    def note(self, text: str) -> None:
        note(text)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Callable[[str], None]]:
        from lora_parity import api

        with contextlib.ExitStack() as shown:
            logged = shown.enter_context(api.LogListener().step(title))
            yield shown.enter_context(self._live(title)) if sys.stderr.isatty() else logged

    @contextlib.contextmanager
    def _live(self, title: str) -> Iterator[Callable[[str], None]]:
        """All the steps that are going on share one display."""
        from rich import console, progress

        from lora_parity.api.text import printable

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
