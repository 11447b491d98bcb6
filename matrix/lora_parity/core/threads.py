"""Work side by side, in threads that never keep Ctrl-C from ending the job."""

from collections.abc import Callable, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(work: Callable[[T], R], items: Sequence[T], width: int) -> list[R]:
    """Returns the result of `work` for each item, with at most `width` of them being worked on at once.

    Items are begun in order. The first error is raised at once, without waiting for the other threads.
    """
    if width < 2 or len(items) < 2:
        return [work(item) for item in items]

    def numbered_result(position: int) -> tuple[int, R]:
        return position, work(items[position])

    positions = range(len(items))
    # Python waits for the threads of concurrent.futures before it exits, but not for these.
    with ThreadPool(min(width, len(items))) as pool:
        results = dict(pool.imap_unordered(numbered_result, positions))
    return [results[position] for position in positions]
