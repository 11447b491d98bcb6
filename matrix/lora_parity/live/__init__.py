"""Holds a model in a trainer's memory against the server that makes its rollouts. docs/swaps.md shows how.

This package needs torch and the standard library, and none of the tool's other dependencies.
"""

from typing import Any

from lora_parity.live.comparing import compare, remember
from lora_parity.live.server import ServerError
from lora_parity.live.verdict import LiveCause, LiveVerdict

__all__ = ["LiveCause", "LiveVerdict", "ParityCallback", "ServerError", "compare", "remember"]


def __getattr__(name: str) -> Any:
    """Imports the callback only when it is asked for, since that imports transformers."""
    if name == "ParityCallback":
        from lora_parity.live.callback import ParityCallback

        return ParityCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
