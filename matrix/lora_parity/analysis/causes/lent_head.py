"""Finds out by trial whether an engine adds a loaded adapter's lm_head to requests that name no adapter.

vLLM's code for the CPU does so before 0.33.0. It gives such a request the slot -1, which torch takes for the last one.
Its other layers skip a batch without adapters, and its output layer doesn't.
"""

from lora_parity.analysis.causes.evidence import RIGHT, Evidence
from lora_parity.analysis.records.questions import Asking, Question, ReferenceRun
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.core.checks import TRIAL_CASES
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity_harness.protocol import ONLY_PART
from lora_parity_harness.requests import ScoreRequest

HEAD = "lm_head"
#: A trial proves the cause only if it leaves at most this share of the difference.
UNEXPLAINED = 0.1


def proved_cause(evidence: Evidence) -> Asking[Diagnosis | None]:
    """Returns a cause if the cell's base model scores as the reference does with only one adapter's lm_head."""
    comparison = evidence.comparison
    anchor = comparison.calibration.anchor
    if anchor is None or not anchor.engine.training_library or not comparison.right.engine.serving:
        return None
    expected = comparison.left.items("base_scores")[:TRIAL_CASES]
    actual = comparison.right.items("base_scores")[:TRIAL_CASES]
    prompts = comparison.left.chats.prompts([item["ids"] for item in expected])
    for adapter in evidence.adapters_on_head:
        request = ScoreRequest(prompts, adapter, changes={ONLY_PART: {"name": HEAD, "gain": 1}})
        trial = yield Question(f"scores with only {HEAD}", request, run=ReferenceRun(anchor.dtype))
        if not trial.ok:
            continue
        left_over = Distance.between(trial.items, actual)
        is_noise = not left_over.exceeds(comparison.tolerance("base_scores"))
        if is_noise and left_over.mean_abs < UNEXPLAINED * Distance.between(expected, actual).mean_abs:
            return coded_cause("lent_head", side=evidence.names[RIGHT], key=adapter)
    return None
