"""The `greedy` check: the same prompt ids must be continued alike. A flip between two near-tied tokens is no fault."""

from lora_parity.analysis.causes.evidence import (
    Evidence,
    not_a_number,
    one_sided_default,
    other_stop_token,
    repeated_token,
    varies,
)
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.flips import Flips
from lora_parity.analysis.scores.quantisation import changed_answers
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import GenerateRequest


def questions(replay: Replay) -> Asking[None]:
    """Asks for each prompt's greedy output."""
    yield from replay.ask("greedy", GenerateRequest(replay.prompts, replay.adapter, replay.greedy))


def check(comparison: Comparison) -> Finding:
    """Returns whether the outputs are the same, and their logprobs too up to where they part."""
    flips = comparison.flips(comparison.paired("greedy"))
    distance = flips.distance()
    cost = changed_answers(flips) if comparison.right.engine.quantize else {}
    by_distance = distance.finding(comparison.tolerance(), "decoding", flips.figures() | cost)
    figures = by_distance.figures

    if flips.faults:
        may_be_rounding = flips.hides_ties and not comparison.in_float32
        if may_be_rounding and by_distance.status != "differs":
            return coded_finding("inconclusive", "answers_unsure", figures, **flips.fields())
        return coded_finding("differs", "answers", figures, **flips.fields())
    if not distance.tokens and not distance.broken:
        # With no shared logprob, the ids have said all that there is to say.
        return Finding("agree", figures=figures)
    return by_distance


def cause(evidence: Evidence) -> Diagnosis | None:
    """Returns why the greedy outputs differ, if the records in hand show that."""
    comparison = evidence.comparison
    flips = comparison.flips(comparison.paired("greedy"))
    return (
        not_a_number(evidence, "greedy")
        or repeated_token(evidence)
        or other_stop_token(evidence, flips.faults)
        or one_sided_default(evidence, flips, ["max_new_tokens"])
        or varies(evidence, "greedy")
        or _only_while_decoding(evidence, flips)
    )


def _only_while_decoding(evidence: Evidence, flips: Flips) -> Diagnosis | None:
    """Returns decoding as the cause, if the logprobs differ there although they agree when the script is scored."""
    scoring_check = "adapter" if "adapter" in evidence.findings else "base"
    if evidence.agrees(scoring_check) and flips.distance().exceeds(evidence.comparison.tolerance()):
        return coded_cause("decoding")
    return None
