"""Keeps an adapter with weights in the tower or the projector from `agree` unless the cases have exercised those."""

import dataclasses

from lora_parity.analysis.causes.evidence import Evidence
from lora_parity.analysis.causes.trials import without_parts
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.results.findings import Finding
from lora_parity.results.wording import coded_cause, coded_finding

SCORES = "adapter_scores"


def unseen_tower(evidence: Evidence) -> Asking[Finding | None]:
    """Returns why the checks could not have shown it had the cell dropped that part of the adapter, if that is so."""
    comparison = evidence.comparison
    reference = comparison.left
    code = "tower_unmeasured"
    if reference.chats:
        anchor = comparison.calibration.anchor
        if evidence.trial is None or anchor is None or not anchor.has(SCORES):
            return None
        trial = yield from evidence.trial(without_parts(reference.image_modules))
        if trial is None or Distance.of(anchor.scores(SCORES), trial.scores(SCORES)).exceeds(comparison.tolerance()):
            return None
        code = "tower_too_weak"
    cause = coded_cause(code, ignored=reference.modules_for_images())
    return dataclasses.replace(coded_finding("inconclusive", "tower_unseen"), cause=cause)
