"""Compares each run with the reference, one adapter at a time, and makes a cell of each verdict."""

import dataclasses
from dataclasses import dataclass

from lora_parity.analysis.places.locating import locate
from lora_parity.analysis.records.questions import CellRun, in_turn
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.excerpts import outputs, profile
from lora_parity.analysis.verdicts.judge import Verdict
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.analysis.verdicts.status import CellStatus, status_of
from lora_parity.results.cells import Cell
from lora_parity.results.findings import NO_VERDICT, Finding
from lora_parity.runner.measurer import RunOutcome
from lora_parity.workflows.fix_advice import with_fix_command
from lora_parity.workflows.judging import Judging
from lora_parity.workflows.planned_cells import planned_cell, releases_before, setup_of
from lora_parity.workflows.served import server_kind
from lora_parity.workflows.shown_images import shown_images


@dataclass(frozen=True)
class ComparedCell:
    """One run with one adapter. Its comparison has the reference on the left, and this run on the right."""

    outcome: RunOutcome
    adapter: str | None
    comparison: Comparison


def compare_with_reference(judging: Judging, outcomes: list[RunOutcome]) -> list[ComparedCell]:
    """Returns a comparison for each adapter of each outcome. The first outcome is the reference's."""
    reference = outcomes[0]
    reference_sides = {adapter: judging.side(reference, adapter) for adapter in judging.plan.adapters}
    compared_cells = []
    for outcome in outcomes:
        for adapter in outcome.scope.adapters:
            reference_side = reference_sides[adapter]
            side = reference_side if outcome is reference else judging.side(outcome, adapter)
            comparison = judging.comparison(reference_side, side, adapter)
            compared_cells.append(ComparedCell(outcome, adapter, comparison))
    return compared_cells


def verdicts_on(judging: Judging, compared_cells: list[ComparedCell]) -> list[Verdict]:
    """Returns the verdict on each cell, in the cells' order.

    They are judged one adapter after another, so that the reference's records of an adapter are read only once.
    """
    verdicts = {}
    for adapter in judging.plan.adapters:
        for number, compared in enumerate(compared_cells):
            if compared.adapter == adapter:
                findings = climb(compared.comparison, compared.outcome.scope.checks)
                verdicts[number] = judging.answered(judging.judge.verdict(compared.comparison, findings, adapter))
    return [verdicts[number] for number in range(len(compared_cells))]


def with_faults_located(judging: Judging, compared_cells: list[ComparedCell], verdicts: list[Verdict]) -> list[Verdict]:
    """Returns the verdicts, with the place in the model where each cell begins to differ, if that can be found."""
    searches = []
    for number, compared in enumerate(compared_cells):
        searches.append(locate(compared.comparison, verdicts[number].findings, compared.adapter, CellRun(number)))
    outcomes = [compared.outcome for compared in compared_cells]
    located = judging.answered(in_turn(searches), outcomes)
    return [
        dataclasses.replace(verdict, findings=findings) for verdict, findings in zip(verdicts, located, strict=True)
    ]


def judged_cell(judging: Judging, compared: ComparedCell, verdict: Verdict, cell_id: str) -> Cell:
    """Returns the cell that holds a verdict. It names no files of evidence yet."""
    plan = judging.plan
    run = compared.outcome.run
    adapter = compared.adapter
    side = compared.comparison.right

    advised = {check: with_fix_command(plan, run, adapter, finding) for check, finding in verdict.findings.items()}
    status = _status(judging, compared, verdict, advised)
    findings = {check: advised.get(check, Finding("not_run")) for check in plan.spec.checks}
    unmeasured = [check for check, finding in findings.items() if finding.status in NO_VERDICT]
    unmeasured = [check for check in unmeasured if check not in run.needless_checks]
    loaded = dict(side.loaded)
    for rule in side.rules:
        loaded |= rule.loaded(side)

    served = server_kind(run).served_cell(plan, run, adapter, side.records)

    quoted = outputs(compared.comparison, findings)

    return Cell(
        **planned_cell(plan, run, adapter, cell_id),
        hardware=plan.runtime.machine.hardware(plan.device if run.url else run.device),
        shims=run.shims,
        date=max((record.date for record in side.records.values()), default=None),
        status=status.status,
        failed_checks=[check for check, finding in findings.items() if finding.status == "differs"],
        not_measured=[*unmeasured, *plan.spec.left_out, *served.not_measured],
        reason=status.reason,
        checks=findings,
        loaded=loaded,
        cause=status.cause,
        risks=[] if compared.outcome.failure else verdict.risks,
        calibrated=not any(_has_default_tolerance(finding) for finding in findings.values()),
        sources={role: source.to_json() for role, source in run.subject.sources(adapter).items()},
        setup=dict(setup_of(plan, run, adapter, started=bool(side.records))),
        follows=releases_before(plan, run),
        profile=profile(compared.comparison, findings),
        outputs=quoted,
        images=shown_images(plan.spec.cases, findings, quoted) if side.records else [],
        command=served.command,
        needs=served.needs,
    )


def _status(judging: Judging, compared: ComparedCell, verdict: Verdict, findings: dict[str, Finding]) -> CellStatus:
    """Returns the cell's status, with its reason and cause. It is "agree" only if the verdict has earned that."""
    failure = compared.outcome.failure
    if failure:
        return CellStatus(failure.status, failure.reason)
    side = compared.comparison.right
    script = judging.scripts[compared.adapter]
    if side is not compared.comparison.left and not isinstance(script, Script):
        return CellStatus("not_run", f"the reference can't run this adapter: {script.reason}")
    # A user's own server can't be had with the routes or flags that a check lacks, so it is not held to that check.
    is_users_command = compared.outcome.run.deployment or compared.outcome.run.variant.loaded_entry.gguf
    status = status_of(side, findings, asked=bool(judging.plan.spec.file.checks) and not is_users_command)
    if status.status != "agree":
        return status
    unearned = verdict.unearned
    if unearned:
        return CellStatus(unearned.status, unearned.reason, unearned.cause)
    return status


def _has_default_tolerance(finding: Finding) -> bool:
    """Returns whether the finding rests on default tolerances, because none could be measured."""
    tolerance = finding.figures.get("tolerance", {})
    return bool(tolerance.get("source") in ("default", "none"))
