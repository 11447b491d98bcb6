"""How the library reports progress without printing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

#: Says how far a step has come, such as "3/16".
Update = Callable[[str], None]


class Listener(Protocol):
    def note(self, text: str) -> None:
        """Something that the user should know, in one line."""

    def step(self, title: str) -> AbstractContextManager[Update]:
        """Spans work that takes a while. An exception that passes through means that it failed."""


class Silent:
    def note(self, text: str) -> None:
        pass

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[Update]:
        yield lambda _: None
