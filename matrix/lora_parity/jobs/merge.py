"""Judges what was measured, and merges it into a matrix with its evidence."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from typing import Any

from lora_parity import __version__
from lora_parity.cache import digest
from lora_parity.checks.sides import Comparison, Side
from lora_parity.checks.tolerances import TOLERANCES
from lora_parity.checks.verdict import climb, status_of
from lora_parity.execution.local import Outcome, Scripts
from lora_parity.execution.programs import log_tail
from lora_parity.execution.replay import Script
from lora_parity.jobs.identity import cell_id, packages_of, settings_of, subject_of
from lora_parity.plan import Plan
from lora_parity.results.folder import EVIDENCE, lock_path
from lora_parity.results.values import Cell, Finding, Matrix
from lora_parity.search.boundaries import Point, find_boundaries, find_pairs


def merge(plan: Plan, outcomes: list[Outcome], scripts: Scripts) -> tuple[Matrix, dict[str, str]]:
    """The matrix with the boundaries along its axes, and the text of each file under evidence/."""
    matrix, files = judge(plan, outcomes, scripts)
    measured = [(outcome, adapter) for outcome in outcomes for adapter in outcome.scope.adapters]
    points = [
        Point(cell, side_of(outcome, adapter), outcome.run.lock.pins)
        for cell, (outcome, adapter) in zip(matrix.cells, measured, strict=True)
        if outcome.run.lock and outcome.cells.get(adapter)
    ]
    cases = [case.id for case in plan.spec.cases]
    boundaries = find_boundaries(points, plan.spec.checks, cases, plan.index.adjacent)
    return dataclasses.replace(matrix, boundaries=boundaries, pairs=find_pairs(boundaries)), files


def judge(plan: Plan, outcomes: list[Outcome], scripts: Scripts) -> tuple[Matrix, dict[str, str]]:
    """The same, with cells alone. The first outcome is the reference's."""
    subject = subject_of(plan)
    cases = [case.id for case in plan.spec.cases]
    files = {"cases.json": json.dumps([dataclasses.asdict(case) for case in plan.spec.cases], indent=1)}
    references = {adapter: side_of(outcomes[0], adapter) for adapter in plan.adapters}
    cells = []
    for outcome in outcomes:
        for adapter in outcome.scope.adapters:
            reference = references[adapter]
            side = reference if outcome is outcomes[0] else side_of(outcome, adapter)
            findings = climb(Comparison(reference, side, cases), outcome.scope.checks)
            script = scripts[adapter]
            if outcome.failure:
                status, reason = str(outcome.failure.status), outcome.failure.reason
            elif side is not reference and not isinstance(script, Script):
                status, reason = "not_run", f"the reference can't run this adapter: {script.reason}"
            else:
                status, reason = status_of(side, findings)
            findings = {name: findings.get(name, Finding("not_run")) for name in plan.spec.checks}
            cell = _cell(plan, subject, outcome, adapter, side, findings, status, reason)
            cells.append(dataclasses.replace(cell, evidence=_evidence(outcome, adapter, files)))
    matrix = Matrix(
        tool=__version__,
        subject=subject,
        reference={
            **{key: getattr(cells[0], key) for key in ("label", "engine", "axes", "lock", "packages", "settings")},
            "script": digest([script.sequences for script in scripts.values() if isinstance(script, Script)]),
        },
        tolerances={dtype: dataclasses.asdict(tolerance) for dtype, tolerance in TOLERANCES.items()},
        cells=cells,
        boundaries=[],
        pairs=[],
        runs=tally(outcomes),
    )
    return matrix, files


def tally(outcomes: Iterable[Outcome]) -> dict[str, int]:
    executed = [outcome.executed for outcome in outcomes if not outcome.failure]
    return {"executed": executed.count(True), "cached": executed.count(False)}


def side_of(outcome: Outcome, adapter: str | None) -> Side:
    records = {name: measured.record for name, measured in outcome.cells.get(adapter, {}).items()}
    return Side(records, outcome.run.dtype, outcome.run.generation)


def _cell(
    plan: Plan,
    subject: dict[str, Any],
    outcome: Outcome,
    adapter: str | None,
    side: Side,
    findings: dict[str, Finding],
    status: str,
    reason: str,
) -> Cell:
    run = outcome.run
    unmeasured = [name for name, finding in findings.items() if finding.status in ("not_run", "unsupported")]
    return Cell(
        id=cell_id(plan, subject, run, adapter),
        label=run.label,
        engine=run.variant.engine,
        adapter=adapter,
        reference=run is plan.runs[0],
        axes=run.variant.axes,
        lock=run.lock.digest if run.lock else None,
        hardware=plan.runtime.machine.hardware(plan.device),
        shims=run.shims,
        date=max((record.date for record in side.records.values()), default=None),
        packages=packages_of(run),
        settings=settings_of(plan, run),
        status=status,
        failed_checks=[name for name, finding in findings.items() if finding.status == "differs"],
        not_measured=unmeasured + plan.spec.left_out,
        reason=reason,
        checks=findings,
        loaded=side.loaded,
    )


def _evidence(outcome: Outcome, adapter: str | None, files: dict[str, str]) -> dict[str, str]:
    """Adds a cell's files to `files`, and returns their paths."""
    paths = {}
    if lock := outcome.run.lock:
        paths["lock"] = lock_path(lock.digest)
        files[paths["lock"]] = lock.text()
    if outcome.log and outcome.log.exists():
        paths["log"] = f"logs/{outcome.log.name}"
        files[paths["log"]] = log_tail(outcome.log)
    for name, measured in outcome.cells.get(adapter, {}).items():
        paths[name] = f"records/{measured.key}.json"
        files[paths[name]] = json.dumps(vars(measured.record))
    return {name: f"{EVIDENCE}/{path}" for name, path in paths.items()}
