"""All that reports say about subjects other than a real model with an adapter: miniatures and merged checkpoints.

The other reports call these functions for every subject, and don't know which kinds there are.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from lora_parity.results.cells import Cell

#: The changes of `fix` that give another kind of subject, in words.
SUBJECT_CHANGES = {"merge": "the adapter is merged into the model, in float32"}


def model_name(source: Mapping[str, Any]) -> str:
    """Returns what to call a model, given its entry in a cell's `sources`."""
    if source.get("miniature"):
        return f"a miniature of {source['name']}"
    return str(source["name"])


def model_identity(source: Mapping[str, Any]) -> Hashable:
    """Returns a key that is equal for two models only if reports would describe them alike."""
    return source.get("name"), source.get("revision"), source.get("digest"), bool(source.get("miniature"))


def subject_keys(subject: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a matrix's subject that another document must carry for `subject_notes` to work on it."""
    miniature = subject.get("miniature")
    return {"miniature": miniature} if miniature else {}


def subject_notes(subject: Mapping[str, Any]) -> list[str]:
    """Returns what a reader must know of the subject to trust results on it. For a real model that is nothing."""
    miniature = subject.get("miniature")
    if not miniature:
        return []
    qualities = "small, unquantised" if miniature.get("unquantised") else "small"
    return [
        f"This is a miniature: a {qualities} {miniature['architecture']} "
        "with random weights, and adapters with the real ones' configs and keys. Counts and shapes are the "
        "miniature's. It can't show faults in the real weights, accuracy, long contexts or overflow."
    ]


def repair_notes(repair: Mapping[str, Any]) -> list[str]:
    """Returns what a reader must know of the subject on which a repair was proved, given what `fix` returns."""
    if not repair["miniature"]:
        return []
    return ["The runs had a miniature of the model, and the same repair of its adapter: no real weights."]


def why_no_repro(cell: Cell) -> str | None:
    """Returns why no repro folder can hold the cell's subject, or None if one can."""
    if cell.sources.get("adapter", {}).get("merged"):
        return f"{cell.id} was run on a merged checkpoint, which no repro can hold. `explain` has its evidence."
    return None
