"""What every level knows of each check, and the names of the records that checks read.

A check's code is in `analysis.checks`, under the same name. It can't be here, since specs and results need these facts
and lie below analysis.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

ReproAction = Literal["tokenize", "image", "score", "generate", "decode", "batch", "swap", "sample", "task"]


@dataclass(frozen=True)
class CheckType:
    """The facts about one check."""

    #: The records that it needs from each side. The last is its own.
    records: tuple[str, ...]
    #: Where the cause of its fault lies, if the checks below it agree.
    stage: str = ""
    #: The checks below it whose fault it must share. Most don't follow `tokens`, since both sides get the same ids.
    follows: tuple[str, ...] = ()
    #: Whether it needs the model's weights. Without them there is no rounding either, and so no tolerance.
    uses_weights: bool = True
    uses_adapter: bool = True
    #: Whether each side is compared with itself, and so needs nothing of the other.
    held_to_itself: bool = False
    #: What a spec must have for it to run by default.
    default_with: Literal["anything", "images", "adapters", "settings", "sampling", "answers", "never"] = "anything"
    #: Whether it runs on the CPU only if the spec asks for it.
    slow_on_cpu: bool = False
    #: Whether it takes so many requests that slow kernels need hours for them on a full-size model.
    many_requests: bool = False
    #: Whether its record can be shown case by case.
    by_case: bool = True
    #: The key under which its record's items have text that is worth quoting.
    text_key: str | None = None
    #: What a `repro` script has the engine do. Without one, there are no scripts.
    repro_action: ReproAction | None = None

    @property
    def can_see_adapter(self) -> bool:
        """Whether it can fail for an engine that drops the adapter."""
        return self.uses_adapter and not self.held_to_itself


#: The checks form a ladder, given here from the lowest rung up. The lowest that fails names the stage of a fault.
CHECKS = {
    "tokens": CheckType(
        ("prompt_ids",),
        "the tokenizer or chat template",
        uses_weights=False,
        uses_adapter=False,
        text_key="spell",
        repro_action="tokenize",
    ),
    "image": CheckType(
        ("prompt_ids", "images"),
        "how images are prepared",
        uses_adapter=False,
        default_with="images",
        by_case=False,
        repro_action="image",
    ),
    "base": CheckType(
        ("base_scores",),
        "the base model, not the adapter",
        follows=("image",),
        uses_adapter=False,
        repro_action="score",
    ),
    "adapter": CheckType(
        ("base_scores", "adapter_scores"),
        "how the adapter is loaded or applied",
        follows=("image", "base"),
        default_with="adapters",
        repro_action="score",
    ),
    "greedy": CheckType(
        ("greedy",), "decoding", follows=("image", "base", "adapter"), text_key="text", repro_action="generate"
    ),
    "generation": CheckType(
        ("generation",),
        "how the generation settings are applied",
        follows=("image", "base", "adapter", "greedy"),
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
    "swap": CheckType(
        ("swap",), held_to_itself=True, default_with="never", many_requests=True, by_case=False, repro_action="swap"
    ),
    "sampling": CheckType(
        ("samples",),
        "how tokens are drawn",
        follows=("image", "base", "adapter"),
        default_with="sampling",
        slow_on_cpu=True,
        many_requests=True,
        by_case=False,
        repro_action="sample",
    ),
    "task": CheckType(
        ("answers",),
        follows=("tokens", "image", "base", "adapter", "greedy", "generation", "text"),
        default_with="answers",
        many_requests=True,
        repro_action="task",
    ),
}
#: This stands for a check in results from a later release.
UNKNOWN_CHECK = CheckType(("",), by_case=False)
#: This starts the names of the stress cases' records.
STRESS = "stress/"
#: The record of greedy output from a run's own prompt ids, for the cases where they are not the reference's.
OWN_OUTPUT = "own_output"
#: The record in which a run continues the first case that has images, with other images in their place.
OTHER_IMAGES = "other_images"
#: The record in which the reference scores some of the same tokens once more, at another length.
AGAIN = "again"
#: For each record of scores, the same for the built-in varied texts. They are taken where half precision is involved.
VARIED = {"base_scores": "varied_base_scores", "adapter_scores": "varied_adapter_scores"}
#: For each record of scores, the same for a few of its prefixes, taken by generating one token.
NEXT_TOKENS = {"base_scores": "base_next_tokens", "adapter_scores": "adapter_next_tokens"}
#: A trial with an altered adapter needs only enough of the script to tell a match from a miss.
TRIAL_CASES = 16


def stressed(case: str, record: str) -> str:
    """Returns the name of a stress case's record."""
    return f"{STRESS}{case}/{record}"


def check_type(check: str) -> CheckType:
    """Returns the row of a check that results name, which this release may not know."""
    return CHECKS.get(check, UNKNOWN_CHECK)


def in_ladder_order(checks: Collection[str]) -> list[str]:
    """Returns the checks from the lowest rung up. Those that this release doesn't know come last."""
    known = [name for name in CHECKS if name in checks]
    unknown = sorted(set(checks) - CHECKS.keys())
    return known + unknown


def records_for(checks: Iterable[str]) -> set[str]:
    """Returns the names of the records that these checks read."""
    records: set[str] = set()
    for check in checks:
        records.update(CHECKS[check].records)
    return records


def needs_weights(checks: Iterable[str]) -> bool:
    """Returns whether any of these checks needs the model's weights, and not only its tokenizer."""
    return any(CHECKS[check].uses_weights for check in checks)


def greedy_settings(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of the user's settings that holds for the `greedy` check and for the tokens that all score."""
    return {"max_new_tokens": generation["max_new_tokens"]}
