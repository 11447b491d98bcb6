"""Starts a run's engine while the reference still writes the script that it is to follow."""

import contextlib
import threading
from contextlib import AbstractContextManager

from lora_parity.envs.runtimes.base import Halted
from lora_parity.runner.worker import Worker


class EarlyStart:
    """Starts one worker's engine in a thread of its own. Close this to end the engine, unless it has been taken.

    `claim` is the run's file lock, which yields whether it was free. If it was not, another invocation is making the
    run, and nothing is started.
    """

    def __init__(self, worker: Worker, claim: AbstractContextManager[bool]) -> None:
        self._worker = worker
        self._held = contextlib.ExitStack()
        self._state = threading.Lock()
        self._starting = True
        self._wanted = True
        self._thread = threading.Thread(target=self._start, args=[claim], daemon=True)
        self._thread.start()

    def _start(self, claim: AbstractContextManager[bool]) -> None:
        try:
            # Without the lock, the run's own turn meets the same error and says why.
            with contextlib.suppress(Halted, OSError):
                if self._held.enter_context(claim):
                    self._worker.start_early()
        finally:
            with self._state:
                self._starting = False
                if not self._wanted:
                    self._end()

    def take(self) -> Worker:
        """Waits for the start to end, and returns the worker, which is then the caller's to close."""
        self._thread.join()
        self._held.close()
        return self._worker

    def close(self) -> None:
        """Ends the engine. One that is still starting is ended by its own thread, so that nobody waits for it here."""
        with self._state:
            self._wanted = False
            if not self._starting:
                self._end()

    def _end(self) -> None:
        with self._held:
            self._worker.close()
