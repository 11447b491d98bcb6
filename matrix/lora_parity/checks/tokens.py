"""`tokens`: the same text or messages must give the same prompt ids."""

from __future__ import annotations

from typing import Any

from lora_parity.checks.comparison import Comparison
from lora_parity.ladder import OWN_OUTPUT
from lora_parity.results.sequences import first_difference
from lora_parity.results.values import Finding
from lora_parity_harness.protocol import Item


def is_unlike_file(item: Item) -> bool:
    """Whether tokenizer.json could be asked, and gives other ids."""
    return item.get("file_ids") not in (None, item["ids"])


def check(comparison: Comparison) -> Finding:
    paired = comparison.paired("prompt_ids")
    differing = [(case, a["ids"], b["ids"]) for case, a, b in paired if a["ids"] != b["ids"]]
    figures: dict[str, Any] = {
        "cases": len(paired),
        "differing": [case for case, _, _ in differing],
        # Both sides can be wrong in the same way, so this is a risk whatever the status.
        "unlike_tokenizer_file": [case for case, _, b in paired if is_unlike_file(b)],
    }
    if not differing:
        return Finding("agree", figures=figures)
    own = comparison.right.records.get(OWN_OUTPUT)
    if own and len(own.items) == len(differing):
        figures["own_output"] = {case: item["text"] for (case, _, _), item in zip(differing, own.items, strict=True)}
    case, left, right = differing[0]
    at = first_difference(left, right)
    example = f"{case} has {right[at : at + 3]} for {left[at : at + 3]} from position {at}"
    return Finding("differs", f"prompt ids differ in {len(differing)} of {len(paired)} cases ({example})", figures)
