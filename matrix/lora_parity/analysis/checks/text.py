"""`text`: the same ids must decode to the same text."""

from collections.abc import Iterator

from lora_parity.analysis.comparison import Comparison
from lora_parity.analysis.evidence import Evidence, tokenizer_classes
from lora_parity.analysis.script import RecordRequest, Replay, Turn
from lora_parity.core.text import first_difference, without_spaces
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding


def requests(replay: Replay) -> Iterator[RecordRequest]:
    yield RecordRequest("text", "decode", replay.script.sequences, Turn.TOKENIZER)
    yield from replay.on_stress_cases("text", "decode")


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


under_stress = check


def cause(evidence: Evidence) -> Diagnosis:
    if all(without_spaces(a["text"]) == without_spaces(b["text"]) for _, a, b in evidence.comparison.paired("text")):
        return coded_cause("decoded_spaces")
    return coded_cause("decoded_text", **tokenizer_classes(evidence))
