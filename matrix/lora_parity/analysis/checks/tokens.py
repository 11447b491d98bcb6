"""The `tokens` check: the same text or messages must give the same prompt ids."""

from dataclasses import dataclass
from typing import Any, Literal

from lora_parity.analysis.causes.evidence import Evidence, is_unlike_file, tokenizer_classes
from lora_parity.analysis.checks import image
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.flips import Paired
from lora_parity.core.checks import OWN_OUTPUT, needs_weights, stressed
from lora_parity.core.text import first_difference, without_spaces
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.images.prompts import IMAGE_TEXT, is_image
from lora_parity_harness.requests import GenerateRequest, TokenizeRequest


@dataclass(frozen=True)
class _FirstTokenChange:
    """How two lists of ids differ that are the same but for a first token."""

    #: One side has the token twice (`doubled`), only one side has it (`extra`), or the other has another (`replaced`).
    kind: Literal["doubled", "extra", "replaced"]
    #: The side that has the token. The left side is 0.
    side: int
    token: int


def questions(replay: Replay) -> Asking[None]:
    """Asks for the ids of each case and each stress case, and for the output of ids that are not the script's."""
    spec = replay.spec
    script = replay.script
    tokens = yield from replay.ask_for_ids()

    unlike_script = []
    for case, item, script_ids in zip(spec.cases, tokens.items, script.prompts, strict=False):
        if item["ids"] != script_ids:
            unlike_script.append(case.as_prompt(item["ids"]))
    if unlike_script and needs_weights(spec.checks):
        request = GenerateRequest(unlike_script, replay.adapter, replay.greedy)
        yield from replay.ask(OWN_OUTPUT, request, Turn.RISKY)

    for case in spec.stress.cases:
        if case.id in script.stress:
            yield from replay.ask(stressed(case.id, "prompt_ids"), TokenizeRequest([case.prompt]), Turn.STRESS)


def check(comparison: Comparison) -> Finding:
    """Returns whether every case gets exactly the same ids on both sides."""
    paired = comparison.paired("prompt_ids")
    differing = _with_other_ids(paired)
    differing_cases = [case for case, _, _ in differing]
    figures: dict[str, Any] = {
        "cases": len(paired),
        "differing": differing_cases,
        # Both sides can be wrong in the same way, so this is a risk whatever the status.
        "unlike_tokenizer_file": [case for case, _, right in paired if is_unlike_file(right)],
    }
    if not differing:
        return Finding("agree", figures=figures)

    outputs = comparison.right.records.get(OWN_OUTPUT)
    if outputs and len(outputs.items) == len(differing):
        figures["own_output"] = {case: item["text"] for case, item in zip(differing_cases, outputs.items, strict=True)}
    case, left, right = differing[0]
    position = first_difference(left["ids"], right["ids"])
    quoted = slice(position, position + 3)
    example = f"{case} has {_listed(right['ids'][quoted])} for {_listed(left['ids'][quoted])} from position {position}"
    return coded_finding("differs", "prompt_ids", figures, count=len(differing), total=len(paired), example=example)


def _listed(ids: list[int]) -> str:
    return "[" + ", ".join(IMAGE_TEXT if is_image(token) else str(token) for token in ids) + "]"


def _with_other_ids(paired: list[Paired]) -> list[Paired]:
    """Returns the cases whose ids differ between the sides."""
    return [(case, left, right) for case, left, right in paired if left["ids"] != right["ids"]]


def cause(evidence: Evidence) -> Diagnosis:
    """Returns whether the ids differ because of the BOS token, the chat template, or else the tokenizer."""
    differing = _with_other_ids(evidence.comparison.paired("prompt_ids"))
    if "image" in evidence.findings and evidence.findings["image"].status == "differs":
        # A dropped image changes the ids too, and so does another number of tiles.
        image_counts = [[sum(map(is_image, item["ids"])) for item in items] for _, *items in differing]
        if any(left_count != right_count for left_count, right_count in image_counts):
            return image.cause(evidence)
    return (
        _bos_cause(evidence, differing) or _template_cause(evidence, differing) or _tokenizer_cause(evidence, differing)
    )


def _bos_cause(evidence: Evidence, differing: list[Paired]) -> Diagnosis | None:
    """Returns the BOS token as the cause, if all these cases differ in their first token alone, and in the same way."""
    change = _common_first_token_change(differing)
    if change is None:
        return None
    bos_tokens = {side.loaded.get("bos_token_id") for side in evidence.sides} - {None}
    if bos_tokens and change.token not in bos_tokens:
        return None
    if change.kind == "doubled":
        return coded_cause("bos_doubled", side=evidence.names[change.side], token=change.token)
    if change.kind == "extra":
        return coded_cause("bos_missing", side=evidence.names[1 - change.side], token=change.token)
    _, _, right = differing[0]
    return coded_cause("bos_different", side=evidence.names[1], token=change.token, other_token=right["ids"][0])


def _common_first_token_change(differing: list[Paired]) -> _FirstTokenChange | None:
    """Returns the change in the first token that accounts for all these cases, if there is one."""
    changes = set()
    for _, left, right in differing:
        change = _first_token_change(left["ids"], right["ids"])
        if change is None:
            return None
        changes.add(change)
    # A tokenizer that adds BOS doubles it where a template has one already, and only there.
    for change in list(changes):
        if change.kind == "doubled":
            changes.discard(_FirstTokenChange("extra", change.side, change.token))
    return changes.pop() if len(changes) == 1 else None


def _first_token_change(left: list[int], right: list[int]) -> _FirstTokenChange | None:
    """Returns how two lists of ids start differently, or None if they differ in more than a first token."""
    for side, (longer, shorter) in enumerate([(left, right), (right, left)]):
        if longer[1:] != shorter:
            continue
        if shorter[:1] == longer[:1]:
            return _FirstTokenChange("doubled", side, longer[0])
        return _FirstTokenChange("extra", side, longer[0])
    if left and left[1:] == right[1:]:
        return _FirstTokenChange("replaced", 0, left[0])
    return None


def _template_cause(evidence: Evidence, differing: list[Paired]) -> Diagnosis | None:
    """Returns the chat template as the cause, if the two sides' ids spell different text."""
    # Only text has ids in tokenizer.json. Where that can't be read, a template shows in what the ids spell.
    for _, left, right in differing:
        if left.get("file_ids") is not None or right.get("file_ids") is not None:
            return None

    # If both sides spell the same ids alike, other white space must be in the ids.
    spaces_count = evidence.agrees("text") or "text" not in evidence.findings
    for _, left, right in differing:
        left_text = left.get("spell", "")
        right_text = right.get("spell", "")
        if left_text == right_text:
            continue
        if spaces_count or without_spaces(left_text) != without_spaces(right_text):
            start = max(0, first_difference(left_text, right_text) - 10)
            quoted = slice(start, start + 40)
            return coded_cause("template", example=f"{right_text[quoted]!r} stands for {left_text[quoted]!r}")
    return None


def _tokenizer_cause(evidence: Evidence, differing: list[Paired]) -> Diagnosis:
    """Returns the tokenizer as the cause, with the sides whose ids are not those of tokenizer.json."""
    left_name, right_name = evidence.names
    wrong_sides = []
    if any(is_unlike_file(left) for _, left, _ in differing):
        wrong_sides.append(left_name)
    if any(is_unlike_file(right) for _, _, right in differing):
        wrong_sides.append(right_name)
    fields: Fields = {"sides": wrong_sides} if wrong_sides else {}
    return coded_cause("tokenizer", **tokenizer_classes(evidence), **fields)
