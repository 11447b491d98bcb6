"""The `text` check: the same ids must decode to the same text."""

from lora_parity.analysis.causes.evidence import Evidence, tokenizer_classes
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.core.checks import stressed
from lora_parity.core.text import first_difference, without_spaces
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import DecodeRequest


def questions(replay: Replay) -> Asking[None]:
    """Asks for the text of the script's ids, and for that of each stress case."""
    yield from replay.ask("text", DecodeRequest(replay.script.sequences), Turn.TOKENIZER)
    for case, ids in replay.script.stress.items():
        yield from replay.ask(stressed(case, "text"), DecodeRequest([ids]), Turn.STRESS)


def check(comparison: Comparison) -> Finding:
    """Returns whether every case decodes to exactly the same text on both sides."""
    paired = comparison.paired("text")
    differing = [(case, left, right) for case, left, right in paired if left["text"] != right["text"]]
    figures = {"cases": len(paired), "differing": [case for case, _, _ in differing]}
    if not differing:
        return Finding("agree", figures=figures)
    case, left, right = differing[0]
    example = _example(case, left["text"], right["text"])
    return coded_finding("differs", "decoded_text", figures, count=len(differing), total=len(paired), example=example)


def _example(case: str, left: str, right: str) -> str:
    """Returns a few characters of both texts, from around their first difference."""
    start = max(0, first_difference(left, right) - 10)
    quoted = slice(start, start + 30)
    return f"{case}: {left[quoted]!r} → {right[quoted]!r}"


def cause(evidence: Evidence) -> Diagnosis:
    """Returns whether the texts differ in more than their white space."""
    for _, left, right in evidence.comparison.paired("text"):
        if without_spaces(left["text"]) != without_spaces(right["text"]):
            return coded_cause("decoded_text", **tokenizer_classes(evidence))
    return coded_cause("decoded_spaces")
