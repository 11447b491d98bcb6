"""What one command remembers until it ends, and how it says that an answer is an old one."""

import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from lora_parity.core.events import Listener
from lora_parity.core.text import counted

T = TypeVar("T")

_SECONDS_IN = {"day": 24 * 3600, "hour": 3600, "minute": 60}
#: These are the values that turn a variable on, for uv and for the hub's client alike.
_TRUE_VALUES = ("1", "true", "yes", "on")


class CommandMemory:
    """Keeps the answers about names that move, so that all parts and threads of a command see the same ones."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def once(self, key: Hashable, ask: Callable[[], T]) -> T:
        """Returns what `ask` gave for this key, and calls it only if it has not answered yet."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._answers:
                self._answers[key] = ask()
        return cast(T, self._answers[key])

    def note(self, listener: Listener, text: str) -> None:
        """Tells the user something, unless this command has told it already."""
        self.once(("note", text), lambda: listener.note(text))


def is_set(variable: str) -> bool:
    """Returns whether an environment variable that is a switch is turned on."""
    return os.environ.get(variable, "").lower() in _TRUE_VALUES


def how_long_ago(timestamp: float) -> str:
    """Returns the age of a time in seconds since the epoch, such as "3 days ago"."""
    age = time.time() - timestamp
    for unit, seconds in _SECONDS_IN.items():
        if age >= seconds:
            return f"{counted(int(age // seconds), unit)} ago"
    return "less than a minute ago"
