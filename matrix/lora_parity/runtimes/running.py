"""Keeps count of a runtime's started programs, so that one thread can end those of all the others."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

#: A started program's exit code; None while it runs.
Poll = Callable[[], "int | None"]
MOST_SECONDS = 60


class Halted(BaseException):
    """Unwinds a thread whose job is over."""


class Running:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0
        self._halted = False

    def _check(self) -> None:
        if self._halted:
            raise Halted

    @contextlib.contextmanager
    def counting(self, program: AbstractContextManager[Poll]) -> Iterator[Poll]:
        with self._changed:
            self._check()
            self._count += 1
        try:
            with program as poll:

                def checked() -> int | None:
                    self._check()
                    return poll()

                yield checked
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def halt(self) -> None:
        """Returns once every program has ended. No other can start afterwards."""
        with self._changed:
            self._halted = True
            self._changed.wait_for(lambda: not self._count, MOST_SECONDS)
