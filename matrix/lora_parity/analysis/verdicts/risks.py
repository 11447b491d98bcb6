"""Lists a cell's latent risks: faults that the spec's own cases don't show, or that the reference may share."""

from lora_parity.analysis.causes.evidence import RIGHT, Evidence, distance_from_itself, is_unlike_file
from lora_parity.analysis.checks import LADDER
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import DEFAULTS
from lora_parity.analysis.verdicts.diagnosis import stress_cause
from lora_parity.analysis.verdicts.ladder import stress_faults
from lora_parity.results.findings import Diagnosis, Finding, Risk
from lora_parity.results.wording import coded_cause, coded_finding

#: A doubled BOS token is reported for at most this many cases.
MOST_DOUBLED_BOS = 3


def risks(evidence: Evidence, unearned: Finding | None = None) -> list[Risk]:
    """Returns the right side's latent risks. The findings in `evidence` must have their causes already.

    `unearned` says why the side is not to agree although its checks do. What it names is not latent.
    """
    listed = [
        *_problems_in_files(evidence, unearned),
        *_faults_under_stress(evidence),
        *_variation(evidence),
        *_doubled_bos(evidence),
    ]
    for check in evidence.findings:
        if risks_of_check := LADDER[check].risks:
            listed += risks_of_check(evidence)
    cases_with_token_risk = {risk.case for risk in listed if risk.check == "tokens"}
    for risk in _unlike_tokenizer_file(evidence):
        if risk.case not in cases_with_token_risk:
            listed.append(risk)
    return listed


def _problems_in_files(evidence: Evidence, unearned: Finding | None) -> list[Risk]:
    """Returns a risk for each problem in the side's files that is not yet the cause of a finding."""
    findings = [*evidence.findings.values(), unearned]
    named_codes = {finding.cause.code for finding in findings if finding and finding.cause}
    if "reference_drops" in named_codes:
        # That is the same fault, as the reference has measured it.
        named_codes.add("untargeted")
    problems = evidence.comparison.right.file_problems
    return [Risk(None, "adapter", problem.text, problem) for problem in problems if problem.code not in named_codes]


def _faults_under_stress(evidence: Evidence) -> list[Risk]:
    """Returns a risk for each check that fails only on a stress case."""
    faults = stress_faults(evidence.comparison, evidence.findings)
    return [_risk(fault.case, fault.check, fault.finding, stress_cause(evidence, fault)) for fault in faults]


def _variation(evidence: Evidence) -> list[Risk]:
    """Returns a risk if the side's scores vary from one request to the next, although within the tolerance."""
    if not evidence.agrees("batch"):
        return []
    from_itself = distance_from_itself(evidence.comparison.right).mean_abs
    if from_itself > DEFAULTS["float32"].mean_abs:
        finding = coded_finding("agree", "repeat_varies", mean=from_itself)
        return [_risk("longest", "batch", finding, coded_cause("varies", side=evidence.names[RIGHT]))]
    return []


def _doubled_bos(evidence: Evidence) -> list[Risk]:
    """Returns a risk for the first cases whose prompts start with two BOS tokens on both sides."""
    comparison = evidence.comparison
    bos = comparison.right.loaded.get("bos_token_id")
    if not evidence.agrees("tokens") or bos is None:
        return []
    cases = [case for case, _, item in comparison.paired("prompt_ids") if item["ids"][:2] == [bos, bos]]
    finding = coded_finding("agree", "bos_twice")
    cause = coded_cause("bos_doubled", side=evidence.names[RIGHT], token=bos)
    return [_risk(case, "tokens", finding, cause) for case in cases[:MOST_DOUBLED_BOS]]


def _unlike_tokenizer_file(evidence: Evidence) -> list[Risk]:
    """Returns a risk for each case, stress cases included, whose ids are not those that tokenizer.json gives."""
    if "tokens" not in evidence.findings or evidence.findings["tokens"].status == "differs":
        return []
    comparison = evidence.comparison
    cases = _cases_unlike_file(comparison)
    for stress_case in comparison.right.stress_cases:
        cases += _cases_unlike_file(comparison.stress(stress_case))
    finding = coded_finding("agree", "unlike_tokenizer_file")
    cause = coded_cause("unlike_tokenizer_file")
    return [_risk(case, "tokens", finding, cause) for case in cases]


def _cases_unlike_file(comparison: Comparison) -> list[str]:
    if not comparison.right.measured("tokens"):
        return []
    items = comparison.right.items("prompt_ids")
    return [case for case, item in zip(comparison.cases, items, strict=True) if is_unlike_file(item)]


def _risk(case: str, check: str, finding: Finding, cause: Diagnosis) -> Risk:
    """Returns a risk that has the finding's reason."""
    return Risk(case, check, finding.reason, cause, **finding.coding)
