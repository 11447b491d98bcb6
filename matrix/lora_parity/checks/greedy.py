"""`greedy`: the same prompt ids must be continued alike. A flip between two near-tied tokens is no fault."""

from __future__ import annotations

from lora_parity.checks.logprobs import Distance
from lora_parity.checks.sides import Comparison
from lora_parity.checks.tokens import first_difference
from lora_parity.results.values import Finding
from lora_parity_harness.protocol import Item


def is_near_tie(left: Item, right: Item, margin: float) -> bool:
    """Whether, where the two first part, each side rates the other's token almost like its own."""
    at = first_difference(left["ids"], right["ids"])
    for own, other in ((left, right), (right, left)):
        if at >= len(own.get("top", ())) or at >= len(other["ids"]):
            return False
        chosen, rival = own["logprobs"][at], dict(own["top"][at]).get(other["ids"][at])
        if chosen is None or rival is None or abs(chosen - rival) > margin:
            return False
    return True


def changed(comparison: Comparison, name: str) -> tuple[list[tuple[str, Item, Item]], list[str]]:
    """The cases whose output differs for another reason than a near-tie, and the ids of the near-ties."""
    differing = [(case, a, b) for case, a, b in comparison.paired(name) if a["ids"] != b["ids"]]
    ties = [case for case, a, b in differing if is_near_tie(a, b, comparison.tolerance.max_abs)]
    return [entry for entry in differing if entry[0] not in ties], ties


def describe(faults: list[tuple[str, Item, Item]], total: int) -> str:
    case, left, right = faults[0]
    example = f"{case}: {left['text'][:60]!r} → {right['text'][:60]!r}"
    if left["text"][:60] == right["text"][:60]:
        at = first_difference(left["ids"], right["ids"])
        example = f"{case}: ids {left['ids'][at : at + 3]} → {right['ids'][at : at + 3]} from token {at}"
    return f"{len(faults)} of {total} answers change ({example})"


def check(comparison: Comparison) -> Finding:
    paired = comparison.paired("greedy")
    faults, ties = changed(comparison, "greedy")
    shared = ((case, a, b, first_difference(a["ids"], b["ids"])) for case, a, b in paired)
    distance = Distance.between(
        (case, a["logprobs"][:at], b["logprobs"][:at])
        for case, a, b, at in shared
        if "logprobs" in a and "logprobs" in b
    )
    figures = distance.figures() | {
        "cases": len(paired),
        "differing": [case for case, _, _ in faults],
        "near_ties": ties,
    }
    if faults:
        return Finding("differs", describe(faults, len(paired)), figures)
    finding = distance.finding(comparison.tolerance, "logprobs while decoding")
    return Finding(finding.status, finding.reason, figures)
