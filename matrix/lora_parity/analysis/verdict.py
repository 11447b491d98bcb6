"""Runs the checks, gives each finding its cause and a cell its status, and lists the latent risks."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

from lora_parity.analysis.comparison import Comparison
from lora_parity.analysis.evidence import Evidence, effect_size, feature_cause, is_unlike_file, variation
from lora_parity.analysis.logprobs import DEFAULTS
from lora_parity.analysis.merged import export_cause, is_risk
from lora_parity.analysis.sides import Side
from lora_parity.core.checks import CHECKS, STRESS
from lora_parity.core.features import FEATURES, features_of
from lora_parity.results.mappings import Fields
from lora_parity.results.model import CELL_STATUSES, Diagnosis, Finding, Risk
from lora_parity.results.wording import coded_cause, coded_finding, reason_text
from lora_parity_harness.protocol import Record

#: What any library's complaint about each kind of problem in an adapter's files has in it.
COMPLAINTS = {
    "adapter_empty": r"(?i)safetensor|header|deserializ|pickle|EOF|empty|contain tensors|size mismatch|no weights",
    "adapter_shapes": r"(?i)shape|size|\brank\b|dimension",
    "adapter_keys": r"(?i)target.modules|lora_[AB]|lora weight|unexpected",
}


def _function(check: str, name: str) -> Any:
    """One of those in the check's module; None if it has none of that name."""
    return getattr(CHECKS[check].load(), name, None)


def climb(comparison: Comparison, checks: Iterable[str], function: str = "check") -> dict[str, Finding]:
    """Each check's finding, from the lowest rung up."""
    findings: dict[str, Finding] = {
        name: _unmeasured(comparison, name, alone=function == "check" and CHECKS[name].held_to_itself)
        or (_function(name, function) or _function(name, "check"))(comparison)
        for name in checks
    }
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
    alive = not any(record.outcome in ("crashed", "timeout") for record in _own_records(comparison.right).values())
    for case in comparison.right.stress_cases:
        alone, failed = comparison.stress(case), findings.keys() - fine
        for name in (
            name for name in fine if _function(name, "under_stress") and failed.isdisjoint(CHECKS[name].follows)
        ):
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
                finding = _function(name, "under_stress")(alone)
                if finding.status == "differs":
                    yield case, name, finding
                    failed.add(name)


def between(comparison: Comparison, names: Iterable[str]) -> dict[str, Finding]:
    """How two runs differ from each other, whether or not either is right."""
    left, right = comparison.left, comparison.right
    findings = climb(comparison, names, "compare")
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


def _own_records(side: Side) -> dict[str, Record]:
    return {name: record for name, record in side.records.items() if not name.startswith(STRESS)}


def status_of(side: Side, findings: Mapping[str, Finding], *, asked: bool = False) -> tuple[str, str]:
    """A measured cell's status, and the reason for it. An engine may lack checks that the spec has not `asked` for."""
    lacking = {name for name, finding in findings.items() if finding.figures.get("lacking") and not asked}
    lacking = set() if lacking == findings.keys() else lacking
    reasons: dict[str, str] = {}
    for name, record in _own_records(side).items():
        if not (record.ok or record.lacking or name in lacking):
            reasons.setdefault(record.outcome, record.reason)
    for name, finding in findings.items():
        # The cell itself did run, so a check that could not be made leaves it open.
        if name not in lacking:
            reasons.setdefault("inconclusive" if finding.status == "not_run" else finding.status, finding.reason)
    status = min(reasons, key=CELL_STATUSES.index)
    return status, reasons[status] or "every check agrees"


def diagnose(evidence: Evidence) -> dict[str, Finding]:
    return {
        name: dataclasses.replace(found, cause=cause_of(evidence, name)) for name, found in evidence.findings.items()
    }


def cause_of(evidence: Evidence, check: str) -> Diagnosis | None:
    cause = _cause_of(evidence, check)
    return cause if evidence.findings[check].status == "agree" else export_cause(evidence, check, cause)


def _cause_of(evidence: Evidence, check: str) -> Diagnosis | None:
    finding = evidence.findings[check]
    if finding.status == "agree":
        return coded_cause("near_tie") if finding.figures.get("near_ties") else None
    if finding.status in ("unsupported", "not_run"):
        return _of_refusal(evidence.comparison.right, check)
    if case := finding.figures.get("stress_case"):
        return _of_stress(evidence, case, check, finding)
    for lower in CHECKS[check].follows:
        found = evidence.findings.get(lower)
        if found and found.status == "differs" and "stress_case" not in found.figures:
            return coded_cause("follows", check=lower)
    if finding.status == "differs":
        return _of_difference(evidence, check)
    if own := _function(check, "cause_if_inconclusive"):
        return cast(Diagnosis | None, own(evidence))
    return coded_cause("half_precision" if finding.code == "answers_unsure" else "too_few")


def _of_difference(evidence: Evidence, check: str) -> Diagnosis:
    own = _function(check, "cause")
    return (own and own(evidence)) or coded_cause("unknown")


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
    return _of_difference(Evidence(alone, {check: finding}, names=evidence.names), check)


def risks(evidence: Evidence) -> list[Risk]:
    """`evidence` has the findings with their causes."""
    comparison, findings = evidence.comparison, evidence.findings
    named = [finding.cause.code for finding in findings.values() if finding.cause]
    problems = [*comparison.right.adapter_problems, *filter(is_risk, comparison.right.export_problems or ())]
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
