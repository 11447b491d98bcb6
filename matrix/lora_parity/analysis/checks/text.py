"""`text`: the same ids must decode to the same text."""

from lora_parity.analysis.causes.evidence import Evidence, tokenizer_classes
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.core.checks import stressed
from lora_parity.core.text import first_difference, without_spaces
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import DecodeRequest


def questions(replay: Replay) -> Asking[None]:
    yield from replay.ask("text", DecodeRequest(replay.script.sequences), Turn.TOKENIZER)
    for case, ids in replay.script.stress.items():
        yield from replay.ask(stressed(case, "text"), DecodeRequest([ids]), Turn.STRESS)


def check(comparison: Comparison) -> Finding:
    paired = comparison.paired("text")
    differing = [(case, a["text"], b["text"]) for case, a, b in paired if a["text"] != b["text"]]
    figures = {"cases": len(paired), "differing": [case for case, _, _ in differing]}
    if not differing:
        return Finding("agree", figures=figures)
    case, left, right = differing[0]
    start = max(0, first_difference(left, right) - 10)
    example = f"{case}: {left[start : start + 30]!r} → {right[start : start + 30]!r}"
    return coded_finding("differs", "decoded_text", figures, count=len(differing), total=len(paired), example=example)


def cause(evidence: Evidence) -> Diagnosis:
    if all(without_spaces(a["text"]) == without_spaces(b["text"]) for _, a, b in evidence.comparison.paired("text")):
        return coded_cause("decoded_spaces")
    return coded_cause("decoded_text", **tokenizer_classes(evidence))
