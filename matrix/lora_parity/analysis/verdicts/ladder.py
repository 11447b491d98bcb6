"""Runs the checks, gives each finding its cause and a cell its status, and lists the latent risks."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from lora_parity.analysis.causes.evidence import Evidence, effect_size, feature_cause, is_unlike_file, variation
from lora_parity.analysis.checks import LADDER
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import DEFAULTS
from lora_parity.core.checks import CHECKS
from lora_parity.core.features import FEATURES, features_of
from lora_parity.results.mappings import Fields
from lora_parity.results.model import Diagnosis, Finding, Risk
from lora_parity.results.wording import coded_cause, coded_finding, reason_text

#: What any library's complaint about each kind of problem in an adapter's files has in it.
COMPLAINTS = {
    "adapter_empty": r"(?i)safetensor|header|deserializ|pickle|EOF|empty|contain tensors|size mismatch|no weights",
    "adapter_shapes": r"(?i)shape|size|\brank\b|dimension",
    "adapter_keys": r"(?i)target.modules|lora_[AB]|lora weight|unexpected",
}


def climb(comparison: Comparison, checks: Iterable[str], *, against_reference: bool = True) -> dict[str, Finding]:
    """Each check's finding, from the lowest rung up. Unless it is `against_reference`, either side may be wrong."""
    findings = {}
    for name in checks:
        check = LADDER[name]
        judge = check.check if against_reference else check.compare or check.check
        unmeasured = _unmeasured(comparison, name, alone=against_reference and CHECKS[name].held_to_itself)
        findings[name] = unmeasured or judge(comparison)
    for case, name, finding in under_stress(comparison, findings) if comparison.strict else ():
        if findings[name].status != "differs":
            fields: dict[str, Any] = finding.fields | {"stress_case": case}
            reason = reason_text(finding.code, fields) if finding.code else finding.reason
            findings[name] = dataclasses.replace(
                finding, reason=reason, fields=fields, figures=finding.figures | {"stress_case": case}
            )
    return findings


def under_stress(comparison: Comparison, findings: Mapping[str, Finding]) -> Iterator[tuple[str, str, Finding]]:
    """Each stress case with a check that fails on it, where the spec's own cases don't show that already."""
    fine = [name for name, finding in findings.items() if finding.status in ("agree", "inconclusive")]
    alive = not any(record.outcome in ("crashed", "timeout") for record in comparison.right.case_records.values())
    for case in comparison.right.stress_cases:
        alone, failed = comparison.stress(case), findings.keys() - fine
        for name in fine:
            judge = LADDER[name].under_stress
            if judge is None or not failed.isdisjoint(CHECKS[name].follows):
                continue
            records = [alone.right.records.get(record) for record in CHECKS[name].records]
            ended = [record for record in records if record and record.outcome in ("crashed", "timeout")]
            if ended and alive:
                yield (
                    case,
                    name,
                    coded_finding("differs", "engine_ended", outcome=ended[0].outcome, message=ended[0].reason),
                )
                break
            if alone.left.measured(name) and alone.right.measured(name):
                finding = judge(alone)
                if finding.status == "differs":
                    yield case, name, finding
                    failed.add(name)


def between(comparison: Comparison, names: Iterable[str]) -> dict[str, Finding]:
    """How two runs differ from each other, whether or not either is right."""
    left, right = comparison.left, comparison.right
    findings = climb(comparison, names, against_reference=False)
    for name, finding in findings.items():
        case = finding.figures.get("stress_case")
        one, other = (left.stress(case), right.stress(case)) if case else (left, right)
        # Equal records can both be wrong, as with NaN, but nothing changed from one to the other.
        if (
            finding.status == "differs"
            and left.loaded.get("dtype") == right.loaded.get("dtype")
            and all(one.has(record) and one.items(record) == other.items(record) for record in CHECKS[name].records)
        ):
            findings[name] = dataclasses.replace(finding, status="agree", reason="", code="", fields={})
    return findings


def is_near(finding: Finding) -> bool:
    """Whether noise could tip it: its figures are within a factor of two of the tolerance, or a near-tie flipped."""
    figures = finding.figures
    tolerance = figures.get("tolerance", {})
    share = max((figures[name] / tolerance[name] for name in ("mean_abs", "max_abs") if name in tolerance), default=0)
    return bool(0.5 <= share <= 2 or (share < 2 and figures.get("near_ties")) or finding.status == "inconclusive")


def _unmeasured(comparison: Comparison, check: str, *, alone: bool) -> Finding | None:
    row = CHECKS[check]
    sides = [(comparison.right, "unmeasured"), (comparison.left, "reference_unmeasured")]
    for side, code in sides[:1] if alone else sides:
        for needed in row.records:
            record = side.records.get(needed)
            if record is None:
                return Finding("not_run")
            if not record.ok:
                refused = record.lacking or (record.outcome == "unsupported" and code == "unmeasured")
                # An engine that takes an adapter may still refuse the copies of it that such a check needs.
                with_copies = row.held_to_itself and needed == row.records[-1]
                lacking = {"lacking": True} if refused and (record.lacking or with_copies) else {}
                fields: Fields = {"message": record.reason}
                if code == "reference_unmeasured" and needed == "adapter_scores":
                    fields["effect"] = effect_size(comparison.right)
                return coded_finding("unsupported" if refused else "not_run", code, lacking, **fields)
    return None


def diagnose(evidence: Evidence) -> Asking[dict[str, Finding]]:
    """Returns the findings, each with its cause."""
    diagnosed = {}
    for check, finding in evidence.findings.items():
        cause = yield from cause_of(evidence, check)
        diagnosed[check] = dataclasses.replace(finding, cause=cause)
    return diagnosed


def cause_of(evidence: Evidence, check: str) -> Asking[Diagnosis | None]:
    finding = evidence.findings[check]
    if finding.status == "agree":
        return coded_cause("near_tie") if finding.figures.get("near_ties") else None
    cause = yield from _cause_of(evidence, check)
    left, right = evidence.sides
    for rule in right.rules:
        cause = rule.revised_cause(left, check, finding, cause)
    return cause


def _cause_of(evidence: Evidence, check: str) -> Asking[Diagnosis | None]:
    finding, functions = evidence.findings[check], LADDER[check]
    if finding.status in ("unsupported", "not_run"):
        return _of_refusal(evidence.comparison.right, check)
    if case := finding.figures.get("stress_case"):
        return _of_stress(evidence, case, check, finding)
    for lower in CHECKS[check].follows:
        found = evidence.findings.get(lower)
        if found and found.status == "differs" and "stress_case" not in found.figures:
            return coded_cause("follows", check=lower)
    if finding.status == "differs":
        cause = _cause_in_records(evidence, check)
        if cause is None and functions.cause_by_trial:
            cause = yield from functions.cause_by_trial(evidence)
        return cause or coded_cause("unknown")
    if functions.cause_if_inconclusive:
        return functions.cause_if_inconclusive(evidence)
    return coded_cause("half_precision" if finding.code == "answers_unsure" else "too_few")


def _cause_in_records(evidence: Evidence, check: str) -> Diagnosis | None:
    find_cause = LADDER[check].cause
    return find_cause(evidence) if find_cause else None


def _of_refusal(side: Side, check: str) -> Diagnosis | None:
    """For an adapter that an engine refuses, or dies of."""
    failed = [
        side.records[name] for name in CHECKS[check].records if name in side.records and not side.records[name].ok
    ]
    if not failed or not CHECKS[check].uses_adapter or side.has("adapter_scores"):
        return None
    said, config = failed[0].reason, side.adapter_config
    if failed[0].code not in (None, "", "killed") or failed[0].outcome == "timeout":
        return None
    for problem in side.adapter_problems:
        if problem.kind in COMPLAINTS and re.search(COMPLAINTS[problem.kind], said):
            return problem
    for pattern, code in side.engine.known_errors.items():
        if found := re.search(pattern, said):
            fields: dict[str, Any] = found.groupdict() or {"config": {"target_modules": list(side.adapter_modules)}}
            return coded_cause(code, **fields)
    words = set(re.findall(r"[a-z_]+", said.lower()))
    meant = [
        FEATURES[key] for error, keys in side.engine.feature_errors.items() if re.search(error, said) for key in keys
    ]
    for feature in features_of(config):
        if feature in meant or words.intersection(feature.refusal_words):
            return feature_cause("refused", [feature], config)
    if found := re.search(r"unexpected keyword argument '(\w+)'", said):
        return coded_cause("config_key", key=found[1]) if found[1] in config else None
    return None


def _of_stress(evidence: Evidence, case: str, check: str, finding: Finding) -> Diagnosis:
    alone = evidence.comparison.stress(case)
    if not all(side.measured(check) for side in (alone.left, alone.right)):
        return coded_cause("unknown")
    return _cause_in_records(Evidence(alone, {check: finding}, names=evidence.names), check) or coded_cause("unknown")


def risks(evidence: Evidence) -> list[Risk]:
    """`evidence` has the findings with their causes."""
    comparison, findings = evidence.comparison, evidence.findings
    named = [finding.cause.code for finding in findings.values() if finding.cause]
    problems = comparison.right.file_problems
    found = [Risk(None, "adapter", problem.text, problem) for problem in problems if problem.code not in named]
    found += [
        _risk(case, check, finding, _of_stress(evidence, case, check, finding))
        for case, check, finding in under_stress(comparison, findings)
    ]
    side = comparison.right
    if evidence.agrees("batch") and (own := variation(side).mean_abs) > DEFAULTS["float32"].mean_abs:
        varying = coded_finding("agree", "repeat_varies", mean=own)
        found.append(_risk("longest", "batch", varying, coded_cause("varies", side=evidence.names[1])))
    if (
        "tokens" in findings
        and findings["tokens"].status == "agree"
        and (bos := side.loaded.get("bos_token_id")) is not None
    ):
        doubled = (case for case, _, item in comparison.paired("prompt_ids") if item["ids"][:2] == [bos, bos])
        twice = coded_finding("agree", "bos_twice"), coded_cause("bos_doubled", side=evidence.names[1], token=bos)
        found += [_risk(case, "tokens", *twice) for case in itertools.islice(doubled, 3)]
    told = {risk.case for risk in found if risk.check == "tokens"}
    if "tokens" in findings and findings["tokens"].status != "differs":
        unlike = coded_finding("agree", "unlike_tokenizer_file"), coded_cause("unlike_tokenizer_file")
        found += [_risk(case, "tokens", *unlike) for case in _unlike(comparison) if case not in told]
    return found


def _risk(case: str, check: str, finding: Finding, cause: Diagnosis) -> Risk:
    return Risk(case, check, finding.reason, cause, **finding.coding)


def _unlike(comparison: Comparison) -> list[str]:
    views = [comparison, *map(comparison.stress, comparison.right.stress_cases)]
    return [
        case
        for view in views
        if view.right.measured("tokens")
        for case, item in zip(view.cases, view.right.items("prompt_ids"), strict=True)
        if is_unlike_file(item)
    ]
