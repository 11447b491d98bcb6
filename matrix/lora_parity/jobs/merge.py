"""Judges what was measured, and merges it into a matrix with its evidence."""

from __future__ import annotations

import dataclasses
import json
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
from lora_parity.results.folder import EVIDENCE
from lora_parity.results.values import Cell, Finding, Matrix
from lora_parity.search.boundaries import Point, find_boundaries, find_pairs


def merge(plan: Plan, outcomes: list[Outcome], scripts: Scripts) -> tuple[Matrix, dict[str, str]]:
    """The matrix, and the text of each file under evidence/."""
    subject = subject_of(plan)
    cases = [case.id for case in plan.spec.cases]
    files = {"cases.json": json.dumps([dataclasses.asdict(case) for case in plan.spec.cases], indent=1)}
    references = {adapter: _side(outcomes[0], adapter) for adapter in plan.adapters}
    cells, points = [], []
    for outcome in outcomes:
        for adapter, reference in references.items():
            side = reference if outcome is outcomes[0] else _side(outcome, adapter)
            findings = climb(Comparison(reference, side, cases), plan.spec.checks)
            script = scripts[adapter]
            if outcome.failure:
                status, reason = str(outcome.failure.status), outcome.failure.reason
            elif side is not reference and not isinstance(script, Script):
                status, reason = "not_run", f"the reference can't run this adapter: {script.reason}"
            else:
                status, reason = status_of(side, findings)
            cell = _cell(plan, subject, outcome, adapter, side, findings, status, reason)
            cells.append(dataclasses.replace(cell, evidence=_evidence(outcome, adapter, files)))
            if outcome.run.lock and side.records:
                points.append(Point(cells[-1], side, outcome.run.lock.pins))
    boundaries = find_boundaries(points, plan.spec.checks, cases, plan.index.adjacent)
    ran = [outcome for outcome in outcomes if not outcome.failure]
    executed = sum(outcome.executed for outcome in ran)
    matrix = Matrix(
        tool=__version__,
        subject=subject,
        reference={
            **{key: getattr(cells[0], key) for key in ("label", "engine", "axes", "lock", "packages", "settings")},
            "script": digest([script.sequences for script in scripts.values() if isinstance(script, Script)]),
        },
        tolerances={dtype: dataclasses.asdict(tolerance) for dtype, tolerance in TOLERANCES.items()},
        cells=cells,
        boundaries=boundaries,
        pairs=find_pairs(boundaries),
        runs={"executed": executed, "cached": len(ran) - executed},
    )
    return matrix, files


def _side(outcome: Outcome, adapter: str | None) -> Side:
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
        paths["lock"] = f"locks/{lock.digest}.txt"
        files[paths["lock"]] = lock.text()
    if outcome.log and outcome.log.exists():
        paths["log"] = f"logs/{outcome.log.name}"
        files[paths["log"]] = log_tail(outcome.log)
    for name, measured in outcome.cells.get(adapter, {}).items():
        paths[name] = f"records/{measured.key}.json"
        files[paths[name]] = json.dumps(vars(measured.record))
    return {name: f"{EVIDENCE}/{path}" for name, path in paths.items()}
