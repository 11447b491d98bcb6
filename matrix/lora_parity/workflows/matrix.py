"""Makes a matrix of what was measured and judged, with its evidence."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from lora_parity import __version__
from lora_parity.analysis.boundaries import AxisPoint, find_boundaries, find_groups, find_pairs
from lora_parity.analysis.places.locating import locate
from lora_parity.analysis.records.questions import CellRun, in_turn
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.excerpts import outputs, profile
from lora_parity.analysis.verdicts.judge import Verdict
from lora_parity.analysis.verdicts.ladder import between, climb
from lora_parity.analysis.verdicts.status import CellStatus, status_of
from lora_parity.core.cache import digest
from lora_parity.core.engines import main_packages
from lora_parity.results.folder import CASES_FILE, EVIDENCE, STRESS_FILE, lock_path
from lora_parity.results.model import PACKAGES, Boundary, Cell, Finding, Matrix
from lora_parity.runner.cpu_kernels import head_sizes
from lora_parity.runner.crashes import log_tail
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.store import as_json
from lora_parity.spec.versions import brief
from lora_parity.workflows.inspecting import with_fix_command
from lora_parity.workflows.judging import Judging


def subject_of(plan: Plan) -> dict[str, Any]:
    reference, cases = plan.runs[0], plan.spec.cases
    model, task = reference.model, plan.spec.task
    return {
        "model": {"name": model.name, "revision": model.revision, "digest": model.digest},
        "tokenizer": {"name": reference.tokenizer.name, "digest": reference.tokenizer.digest},
        "cases": {"count": len(cases), "digest": digest([case.prompt for case in cases])},
        "task": task and {"match": task.match, "count": len(task.cases), "digest": digest(dataclasses.asdict(task))},
        "settings": {"generation": reference.generation, "digest": digest(reference.generation)},
        "adapters": {name: source.digest for name, source in reference.adapters.items()},
        "checks": plan.spec.checks,
        **reference.subject.facts(),
    }


def cell_id(plan: Plan, subject: dict[str, Any], run: Run, adapter: str | None) -> str:
    """Other adapters and the choice of checks are no part of it, so adding one renames no cell."""
    shared = [subject[part]["digest"] for part in ("model", "tokenizer", "cases", "settings")]
    own = [run.variant.identity, adapter, run.subject.adapter_source(adapter).digest if adapter else None]
    version = brief(run.variant.pins.get(run.variant.package, run.variant.installed or ""))
    readable = "-".join(filter(None, [PurePath(run.variant.engine).stem, version, adapter]))
    safe = re.sub(r"[^A-Za-z0-9._-]+", "_", readable)[:60]
    return f"{safe}-{digest(shared, plan.runs[0].variant.identity, own)[:8]}"


def planned_cell(plan: Plan, subject: dict[str, Any], run: Run, adapter: str | None) -> dict[str, Any]:
    """What is known of a cell before anything is measured."""
    return {
        "id": cell_id(plan, subject, run, adapter),
        "label": run.label,
        "engine": run.variant.engine,
        "adapter": adapter,
        "reference": run is plan.runs[0],
        "axes": run.variant.axes,
        "lock": run.lock.digest if run.lock and not run.url else None,
        "packages": packages_of(run),
        "settings": settings_of(plan, run),
    }


def packages_of(run: Run) -> dict[str, str]:
    if run.url:
        # The environment here only asks the server, whose own packages are not known.
        return {}
    if run.lock is None:
        return run.variant.pins
    return {name: run.lock.pins[name] for name in (*main_packages(), *run.variant.pins) if name in run.lock.pins}


def setup_of(run: Run, *, started: bool) -> dict[str, Any]:
    variables = {name: value for rule in run.rules for name, value in rule.env.items()}
    kernels = {"head_sizes": head_sizes(run.model.folder())} if started and run.needs_kernels else {}
    return {
        "variables": variables,
        **kernels,
        **({"most_cases": run.kernels.most_cases} if run.kernels.most_cases else {}),
    }


def releases_before(plan: Plan, run: Run) -> dict[str, str]:
    target = run.lock and run.lock.target
    released = {name: pin for name, pin in run.variant.pins.items() if target and not target.wheel_of(name)}
    return {name: found for name, pin in released.items() if (found := plan.index.previous(name, pin))}


def settings_of(plan: Plan, run: Run) -> dict[str, Any]:
    return {
        "dtype": run.dtype,
        "device": run.device,
        "cuda": run.lock.cuda if run.lock and run.device == "cuda" else None,
        "runtime": plan.runtime_of(run.lock).name,
        "python": run.lock.target.python if run.lock and not run.url else run.variant.axes.get("python"),
        "generation": run.generation,
        "settings": run.variant.under("settings."),
        **({"kernels": run.kernels.name} if run.kernels.name else {}),
        "options": run.options,
        "env": run.variant.under("env."),
        "force": run.variant.side.entry.force,
    }


#: For each path under evidence/: its text, or a function that gives it.
EvidenceTexts = dict[str, "str | Callable[[], str]"]
B = TypeVar("B", bound=Boundary)


def merge(judging: Judging, outcomes: list[RunOutcome]) -> tuple[Matrix, EvidenceTexts]:
    """The matrix with the boundaries along its axes, and the text of each file under evidence/."""
    plan = judging.plan
    matrix, files, sides = judge_cells(judging, outcomes, with_places=True)
    locks = [outcome.run.lock for outcome in outcomes for _ in outcome.scope.adapters]
    points = [
        AxisPoint(cell, lock.pins if cell.lock else {})
        for cell, lock in zip(matrix.cells, locks, strict=True)
        if lock and sides[cell.id].records
    ]
    compare = _comparer(judging, sides)

    def adjacent(package: str, older: AxisPoint, newer: AxisPoint) -> bool:
        return plan.index.adjacent(package, older.at(PACKAGES + package), newer.at(PACKAGES + package))

    found = find_boundaries(points, plan.spec.checks, lambda older, newer: compare(older.cell, newer.cell), adjacent)
    boundaries = with_causes(judging, found, matrix.cells, sides)
    runs = tally(judging, outcomes)
    return dataclasses.replace(matrix, boundaries=boundaries, pairs=find_pairs(boundaries), runs=runs), files


def _comparer(judging: Judging, sides: Mapping[str, Side]) -> Callable[[Cell, Cell], dict[str, Finding]]:
    return lambda one, other: between(
        judging.comparison(sides[one.id], sides[other.id], one.adapter), judging.plan.spec.checks
    )


def with_causes(judging: Judging, boundaries: Iterable[B], cells: list[Cell], sides: Mapping[str, Side]) -> list[B]:
    labels = {cell.id: cell.label for cell in cells}
    return [_with_cause(judging, boundary, labels, sides) for boundary in boundaries]


def _with_cause(judging: Judging, boundary: B, labels: Mapping[str, str], sides: Mapping[str, Side]) -> B:
    good, bad = boundary.cells[:: -1 if boundary.change == "fixes" else 1]
    if boundary.check not in judging.plan.spec.checks or not {good, bad} <= sides.keys():
        return boundary
    comparison = judging.comparison(sides[good], sides[bad], boundary.adapter)
    cause = judging.answered(judging.judge.boundary_cause(comparison, boundary, (labels[good], labels[bad])))
    return dataclasses.replace(boundary, cause=cause)


def judge_cells(
    judging: Judging, outcomes: list[RunOutcome], *, with_places: bool = False
) -> tuple[Matrix, EvidenceTexts, dict[str, Side]]:
    """The matrix with cells alone, its files, and each cell's records. The first outcome is the reference's."""
    plan = judging.plan
    subject = subject_of(plan)
    files: EvidenceTexts = {CASES_FILE: json.dumps([dataclasses.asdict(case) for case in plan.spec.cases], indent=1)}
    files[STRESS_FILE] = json.dumps({case.id: case.prompt for case in plan.spec.stress.cases}, indent=1)
    references = {adapter: judging.side(outcomes[0], adapter) for adapter in plan.adapters}
    # All comparisons come first: they may need engines, and the one that diagnoses should start only once.
    compared = [
        (outcome, adapter, judging.comparison(references[adapter], side, adapter))
        for outcome in outcomes
        for adapter in outcome.scope.adapters
        for side in [references[adapter] if outcome is outcomes[0] else judging.side(outcome, adapter)]
    ]
    # One adapter after another, so that the reference's records of it are read once.
    by_adapter = sorted(range(len(compared)), key=lambda at: list(references).index(compared[at][1]))
    judged = {at: _verdict(judging, *compared[at]) for at in by_adapter}
    verdicts = [judged[at] for at in range(len(compared))]
    if with_places:
        locating = [
            locate(comparison, verdicts[number].findings, adapter, CellRun(number))
            for number, (_, adapter, comparison) in enumerate(compared)
        ]
        placed = judging.answered(in_turn(locating), [outcome for outcome, _, _ in compared])
        verdicts = [dataclasses.replace(verdict, findings=own) for verdict, own in zip(verdicts, placed, strict=True)]
    cells, sides = [], {}
    for (outcome, adapter, comparison), verdict in zip(compared, verdicts, strict=True):
        cell = _cell(judging, subject, outcome, adapter, comparison, verdict)
        cells.append(dataclasses.replace(cell, evidence=_evidence(outcome, adapter, files)))
        sides[cell.id] = comparison.right
    scripts = judging.scripts.values()
    matrix = Matrix(
        tool=__version__,
        subject=subject,
        reference={
            **{key: getattr(cells[0], key) for key in ("label", "engine", "axes", "lock", "packages", "settings")},
            "script": digest([script.sequences for script in scripts if isinstance(script, Script)]),
        },
        tolerances=judging.judge.tolerances(),
        cells=cells,
        boundaries=[],
        pairs=[],
        runs={},
        groups=find_groups(cells, _comparer(judging, sides)),
    )
    return matrix, files, sides


def tally(judging: Judging, outcomes: Iterable[RunOutcome]) -> dict[str, int]:
    """What a run measures later, for tolerances, causes and places, counts as part of it."""
    outcomes = [outcome for outcome in outcomes if not outcome.failure]
    executed = []
    further = set(judging.further_runs.executed)
    for outcome in outcomes:
        executed.append(outcome.executed or outcome.run in further)
        # A search can have several outcomes of one run, and only the first counts those.
        further.discard(outcome.run)
    return {"executed": executed.count(True), "cached": executed.count(False)}


def _verdict(judging: Judging, outcome: RunOutcome, adapter: str | None, comparison: Comparison) -> Verdict:
    findings = climb(comparison, outcome.scope.checks)
    return judging.answered(judging.judge.verdict(comparison, findings, adapter))


def _cell(
    judging: Judging,
    subject: dict[str, Any],
    outcome: RunOutcome,
    adapter: str | None,
    comparison: Comparison,
    verdict: Verdict,
) -> Cell:
    plan, run, side, script = judging.plan, outcome.run, comparison.right, judging.scripts[adapter]
    findings = {name: with_fix_command(plan, run, adapter, found) for name, found in verdict.findings.items()}
    if outcome.failure:
        status = CellStatus(outcome.failure.status, outcome.failure.reason)
    elif side is not comparison.left and not isinstance(script, Script):
        status = CellStatus("not_run", f"the reference can't run this adapter: {script.reason}")
    else:
        status = status_of(side, findings, asked=bool(plan.spec.file.checks))
    if status.status == "agree" and (unearned := verdict.unearned):
        status = CellStatus(unearned.status, unearned.reason, unearned.cause)
    loaded = dict(side.loaded)
    for rule in side.rules:
        loaded |= rule.loaded(side)
    findings = {name: findings.get(name, Finding("not_run")) for name in plan.spec.checks}
    unmeasured = [name for name, finding in findings.items() if finding.status in ("not_run", "unsupported")]
    return Cell(
        **planned_cell(plan, subject, run, adapter),
        hardware=plan.runtime.machine.hardware(plan.device if run.url else run.device),
        shims=run.shims,
        date=max((record.date for record in side.records.values()), default=None),
        status=status.status,
        failed_checks=[name for name, finding in findings.items() if finding.status == "differs"],
        not_measured=unmeasured + plan.spec.left_out,
        reason=status.reason,
        checks=findings,
        loaded=loaded,
        cause=status.cause,
        risks=[] if outcome.failure else verdict.risks,
        calibrated=all(f.figures.get("tolerance", {}).get("source") != "default" for f in findings.values()),
        sources={role: source.to_json() for role, source in run.subject.sources(adapter).items()},
        setup=setup_of(run, started=bool(side.records)),
        follows=releases_before(plan, run),
        profile=profile(comparison, findings),
        outputs=outputs(comparison, findings),
    )


def _evidence(outcome: RunOutcome, adapter: str | None, files: EvidenceTexts) -> dict[str, str]:
    """Adds a cell's files to `files`, and returns their paths."""
    paths = {}
    if (lock := outcome.run.lock) and not outcome.run.url:
        paths["lock"] = lock_path(lock.digest)
        files[paths["lock"]] = lock.text
    if outcome.log and outcome.log.exists():
        paths["log"] = f"logs/{outcome.log.name}"
        files[paths["log"]] = functools.partial(log_tail, outcome.log)
    for name, measured in outcome.cells.get(adapter, {}).items():
        paths[name] = f"records/{measured.key}.json"
        files[paths[name]] = functools.partial(as_json, measured.record)
    return {name: f"{EVIDENCE}/{path}" for name, path in paths.items()}
