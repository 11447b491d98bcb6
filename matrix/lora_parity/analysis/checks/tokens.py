"""`tokens`: the same text or messages must give the same prompt ids."""

from typing import Any

from lora_parity.analysis.causes.evidence import Evidence, is_unlike_file, tokenizer_classes
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.core.checks import OWN_OUTPUT, needs_weights, stressed
from lora_parity.core.text import first_difference, without_spaces
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import GenerateRequest, TokenizeRequest, text_prompts


def questions(replay: Replay) -> Asking[None]:
    spec, script = replay.spec, replay.script
    tokens = yield from replay.ask("prompt_ids", TokenizeRequest([case.prompt for case in spec.cases]), Turn.TOKENIZER)
    own = (item["ids"] for item in tokens.items)
    other = [ids for ids, prompt in zip(own, script.prompts, strict=False) if ids != prompt]
    if other and needs_weights(spec.checks):
        yield from replay.ask(
            OWN_OUTPUT, GenerateRequest(text_prompts(other), replay.adapter, replay.greedy), Turn.RISKY
        )
    for case in spec.stress.cases:
        if case.id in script.stress:
            yield from replay.ask(stressed(case.id, "prompt_ids"), TokenizeRequest([case.prompt]), Turn.STRESS)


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
    return coded_finding("differs", "prompt_ids", figures, count=len(differing), total=len(paired), example=example)


def cause(evidence: Evidence) -> Diagnosis:
    differing = [(a, b) for _, a, b in evidence.comparison.paired("prompt_ids") if a["ids"] != b["ids"]]
    if found := _bos(evidence, differing):
        return found
    # Only text has ids in tokenizer.json; where that can't be read, a template shows in what the ids spell.
    chats = all(a.get("file_ids") is None and b.get("file_ids") is None for a, b in differing)
    spelled = [(a.get("spell", ""), b.get("spell", "")) for a, b in differing]
    for left, right in spelled if chats else ():
        if without_spaces(left) != without_spaces(right) or (left != right and _same_text_agrees(evidence)):
            at = max(0, first_difference(left, right) - 10)
            return coded_cause("template", example=f"{right[at : at + 40]!r} stands for {left[at : at + 40]!r}")
    wrong = [name for side, name in enumerate(evidence.names) if any(is_unlike_file(pair[side]) for pair in differing)]
    fields: dict[str, Any] = tokenizer_classes(evidence) | ({"sides": wrong} if wrong else {})
    return coded_cause("tokenizer", **fields)


def _same_text_agrees(evidence: Evidence) -> bool:
    """Whether both sides spell the same ids alike, so that other white space must be in the ids."""
    return evidence.agrees("text") or "text" not in evidence.findings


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
    if kind == "doubled":
        return coded_cause("bos_doubled", side=evidence.names[side], token=token)
    if kind == "extra":
        return coded_cause("bos_missing", side=evidence.names[1 - side], token=token)
    return coded_cause("bos_different", side=evidence.names[1], token=token, other_token=differing[0][1]["ids"][0])


def _start(left: list[int], right: list[int]) -> tuple[str, int, int]:
    """How the two start differently, on which side the token in question is, and its id."""
    for side, (longer, shorter) in enumerate([(left, right), (right, left)]):
        if longer[1:] == shorter:
            return "doubled" if shorter[:1] == longer[:1] else "extra", side, longer[0]
    return ("replaced", 0, left[0]) if left and left[1:] == right[1:] else ("other", 0, 0)
