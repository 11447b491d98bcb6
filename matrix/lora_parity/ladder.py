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
    "batch": ("scored_twice", "batch"),
    "sampling": ("samples",),
    "task": ("answers",),
}
#: A fault on one of these rungs also shows on those above it. The script shields them from `tokens`.
CONTAGIOUS = ("base", "adapter", "greedy", "generation")
#: The checks whose verdict depends on a tolerance.
NOISY = (*CONTAGIOUS, "batch", "sampling", "task")
#: Starts the names of the stress cases' records.
STRESS = "stress/"
#: Greedy output from a run's own prompt ids, for the cases where they are not the reference's.
OWN_OUTPUT = "own_output"
#: The reference's scores of some of the script once more, at another length.
AGAIN = "again"
#: For each record of scores, the same for the built-in varied texts. They are taken where half precision is involved.
VARIED = {"base_scores": "varied_base_scores", "adapter_scores": "varied_adapter_scores"}
#: A trial with an altered adapter needs only enough of the script to tell a match from a miss.
TRIAL_CASES = 16


def stressed(case: str, record: str) -> str:
    """The name of a stress case's record."""
    return f"{STRESS}{case}/{record}"


def records_for(checks: Iterable[str]) -> set[str]:
    return {name for check in checks for name in LADDER[check]}


def needs_weights(checks: Iterable[str]) -> bool:
    return not set(checks) <= {"tokens", "text"}


def greedy_settings(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The part of the user's settings that the `greedy` check and the script keep."""
    return {"max_new_tokens": generation["max_new_tokens"]}
