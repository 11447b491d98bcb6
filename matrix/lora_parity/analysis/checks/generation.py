"""The `generation` check: with the user's settings, the same prompt ids must end in the same ids."""

from lora_parity.analysis.causes.evidence import (
    Evidence,
    one_sided_default,
    other_settings,
    other_stop_token,
    repeated_token,
)
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.flips import Flips
from lora_parity.analysis.statistics import sign_test
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import GenerateRequest

#: With a p-value under this, the answers' lengths have changed in one direction.
SIGNIFICANT = 0.01
#: A beam search favours longer or shorter answers if those are more than this many times as common as the others.
FAVOURED = 3


def questions(replay: Replay) -> Asking[None]:
    """Asks for each prompt's output with the run's own generation settings."""
    yield from replay.ask("generation", GenerateRequest(replay.prompts, replay.adapter, replay.generation))


def check(comparison: Comparison) -> Finding:
    """Returns whether the outputs are the same, but for those that part at a near-tie."""
    flips = comparison.flips(comparison.paired("generation"))
    figures = flips.figures()
    if not flips.faults:
        return Finding("agree", figures=figures)

    fields = flips.fields()
    if _may_be_rounding(comparison, flips):
        # Rounding has no direction, so answers that mostly grow, or mostly shrink, are not its doing.
        longer, shorter = flips.longer_and_shorter()
        if sign_test(longer, shorter) >= SIGNIFICANT:
            return coded_finding("inconclusive", "answers_unsure", figures, **fields)
        fields["longer"] = longer
        fields["shorter"] = shorter
    return coded_finding("differs", "answers", figures, **fields)


def _may_be_rounding(comparison: Comparison, flips: Flips) -> bool:
    """Returns whether the outputs may part at near-ties that the records don't show."""
    settings = comparison.left.generation
    if comparison.in_float32 or settings != comparison.right.generation:
        return False
    return flips.hides_ties or settings.get("repetition_penalty", 1) != 1


def cause(evidence: Evidence) -> Diagnosis | None:
    """Returns why the outputs differ, if the records in hand show that."""
    unlike_settings = other_settings(evidence)
    if unlike_settings:
        return unlike_settings
    comparison = evidence.comparison
    flips = comparison.flips(comparison.paired("generation"))
    settings = comparison.right.generation
    if settings.get("num_beams", 1) != 1:
        return _beam_scoring(evidence, flips)
    return (
        other_stop_token(evidence, flips.faults)
        or one_sided_default(evidence, flips, settings)
        or repeated_token(evidence)
    )


def _beam_scoring(evidence: Evidence, flips: Flips) -> Diagnosis:
    """Returns the scoring of beams as the cause, with the length that the right side favours if it favours one."""
    longer, shorter = flips.longer_and_shorter()
    if longer > FAVOURED * shorter:
        return coded_cause("beam_scoring", side=evidence.names[1], favours="longer")
    if shorter > FAVOURED * longer:
        return coded_cause("beam_scoring", side=evidence.names[1], favours="shorter")
    return coded_cause("beam_scoring")
