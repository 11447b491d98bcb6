"""How the library reports progress without printing."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

log = logging.getLogger("lora_parity")

#: A step's progress is logged no more often than this.
QUIET_SECONDS = 15

#: Such a function is told how far a step has come, such as "3/16".
Update = Callable[[str], None]


class Listener(Protocol):
    """The object that a job tells of its progress."""

    def note(self, text: str) -> None:
        """Tells something that the user should know, in one line."""

    def step(self, title: str) -> AbstractContextManager[Update]:
        """Spans work that takes a while. An exception that passes through means that it failed."""


class LogListener:
    """The default listener. It writes to the `lora_parity` logger, at the level INFO."""

    def note(self, text: str) -> None:
        log.info("%s", text)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Update]:
        began = time.monotonic()
        last_logged = began
        outcome = "done"

        def update(detail: str) -> None:
            nonlocal last_logged
            if time.monotonic() - last_logged >= QUIET_SECONDS:
                last_logged = time.monotonic()
                log.info("%s: %s", title, detail)

        log.info("%s ...", title)
        try:
            yield update
        except BaseException as error:
            outcome = "failed" if isinstance(error, Exception) else "interrupted"
            raise
        finally:
            log.info("%s: %s (%.1f s)", title, outcome, time.monotonic() - began)
