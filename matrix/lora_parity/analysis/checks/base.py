"""The `base` check: without the adapter, the script must get the same logprobs."""

from statistics import fmean, median

from lora_parity.analysis.causes import images, lent_head, next_tokens
from lora_parity.analysis.causes.evidence import Evidence, not_a_number, other_source, repeated_token, varies
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.analysis.scores.top_tokens import top_figures
from lora_parity.core.checks import AGAIN
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import ScoreRequest

#: The number of cases that the reference scores a second time, to show its noise.
SCORED_AGAIN = 4
#: In half precision, fewer distinct tokens than this can't show that two sides agree.
LEAST_TOKENS = 32

#: An error grows with position if, in the second half of the cases, it is this many times that at the early positions.
GROWTH = 2
#: The number of positions that count as early.
EARLY_POSITIONS = 4
#: A case with fewer positions than this can't show that an error grows.
LEAST_POSITIONS = 8
#: An error that sets in at this position or later is put down to an attention window.
LEAST_WINDOW = 32


def questions(replay: Replay) -> Asking[None]:
    """Asks for the scores of the script and of the stress cases, without the adapter."""
    yield from replay.ask_scores("base_scores", None, Turn.BASE_MODEL, varied=replay.calibrates)
    yield from next_tokens.questions(replay, "base_scores", None, Turn.BASE_MODEL)
    if replay.calibrates:
        shortened = [ids[: max(2, len(ids) - 3)] for ids in replay.script.sequences[:SCORED_AGAIN]]
        yield from replay.ask(AGAIN, ScoreRequest(replay.script.chats.prompts(shortened)), Turn.BASE_MODEL)
    yield from replay.ask_stress_scores("base_scores", None, Turn.BASE_MODEL)


def check(comparison: Comparison) -> Finding:
    """Returns whether the base model is loaded in the right dtype, and gives the same logprobs."""
    left, right = comparison.scores("base_scores")
    distance = Distance.of(left, right, comparison.cases)
    finding = distance.finding(comparison.tolerance("base_scores"), "base", top_figures(left, right))

    dtypes = _wrong_dtype(comparison)
    if dtypes:
        return coded_finding("differs", "dtype", finding.figures, **dtypes, **finding.fields)
    if finding.status != "agree" or comparison.in_float32:
        return finding
    if distance.max_abs and distance.tokens < LEAST_TOKENS:
        figures = finding.figures | {"tokens_needed": LEAST_TOKENS}
        return coded_finding("inconclusive", "too_few_tokens", figures, count=distance.tokens, needed=LEAST_TOKENS)
    return finding


def under_stress(comparison: Comparison) -> Finding:
    """Returns the finding on one stress case, by its distance alone."""
    return comparison.distance("base_scores", "base")


def cause(evidence: Evidence) -> Diagnosis | None:
    """Returns why the scores without the adapter differ, if the records in hand show that."""
    dtypes = _wrong_dtype(evidence.comparison)
    if dtypes:
        code = "default_dtype" if evidence.comparison.right.dtype == "auto" else "dtype"
        return coded_cause(code, **dtypes)
    unreliable = (
        next_tokens.only_prompt_logprobs(evidence, "base_scores")
        or not_a_number(evidence, "base")
        or varies(evidence, "base")
    )
    # A cause that a trial proves comes before one that only fits the shape of the error.
    has_trial = images.differs_only_after_images(evidence) or evidence.adapters_on_head
    if unreliable or has_trial:
        return unreliable
    return _likely_cause(evidence)


def cause_by_trial(evidence: Evidence) -> Asking[Diagnosis | None]:
    """Returns why the scores without the adapter differ, if the reference can be made to score the same."""
    if proved := (yield from images.proved_cause(evidence)):
        return proved
    if proved := (yield from lent_head.proved_cause(evidence)):
        return proved
    return _likely_cause(evidence)


def _likely_cause(evidence: Evidence) -> Diagnosis | None:
    return _grows_with_position(evidence.comparison) or other_source(evidence, "model") or repeated_token(evidence)


def _wrong_dtype(comparison: Comparison) -> Fields | None:
    """Returns the fields that name both dtypes, if the right side has loaded another one than it should."""
    right = comparison.right
    actual = right.loaded.get("dtype")
    expected = comparison.left.loaded.get("dtype") if right.dtype == "auto" else right.dtype
    if not actual or actual == expected:
        return None
    return {"actual": str(actual), "expected": str(expected)}


def _grows_with_position(comparison: Comparison) -> Diagnosis | None:
    """Returns the position encoding or an attention window as the cause, if the error starts small and grows.

    The first token attends only to itself, so neither of the two can change its logprobs.
    """
    gaps_by_case = _gaps_of_long_cases(comparison)
    if not gaps_by_case:
        return None
    early_gaps = []
    late_gaps = []
    for gaps in gaps_by_case:
        early_gaps += gaps[:EARLY_POSITIONS]
        late_gaps += gaps[len(gaps) // 2 :]
    first = median(gaps[0] for gaps in gaps_by_case)
    early = median(early_gaps)
    late = fmean(late_gaps)

    tolerance = comparison.tolerance("base_scores")
    if first > tolerance.max_abs / 2 or late < GROWTH * early or late <= tolerance.mean_abs:
        return None
    onset = _first_position_over(tolerance.max_abs, gaps_by_case)
    if onset >= LEAST_WINDOW and comparison.in_float32:
        return coded_cause("window", position=onset)
    return coded_cause("rope", early=early, late=late)


def _gaps_of_long_cases(comparison: Comparison) -> list[list[float]]:
    """Returns the absolute difference at each position of each case that is long enough, up to its first NaN."""
    gaps_by_case = []
    for _, left, right in comparison.paired("base_scores"):
        gaps = []
        for left_logprob, right_logprob in zip(left["logprobs"], right["logprobs"], strict=False):
            if left_logprob is None or right_logprob is None:
                break
            gaps.append(abs(left_logprob - right_logprob))
        if len(gaps) >= LEAST_POSITIONS:
            gaps_by_case.append(gaps)
    return gaps_by_case


def _first_position_over(limit: float, gaps_by_case: list[list[float]]) -> int:
    """Returns the first position at which any case's difference is over the limit, or 0 if there is none."""
    positions = []
    for gaps in gaps_by_case:
        positions += [position for position, gap in enumerate(gaps) if gap > limit]
    return min(positions, default=0)
