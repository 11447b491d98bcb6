"""Work side by side, in threads that never keep Ctrl-C from ending the job."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(work: Callable[[T], R], items: Sequence[T], width: int) -> list[R]:
    """Items are begun in order. The first error is raised at once, and no further item is begun."""
    if width < 2 or len(items) < 2:
        return [work(item) for item in items]
    waiting = list(enumerate(items))[::-1]
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    changed = threading.Condition()

    def loop() -> None:
        while True:
            with changed:
                if errors or not waiting:
                    changed.notify()
                    return
                at, item = waiting.pop()
            try:
                results[at] = work(item)
            except BaseException as error:
                errors.append(error)

    try:
        for _ in range(min(width, len(items))):
            threading.Thread(target=loop, daemon=True).start()
        with changed:
            changed.wait_for(lambda: errors or len(results) == len(items))
    finally:
        with changed:
            waiting.clear()
    if errors:
        raise errors[0]
    return [results[at] for at in range(len(items))]
