"""Which results answer the same question, and so can be merged or compared."""

from __future__ import annotations

from lora_parity.results.values import Matrix


def unshared(one: Matrix, other: Matrix) -> list[str]:
    """What the two were not both made with. An adapter or a task that only one has is no obstacle."""
    a, b = one.subject, other.subject
    found = [part for part in ("model", "tokenizer", "cases", "settings") if a[part]["digest"] != b[part]["digest"]]
    if "model" in found and "tokenizer" in found:
        found.remove("tokenizer")
    if any(one.reference[key] != other.reference[key] for key in ("engine", "axes")):
        found.append("reference")
    if a["task"] and b["task"] and a["task"]["digest"] != b["task"]["digest"] and "cases" not in found:
        found.append("task")
    # A synthetic adapter is made for its model.
    others = (name for name, digest in a["adapters"].items() if b["adapters"].get(name, digest) != digest)
    return found + [f"adapter {name}" for name in others if "model" not in found]
