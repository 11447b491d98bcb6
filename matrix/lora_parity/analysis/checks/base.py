"""`base`: without the adapter, the script must get the same logprobs."""

from statistics import fmean, median
from typing import Any

from lora_parity.analysis.causes import next_tokens
from lora_parity.analysis.causes.evidence import Evidence, not_a_number, other_source, repeated_token, varies
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import LEAST_TOKENS, Distance, top_figures
from lora_parity.core.checks import AGAIN
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import ScoreRequest, text_prompts

SCORED_AGAIN = 4
#: The error in the second half of the cases must be this many times that at the early positions.
GROWTH = 2
EARLY = 4
LEAST_POSITIONS = 8


def questions(replay: Replay) -> Asking[None]:
    yield from replay.ask_scores("base_scores", None, Turn.BASE_MODEL, varied=replay.calibrates)
    yield from next_tokens.questions(replay, "base_scores", None, Turn.BASE_MODEL)
    if replay.calibrates:
        shorter = [ids[: max(2, len(ids) - 3)] for ids in replay.script.sequences[:SCORED_AGAIN]]
        yield from replay.ask(AGAIN, ScoreRequest(text_prompts(shorter)), Turn.BASE_MODEL)
    yield from replay.ask_stress_scores("base_scores", None, Turn.BASE_MODEL)


def check(comparison: Comparison) -> Finding:
    scores = comparison.scores("base_scores")
    distance = Distance.of(*scores, comparison.cases)
    finding = distance.finding(comparison.tolerance("base_scores"), "base", top_figures(*scores))
    if dtypes := _wrong_dtype(comparison):
        return coded_finding("differs", "dtype", finding.figures, **dtypes, **finding.fields)
    if finding.status == "agree" and distance.max_abs and distance.tokens < LEAST_TOKENS and not comparison.in_float32:
        figures = finding.figures | {"tokens_needed": LEAST_TOKENS}
        return coded_finding("inconclusive", "too_few_tokens", figures, count=distance.tokens, needed=LEAST_TOKENS)
    return finding


def under_stress(comparison: Comparison) -> Finding:
    return comparison.distance("base_scores", "base")


def _wrong_dtype(comparison: Comparison) -> dict[str, Any]:
    right = comparison.right
    loaded = right.loaded.get("dtype")
    expected = comparison.left.loaded.get("dtype") if right.dtype == "auto" else right.dtype
    return {"actual": str(loaded), "expected": str(expected)} if loaded and loaded != expected else {}


def cause(evidence: Evidence) -> Diagnosis | None:
    if dtypes := _wrong_dtype(evidence.comparison):
        return coded_cause("default_dtype" if evidence.comparison.right.dtype == "auto" else "dtype", **dtypes)
    return (
        next_tokens.only_prompt_logprobs(evidence, "base_scores")
        or not_a_number(evidence, "base")
        or varies(evidence, "base")
        or _position(evidence)
        or other_source(evidence, "model")
        or repeated_token(evidence)
    )


def _position(evidence: Evidence) -> Diagnosis | None:
    """The first token attends only to itself, so no position encoding and no window can change its logprobs."""
    comparison = evidence.comparison
    gaps = [
        [abs(a - b) for a, b in zip(left["logprobs"], right["logprobs"], strict=False)]
        for _, left, right in comparison.paired("base_scores")
    ]
    gaps = [case for case in gaps if len(case) >= LEAST_POSITIONS]
    if not gaps:
        return None
    tolerance = comparison.tolerance("base_scores")
    first, early = median(case[0] for case in gaps), median(gap for case in gaps for gap in case[:EARLY])
    late = fmean(gap for case in gaps for gap in case[len(case) // 2 :])
    if first > tolerance.max_abs / 2 or late < GROWTH * early or late <= tolerance.mean_abs:
        return None
    start = min((at for case in gaps for at, gap in enumerate(case) if gap > tolerance.max_abs), default=0)
    if start >= 4 * LEAST_POSITIONS and comparison.in_float32:
        return coded_cause("window", position=start)
    return coded_cause("rope", early=early, late=late)
