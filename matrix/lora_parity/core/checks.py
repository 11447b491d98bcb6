"""What every level knows of each check, and the names of the records that checks read.

A check's code is in `analysis.checks`, under the same name. It can't be here, since specs and results need these facts
and lie below analysis.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class CheckType:
    #: What it needs from each side. The last is its own record.
    records: tuple[str, ...]
    #: Where the cause of its fault lies, if the checks below it agree.
    stage: str = ""
    #: The checks below it whose fault it must share. The script shields most from `tokens`.
    follows: tuple[str, ...] = ()
    #: Without the weights there is no rounding either, and so no tolerance.
    uses_weights: bool = True
    uses_adapter: bool = True
    #: Whether each side is compared with itself, and so needs nothing of the other.
    held_to_itself: bool = False
    #: What a spec must have for it to run by default, and whether it then still has to be asked for on the CPU.
    default_with: Literal["anything", "adapters", "settings", "sampling", "answers"] = "anything"
    slow_on_cpu: bool = False
    #: Whether it takes so many requests that slow kernels need hours for them on a full-size model.
    many_requests: bool = False
    #: Whether its record can be shown case by case, and the key of its items that has text worth quoting.
    by_case: bool = True
    text_key: str | None = None
    #: What a `repro` script has the engine do. Without one, there are no scripts.
    repro_action: Literal["tokenize", "score", "generate", "decode", "batch", "sample", "task"] | None = None

    @property
    def can_see_adapter(self) -> bool:
        """Whether it can fail for an engine that drops the adapter."""
        return self.uses_adapter and not self.held_to_itself


#: The ladder, from the lowest rung up.
CHECKS = {
    "tokens": CheckType(
        ("prompt_ids",),
        "the tokenizer or chat template",
        uses_weights=False,
        uses_adapter=False,
        text_key="spell",
        repro_action="tokenize",
    ),
    "base": CheckType(("base_scores",), "the base model, not the adapter", uses_adapter=False, repro_action="score"),
    "adapter": CheckType(
        ("base_scores", "adapter_scores"),
        "how the adapter is loaded or applied",
        follows=("base",),
        default_with="adapters",
        repro_action="score",
    ),
    "greedy": CheckType(("greedy",), "decoding", ("base", "adapter"), text_key="text", repro_action="generate"),
    "generation": CheckType(
        ("generation",),
        "how the generation settings are applied",
        follows=("base", "adapter", "greedy"),
        default_with="settings",
        text_key="text",
        repro_action="generate",
    ),
    "text": CheckType(
        ("text",),
        "turning ids into text",
        uses_weights=False,
        uses_adapter=False,
        text_key="text",
        repro_action="decode",
    ),
    "batch": CheckType(("scored_twice", "batch"), held_to_itself=True, many_requests=True, repro_action="batch"),
    "sampling": CheckType(
        ("samples",),
        "how tokens are drawn",
        follows=("base", "adapter"),
        default_with="sampling",
        slow_on_cpu=True,
        many_requests=True,
        by_case=False,
        repro_action="sample",
    ),
    "task": CheckType(
        ("answers",),
        follows=("tokens", "base", "adapter", "greedy", "generation", "text"),
        default_with="answers",
        many_requests=True,
        repro_action="task",
    ),
}
#: Stands for a check in results from a later release.
UNKNOWN_CHECK = CheckType(("",), by_case=False)
#: Starts the names of the stress cases' records.
STRESS = "stress/"
#: Greedy output from a run's own prompt ids, for the cases where they are not the reference's.
OWN_OUTPUT = "own_output"
#: The reference's scores of some of the script once more, at another length.
AGAIN = "again"
#: For each record of scores, the same for the built-in varied texts. They are taken where half precision is involved.
VARIED = {"base_scores": "varied_base_scores", "adapter_scores": "varied_adapter_scores"}
#: For each record of scores, the same for a few of its prefixes, taken by generating one token.
NEXT_TOKENS = {"base_scores": "base_next_tokens", "adapter_scores": "adapter_next_tokens"}
#: A trial with an altered adapter needs only enough of the script to tell a match from a miss.
TRIAL_CASES = 16


def stressed(case: str, record: str) -> str:
    """The name of a stress case's record."""
    return f"{STRESS}{case}/{record}"


def check_type(check: str) -> CheckType:
    """For a name that was read from results."""
    return CHECKS.get(check, UNKNOWN_CHECK)


def in_ladder_order(checks: Collection[str]) -> list[str]:
    """Those that this release doesn't know come last."""
    return [name for name in CHECKS if name in checks] + sorted(set(checks) - CHECKS.keys())


def records_for(checks: Iterable[str]) -> set[str]:
    return {name for check in checks for name in CHECKS[check].records}


def needs_weights(checks: Iterable[str]) -> bool:
    return any(CHECKS[check].uses_weights for check in checks)


def greedy_settings(generation: Mapping[str, Any]) -> dict[str, Any]:
    """The part of the user's settings that the `greedy` check and the script keep."""
    return {"max_new_tokens": generation["max_new_tokens"]}
