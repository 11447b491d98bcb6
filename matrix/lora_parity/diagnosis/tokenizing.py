"""Why prompt ids, or the text of ids, differ."""

from __future__ import annotations

import re

from lora_parity.checks.sides import Side
from lora_parity.checks.tokens import is_unlike_file
from lora_parity.diagnosis.evidence import Evidence
from lora_parity.results.sequences import first_difference
from lora_parity.results.values import Diagnosis
from lora_parity_harness.protocol import Item

SEND_IDS = "send token ids instead of text"
ONE_TOKENIZER = (
    "use the transformers and tokenizers releases, and the tokenizer files, that the adapter was trained with"
)


def of_tokens(evidence: Evidence) -> Diagnosis:
    differing = [(a, b) for _, a, b in evidence.comparison.paired("prompt_ids") if a["ids"] != b["ids"]]
    if found := _bos(evidence, differing):
        return found
    # Only text has ids in tokenizer.json; where that can't be read, a template shows in what the ids spell.
    chats = all(a.get("file_ids") is None and b.get("file_ids") is None for a, b in differing)
    spelled = [(a.get("spell", ""), b.get("spell", "")) for a, b in differing]
    for left, right in spelled if chats else ():
        if _wording(left) != _wording(right) or (left != right and _same_text_agrees(evidence)):
            at = max(0, first_difference(left, right) - 10)
            text = f"the chat templates differ: {right[at : at + 40]!r} stands for {left[at : at + 40]!r}"
            return Diagnosis("template", text, "serve with the chat template that the adapter was trained with")
    wrong = [name for side, name in enumerate(evidence.names) if any(is_unlike_file(pair[side]) for pair in differing)]
    text = f"the tokenizers differ{_classes(*evidence.sides)}"
    text += f", and the ids of {' and '.join(wrong)} don't match tokenizer.json" if wrong else ""
    return Diagnosis("tokenizer", text, f"{ONE_TOKENIZER}, or {SEND_IDS}")


def _wording(text: str) -> str:
    return re.sub(r"\s", "", text)


def _same_text_agrees(evidence: Evidence) -> bool:
    """Whether both sides spell the same ids alike, so that other white space must be in the ids."""
    return evidence.agrees("text") or "text" not in evidence.findings


def _classes(left: Side, right: Side) -> str:
    classes = left.loaded.get("tokenizer"), right.loaded.get("tokenizer")
    return f" ({classes[1]} against {classes[0]})" if classes[0] != classes[1] else ""


def _bos(evidence: Evidence, differing: list[tuple[Item, Item]]) -> Diagnosis | None:
    """All cases must differ in their first token alone, and in the same way."""
    known = {side.loaded.get("bos_token_id") for side in evidence.sides} - {None}
    found = {_start(left["ids"], right["ids"]) for left, right in differing}
    # A tokenizer that adds BOS doubles it where a template has one already, and only there.
    found -= {("extra", side, token) for kind, side, token in found if kind == "doubled"}
    if len(found) != 1:
        return None
    kind, side, token = found.pop()
    if kind == "other" or (known and token not in known):
        return None
    has, lacks = evidence.names[side], evidence.names[1 - side]
    if kind == "doubled":
        advice = "tokenize text that a chat template made with add_special_tokens=False"
        return Diagnosis("bos_doubled", f"{has} starts with BOS (id {token}) twice", advice)
    if kind == "extra":
        advice = f"set add_bos_token as it was in training, or {SEND_IDS}"
        return Diagnosis("bos_missing", f"BOS (id {token}) is missing in {lacks}", advice)
    other = differing[0][1]["ids"][0]
    advice = "set bos_token and bos_token_id as they were in training"
    return Diagnosis("bos_different", f"{evidence.names[1]} starts with id {other} instead of BOS (id {token})", advice)


def _start(left: list[int], right: list[int]) -> tuple[str, int, int]:
    """How the two start differently, on which side the token in question is, and its id."""
    for side, (longer, shorter) in enumerate([(left, right), (right, left)]):
        if longer[1:] == shorter:
            return "doubled" if shorter[:1] == longer[:1] else "extra", side, longer[0]
    return ("replaced", 0, left[0]) if left and left[1:] == right[1:] else ("other", 0, 0)


def of_text(evidence: Evidence) -> Diagnosis:
    pairs = [(a["text"], b["text"]) for _, a, b in evidence.comparison.paired("text")]
    if all(_wording(left) == _wording(right) for left, right in pairs):
        advice = "set clean_up_tokenization_spaces alike on both sides"
        return Diagnosis("tokenizer", "the tokenizers decode white space differently", advice)
    return Diagnosis("tokenizer", f"the tokenizers decode differently{_classes(*evidence.sides)}", ONE_TOKENIZER)


def unlike_file() -> Diagnosis:
    text = "the tokenizer that transformers builds is not the one in the model's files"
    return Diagnosis("tokenizer", text, f"{ONE_TOKENIZER}, or load tokenizer.json with tokenizers and {SEND_IDS}")
