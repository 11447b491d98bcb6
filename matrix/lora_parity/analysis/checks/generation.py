"""`generation`: with the user's settings, the same prompt ids must end in the same ids."""

from lora_parity.analysis.causes.evidence import Evidence, one_sided_default, other_settings, other_stop, repeated_token
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.statistics import sign_test
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import GenerateRequest, text_prompts

SIGNIFICANT = 0.01


def questions(replay: Replay) -> Asking[None]:
    prompts = text_prompts(replay.script.prompts)
    yield from replay.ask("generation", GenerateRequest(prompts, replay.adapter, replay.generation))


def check(comparison: Comparison) -> Finding:
    flips = comparison.flips(comparison.paired("generation"))
    if not flips.faults:
        return Finding("agree", figures=flips.figures())
    left, right, fields = comparison.left, comparison.right, flips.fields()
    hidden = flips.hidden or left.generation.get("repetition_penalty", 1) != 1
    if hidden and left.generation == right.generation and not comparison.in_float32:
        # Rounding has no direction, so answers that mostly grow, or mostly shrink, are not its doing.
        longer, shorter = flips.lengths()
        if sign_test(longer, shorter) >= SIGNIFICANT:
            return coded_finding("inconclusive", "answers_unsure", flips.figures(), **fields)
        fields |= {"longer": longer, "shorter": shorter}
    return coded_finding("differs", "answers", flips.figures(), **fields)


def cause(evidence: Evidence) -> Diagnosis | None:
    comparison = evidence.comparison
    flips, given = comparison.flips(comparison.paired("generation")), comparison.right.generation
    if found := other_settings(evidence):
        return found
    if given.get("num_beams", 1) == 1:
        return (
            other_stop(evidence, flips.faults) or one_sided_default(evidence, flips, given) or repeated_token(evidence)
        )
    longer, shorter = flips.lengths()
    if max(longer, shorter) > 3 * min(longer, shorter):
        return coded_cause("beam_scoring", side=evidence.names[1], favours="longer" if longer > shorter else "shorter")
    return coded_cause("beam_scoring")
