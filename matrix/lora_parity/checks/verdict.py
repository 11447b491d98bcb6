"""Climbs the ladder, and gives a cell its status."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from lora_parity.checks import adapter, base, batch, generation, greedy, sampling, task, text, tokens
from lora_parity.checks.comparison import Comparison
from lora_parity.checks.logprobs import Distance
from lora_parity.checks.sides import Side
from lora_parity.ladder import LADDER, STRESS
from lora_parity.results.values import CELL_STATUSES, Finding
from lora_parity_harness.protocol import Record

Check = Callable[[Comparison], Finding]


def _distance(scores: str, what: str) -> Check:
    """One case is too little for the other figures, and an adapter need not have an effect on it."""
    return lambda comparison: Distance.of(comparison.paired(scores)).finding(comparison.tolerance(scores), what)


AGAINST_REFERENCE: Mapping[str, Check] = {
    "tokens": tokens.check,
    "base": base.check,
    "adapter": adapter.check,
    "greedy": greedy.check,
    "generation": generation.check,
    "text": text.check,
    "batch": batch.check,
    "sampling": sampling.check,
    "task": task.check,
}
BETWEEN_NEIGHBOURS: Mapping[str, Check] = {**AGAINST_REFERENCE, "adapter": adapter.compare, "batch": batch.compare}
UNDER_STRESS: Mapping[str, Check] = {
    "tokens": tokens.check,
    "base": _distance("base_scores", "the base model's logprobs"),
    "adapter": _distance("adapter_scores", "logprobs with the adapter"),
    "text": text.check,
}


def climb(
    comparison: Comparison, names: Iterable[str], checks: Mapping[str, Check] = AGAINST_REFERENCE
) -> dict[str, Finding]:
    findings = {name: _unmeasured(comparison, name, checks[name]) or checks[name](comparison) for name in names}
    for case, name, finding in under_stress(comparison, findings) if comparison.strict else ():
        if findings[name].status != "differs":
            reason = f"on the stress case {case}, {finding.reason}"
            findings[name] = Finding("differs", reason, finding.figures | {"stress_case": case})
    return findings


def under_stress(comparison: Comparison, findings: Mapping[str, Finding]) -> Iterator[tuple[str, str, Finding]]:
    """Each stress case with a check that fails on it, where the spec's own cases don't show that already."""
    fine = {name for name, finding in findings.items() if finding.status in ("agree", "inconclusive")}
    alive = not any(record.outcome in ("crashed", "timeout") for record in _own_records(comparison.right).values())
    for case in comparison.right.stress_cases:
        alone = comparison.stress(case)
        skip = {"adapter"} if "base" in findings and "base" not in fine else set()
        for name in (name for name in UNDER_STRESS if name in fine and name not in skip):
            records = [alone.right.records.get(record) for record in LADDER[name]]
            ended = [record for record in records if record and record.outcome in ("crashed", "timeout")]
            if ended and alive:
                yield case, name, Finding("differs", f"the engine {ended[0].outcome}: {ended[0].reason}")
                break
            if alone.left.measured(name) and alone.right.measured(name):
                finding = UNDER_STRESS[name](alone)
                if finding.status == "differs":
                    yield case, name, finding
                    skip |= {"adapter"} if name == "base" else set()


def between(comparison: Comparison, names: Iterable[str]) -> dict[str, Finding]:
    """How two runs differ from each other, whether or not either is right."""
    left, right = comparison.left, comparison.right
    findings = climb(comparison, names, BETWEEN_NEIGHBOURS)
    for name, finding in findings.items():
        case = finding.figures.get("stress_case")
        one, other = (left.stress(case), right.stress(case)) if case else (left, right)
        # Equal records can both be wrong, as with NaN, but nothing changed from one to the other.
        if (
            finding.status == "differs"
            and left.loaded.get("dtype") == right.loaded.get("dtype")
            and all(one.has(record) and one.items(record) == other.items(record) for record in LADDER[name])
        ):
            findings[name] = dataclasses.replace(finding, status="agree", reason="")
    return findings


def is_near(finding: Finding) -> bool:
    """Whether noise could tip it: its figures are within a factor of two of the tolerance, or a near-tie flipped."""
    figures = finding.figures
    tolerance = figures.get("tolerance", {})
    share = max((figures[name] / tolerance[name] for name in ("mean_abs", "max_abs") if name in tolerance), default=0)
    return bool(0.5 <= share <= 2 or (share < 2 and figures.get("near_ties")) or finding.status == "inconclusive")


def _unmeasured(comparison: Comparison, name: str, check: Check) -> Finding | None:
    sides = [(comparison.right, ""), (comparison.left, "the reference has no answer: ")]
    for side, prefix in sides[:1] if check is batch.check else sides:
        for needed in LADDER[name]:
            record = side.records.get(needed)
            if record is None:
                return Finding("not_run")
            if not record.ok:
                refused = record.lacking or (record.outcome == "unsupported" and not prefix)
                # An engine that takes an adapter may still refuse the copies of it that `batch` needs.
                lacking = {"lacking": True} if refused and (record.lacking or needed == "batch") else {}
                return Finding("unsupported" if refused else "not_run", prefix + record.reason, lacking)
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
