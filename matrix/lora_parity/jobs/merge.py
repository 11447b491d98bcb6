"""Judges what was measured, and merges it into a matrix with its evidence."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from lora_parity import __version__
from lora_parity.cache import digest
from lora_parity.checks.comparison import Comparison
from lora_parity.checks.excerpts import outputs, profile
from lora_parity.checks.sides import Side
from lora_parity.checks.verdict import between, climb, status_of
from lora_parity.diagnosis.causes import OUT_OF_MEMORY, cause_of, diagnose, risks
from lora_parity.execution.outcomes import Outcome
from lora_parity.execution.programs import log_tail
from lora_parity.execution.script import Script
from lora_parity.jobs.identity import (
    cell_id,
    packages_of,
    releases_before,
    settings_of,
    setup_of,
    sources_of,
    subject_of,
)
from lora_parity.jobs.judge import Judge
from lora_parity.results.folder import CASES_FILE, EVIDENCE, STRESS_FILE, lock_path
from lora_parity.results.values import PACKAGES, Boundary, Cell, Finding, Matrix
from lora_parity.search.boundaries import Point, find_boundaries, find_pairs
from lora_parity.search.groups import find_groups
from lora_parity_harness import protocol

#: For each path under evidence/: its text, or a function that gives it.
Files = dict[str, "str | Callable[[], str]"]
B = TypeVar("B", bound=Boundary)


def merge(judge: Judge, outcomes: list[Outcome]) -> tuple[Matrix, Files]:
    """The matrix with the boundaries along its axes, and the text of each file under evidence/."""
    plan = judge.plan
    matrix, files, sides = judge_cells(judge, outcomes)
    locks = [outcome.run.lock for outcome in outcomes for _ in outcome.scope.adapters]
    points = [
        Point(cell, lock.pins)
        for cell, lock in zip(matrix.cells, locks, strict=True)
        if lock and sides[cell.id].records
    ]
    compare = _comparer(judge, sides)

    def adjacent(package: str, older: Point, newer: Point) -> bool:
        return plan.index.adjacent(package, older.at(PACKAGES + package), newer.at(PACKAGES + package))

    found = find_boundaries(points, plan.spec.checks, lambda older, newer: compare(older.cell, newer.cell), adjacent)
    boundaries = with_causes(judge, found, matrix.cells, sides)
    runs = tally(judge, outcomes)
    return dataclasses.replace(matrix, boundaries=boundaries, pairs=find_pairs(boundaries), runs=runs), files


def _comparer(judge: Judge, sides: Mapping[str, Side]) -> Callable[[Cell, Cell], dict[str, Finding]]:
    return lambda one, other: between(
        judge.comparison(sides[one.id], sides[other.id], one.adapter), judge.plan.spec.checks
    )


def with_causes(judge: Judge, boundaries: Iterable[B], cells: list[Cell], sides: Mapping[str, Side]) -> list[B]:
    labels = {cell.id: cell.label for cell in cells}
    return [_with_cause(judge, boundary, labels, sides) for boundary in boundaries]


def _with_cause(judge: Judge, boundary: B, labels: Mapping[str, str], sides: Mapping[str, Side]) -> B:
    """Why its wrong side differs from the other one."""
    good, bad = boundary.cells[:: -1 if boundary.change == "fixes" else 1]
    if boundary.check not in judge.plan.spec.checks or not {good, bad} <= sides.keys():
        return boundary
    comparison = judge.comparison(sides[good], sides[bad], boundary.adapter)
    findings = between(comparison, judge.plan.spec.checks)
    if boundary.check == "batch":
        # Each side is held to itself, so the cell's own finding is the one that differs.
        findings |= climb(comparison, ["batch"])
    if findings[boundary.check].status != "differs":
        return boundary
    evidence = judge.evidence(comparison, findings, boundary.adapter, (labels[good], labels[bad]))
    return dataclasses.replace(boundary, cause=cause_of(evidence, boundary.check))


def judge_cells(judge: Judge, outcomes: list[Outcome]) -> tuple[Matrix, Files, dict[str, Side]]:
    """The matrix with cells alone, its files, and each cell's records. The first outcome is the reference's."""
    plan = judge.plan
    subject = subject_of(plan)
    files: Files = {CASES_FILE: json.dumps([dataclasses.asdict(case) for case in plan.spec.cases], indent=1)}
    files[STRESS_FILE] = json.dumps({case.id: case.prompt for case in plan.spec.stress.cases}, indent=1)
    references = {adapter: judge.side(outcomes[0], adapter) for adapter in plan.adapters}
    # All comparisons come first: they may need engines, and the one that diagnoses should start only once.
    compared = [
        (outcome, adapter, judge.comparison(references[adapter], side, adapter))
        for outcome in outcomes
        for adapter in outcome.scope.adapters
        for side in [references[adapter] if outcome is outcomes[0] else judge.side(outcome, adapter)]
    ]
    cells, sides = [], {}
    for outcome, adapter, comparison in compared:
        cell = _cell(judge, subject, outcome, adapter, comparison)
        cells.append(dataclasses.replace(cell, evidence=_evidence(outcome, adapter, files)))
        sides[cell.id] = comparison.right
    scripts = judge.scripts.values()
    matrix = Matrix(
        tool=__version__,
        subject=subject,
        reference={
            **{key: getattr(cells[0], key) for key in ("label", "engine", "axes", "lock", "packages", "settings")},
            "script": digest([script.sequences for script in scripts if isinstance(script, Script)]),
        },
        tolerances=judge.tolerances(),
        cells=cells,
        boundaries=[],
        pairs=[],
        runs={},
        groups=find_groups(cells, _comparer(judge, sides)),
    )
    return matrix, files, sides


def tally(judge: Judge, outcomes: Iterable[Outcome]) -> dict[str, int]:
    """What the reference measures for tolerances and causes counts as part of its run."""
    outcomes = [outcome for outcome in outcomes if not outcome.failure]
    executed = [outcome.executed or (judge.twins.executed and not at) for at, outcome in enumerate(outcomes)]
    return {"executed": executed.count(True), "cached": executed.count(False)}


def _cell(judge: Judge, subject: dict[str, Any], outcome: Outcome, adapter: str | None, comparison: Comparison) -> Cell:
    plan, run, side = judge.plan, outcome.run, comparison.right
    evidence = judge.evidence(comparison, climb(comparison, outcome.scope.checks), adapter)
    findings = diagnose(evidence)
    script = judge.scripts[adapter]
    if outcome.failure:
        status, reason = str(outcome.failure.status), outcome.failure.reason
    elif side is not comparison.left and not isinstance(script, Script):
        status, reason = "not_run", f"the reference can't run this adapter: {script.reason}"
    else:
        status, reason = status_of(side, findings, asked=bool(plan.spec.file.checks))
    causes = [f.cause for f in findings.values() if f.cause and f.reason == reason]
    causes += [f.cause for f in findings.values() if f.cause and status == "agree"]
    causes += [OUT_OF_MEMORY] * reason.startswith(protocol.OUT_OF_MEMORY)
    found = [] if outcome.failure else risks(dataclasses.replace(evidence, findings=findings))
    findings = {name: findings.get(name, Finding("not_run")) for name in plan.spec.checks}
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
        cause=next(iter(causes), None),
        risks=found,
        calibrated=all(f.figures.get("tolerance", {}).get("source") != "default" for f in findings.values()),
        sources=sources_of(run, adapter),
        setup=setup_of(run, started=bool(side.records)),
        follows=releases_before(plan, run),
        profile=profile(comparison, findings),
        outputs=outputs(comparison, findings),
    )


def _evidence(outcome: Outcome, adapter: str | None, files: Files) -> dict[str, str]:
    """Adds a cell's files to `files`, and returns their paths."""
    paths = {}
    if lock := outcome.run.lock:
        paths["lock"] = lock_path(lock.digest)
        files[paths["lock"]] = lock.text
    if outcome.log and outcome.log.exists():
        paths["log"] = f"logs/{outcome.log.name}"
        files[paths["log"]] = functools.partial(log_tail, outcome.log)
    for name, measured in outcome.cells.get(adapter, {}).items():
        paths[name] = f"records/{measured.key}.json"
        files[paths[name]] = functools.partial(json.dumps, vars(measured.record), default=list)
    return {name: f"{EVIDENCE}/{path}" for name, path in paths.items()}
