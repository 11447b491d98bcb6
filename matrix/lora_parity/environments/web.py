"""Requests to package indexes, which now and then fail once."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

#: Seconds before each further try.
PAUSES = (1, 4, 10)


def patiently(request: Callable[[], T]) -> T:
    """Tries again after a lost connection, a cut download or a server's error, but not after a refusal."""
    import pypi_simple
    import requests

    for pause in PAUSES:
        try:
            return request()
        except (requests.RequestException, pypi_simple.DigestMismatchError) as error:
            if 400 <= (status_of(error) or 500) < 500 and status_of(error) not in (408, 429):
                raise
        time.sleep(pause)
    return request()


def status_of(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def briefly(error: Exception) -> str:
    """The error's own text would hold the address, and with it perhaps a password."""
    return f"HTTP {status_of(error)}" if status_of(error) else type(error).__name__
