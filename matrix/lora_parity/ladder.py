"""The names of the checks and of the records that they read: all that measuring and judging have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

#: Each check, from the lowest rung up, with the records that it needs from each side.
LADDER: dict[str, tuple[str, ...]] = {
    "tokens": ("prompt_ids",),
    "base": ("base_scores",),
    "adapter": ("base_scores", "adapter_scores"),
    "greedy": ("greedy",),
    "generation": ("generation",),
    "text": ("text",),
}
#: Greedy output from a run's own prompt ids, for the cases where they are not the reference's.
OWN_OUTPUT = "own_output"


def records_for(checks: Iterable[str]) -> set[str]:
    return {name for check in checks for name in LADDER[check]}


def needs_weights(checks: Iterable[str]) -> bool:
    return not set(checks) <= {"tokens", "text"}


def greedy_settings(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The part of the user's settings that the `greedy` check and the script keep."""
    return {"max_new_tokens": generation["max_new_tokens"]}
