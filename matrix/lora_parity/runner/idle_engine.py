"""Keeps the reference's engine alive between its own run and the trials that judging asks of it."""

import contextlib
from collections.abc import Callable, Iterator

from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.recorder import run_key
from lora_parity.runner.worker import Worker


class IdleEngine:
    """Holds one run's engine while nobody is asking it. Close this to end it."""

    def __init__(self, plan: Plan, run: Run) -> None:
        self._plan = plan
        self._run = run
        self._worker: Worker | None = None

    def answers_for(self, run: Run, key: str) -> bool:
        """Returns whether that run, which has this key, is its own or a copy that changes nothing about it."""
        held = self._run
        has_same_files = run.subject is held.subject and run.variant.loaded_entry is held.variant.loaded_entry
        return has_same_files and held.lock is not None and key == run_key(self._plan, held, held.lock)

    @contextlib.contextmanager
    def borrowed(self, make_worker: Callable[[], Worker]) -> Iterator[Worker]:
        """Yields the worker that it holds, or else a new one. Afterwards it holds that, if it can stay alive."""
        worker = self._worker or make_worker()
        self._worker = None
        with contextlib.ExitStack() as ending:
            ending.callback(worker.close)
            yield worker
            if worker.go_idle():
                self._worker = worker
                ending.pop_all()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None
