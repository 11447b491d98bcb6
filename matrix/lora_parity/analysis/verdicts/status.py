"""Gives a measured cell its status, with the reason and the cause that go with it."""

from collections.abc import Mapping
from dataclasses import dataclass

from lora_parity.analysis.records.sides import Side
from lora_parity.core.checks import CHECKS
from lora_parity.results.cells import CELL_STATUSES
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity_harness.protocol import Record


@dataclass(frozen=True)
class CellStatus:
    """Holds a cell's status, and why it has it."""

    status: str
    reason: str
    cause: Diagnosis | None = None


def status_of(side: Side, findings: Mapping[str, Finding], *, asked: bool = False) -> CellStatus:
    """Returns the gravest status among the side's failed records and the findings.

    An engine may lack a check without harm to its status, unless the spec has `asked` for its checks by name.
    """
    lacking = {name for name, finding in findings.items() if finding.figures.get("lacking") and not asked}
    if lacking == findings.keys():
        lacking = set()

    candidates = []
    for name, record in side.case_records.items():
        if not (record.ok or record.lacking or name in lacking):
            candidates.append(CellStatus(record.outcome, record.reason, _cause_of_failure(record, side, findings)))
    for name, finding in findings.items():
        if name not in lacking:
            # The cell itself did run, so a check that could not be made leaves it open.
            status = "inconclusive" if finding.status == "not_run" else finding.status
            candidates.append(CellStatus(status, finding.reason, _cause_of_finding(finding, findings)))

    gravest = min(candidates, key=lambda candidate: CELL_STATUSES.index(candidate.status))
    if gravest.status != "agree":
        return gravest
    causes = [finding.cause for finding in findings.values() if finding.cause]
    return CellStatus("agree", "every check agrees", causes[0] if causes else None)


def _cause_of_failure(failure: Record, side: Side, findings: Mapping[str, Finding]) -> Diagnosis | None:
    """Returns the cause of the first check that this failure kept from being made, and that has one."""
    for check, finding in findings.items():
        stopped_by = side.first_failure(CHECKS[check].records)
        if (
            finding.cause
            and stopped_by
            and (stopped_by.outcome, stopped_by.reason) == (failure.outcome, failure.reason)
        ):
            return finding.cause
    return coded_cause("out_of_memory") if failure.code == "out_of_memory" else None


def _cause_of_finding(finding: Finding, findings: Mapping[str, Finding]) -> Diagnosis | None:
    """Returns the first cause among the findings that say just what this one says."""
    for other in findings.values():
        if other.cause and (other.code, other.fields) == (finding.code, finding.fields):
            return other.cause
    return None
