"""Finds out, from an engine's error message, why it refuses an adapter or dies of it."""

import re
from typing import Any

from lora_parity.analysis.causes.evidence import feature_cause
from lora_parity.analysis.records.sides import Side
from lora_parity.core.checks import CHECKS
from lora_parity.core.features import FEATURES, features_of
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause

#: For each kind of problem in an adapter's files, a pattern that any library's complaint about it matches.
COMPLAINTS = {
    "adapter_empty": r"(?i)safetensor|header|deserializ|pickle|EOF|empty|contain tensors|size mismatch|no weights",
    "adapter_shapes": r"(?i)shape|size|\brank\b|dimension",
    "adapter_keys": r"(?i)target.modules|lora_[AB]|lora weight|unexpected",
}


def refusal_cause(side: Side, check: str) -> Diagnosis | None:
    """Returns what in the adapter kept the side from answering for this check, if its error message shows that."""
    failure = side.first_failure(CHECKS[check].records)
    if failure is None or not CHECKS[check].uses_adapter or side.has("adapter_scores"):
        return None
    # A lack of memory, of disk or of time says nothing about the adapter.
    if failure.code not in (None, "", "killed") or failure.outcome == "timeout":
        return None
    finders = (_problem_in_files, _refused_tower, _known_error, _unknown_targets, _refused_feature, _unknown_config_key)
    for find_cause in finders:
        cause = find_cause(side, failure.reason)
        if cause:
            return cause
    return None


def _problem_in_files(side: Side, message: str) -> Diagnosis | None:
    """Returns the first problem in the adapter's files that the message may be a complaint about."""
    for problem in side.adapter_problems:
        if problem.kind in COMPLAINTS and re.search(COMPLAINTS[problem.kind], message):
            return problem
    return None


def _refused_tower(side: Side, message: str) -> Diagnosis | None:
    """Returns a cause if the adapter has weights that only images pass through, and the engine fails on such."""
    if side.image_modules and side.engine.tower_errors and re.search(side.engine.tower_errors, message):
        return coded_cause("tower_refused", ignored=side.modules_for_images())
    return None


def _known_error(side: Side, message: str) -> Diagnosis | None:
    """Returns the cause that the table of engines gives for this message."""
    for pattern, code in side.engine.known_errors.items():
        match = re.search(pattern, message)
        if match:
            fields: dict[str, Any] = match.groupdict() or {"config": {"target_modules": list(side.adapter_modules)}}
            return coded_cause(code, **fields)
    return None


def _unknown_targets(side: Side, message: str) -> Diagnosis | None:
    """Returns a cause if the engine complains of the adapter's targets, and is known to lack or to rename some."""
    engine = side.engine
    if not (engine.target_errors and re.search(engine.target_errors, message)):
        return None
    lacking = [module for module in side.adapter_modules if module in engine.modules_without_lora]
    if lacking:
        return coded_cause("modules_refused", ignored=lacking)
    renamed = [module for module in side.adapter_modules if module in engine.renamed_modules]
    if renamed:
        targets = sorted({engine.renamed_modules.get(module, module) for module in side.adapter_modules})
        return coded_cause("targets_renamed", ignored=renamed, config={"target_modules": targets})
    return None


def _refused_feature(side: Side, message: str) -> Diagnosis | None:
    """Returns a cause if the message names a feature of the adapter, or is how this engine refuses one."""
    words = set(re.findall(r"[a-z_]+", message.lower()))
    implied_features = []
    for pattern, keys in side.engine.feature_errors.items():
        if re.search(pattern, message):
            implied_features += [FEATURES[key] for key in keys]
    for feature in features_of(side.adapter_config):
        if feature in implied_features or words.intersection(feature.refusal_words):
            return feature_cause("refused", [feature], side.adapter_config)
    return None


def _unknown_config_key(side: Side, message: str) -> Diagnosis | None:
    """Returns a cause if the library doesn't know one of the keys in the adapter's config."""
    match = re.search(r"unexpected keyword argument '(\w+)'", message)
    if match and match[1] in side.adapter_config:
        return coded_cause("config_key", key=match[1])
    return None
