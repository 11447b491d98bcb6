"""Puts a matrix together: what it was measured on, its cells with their ids, its boundaries and its evidence."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

from lora_parity import __version__
from lora_parity.analysis.boundaries import find_groups, find_pairs
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.records.sides import Side
from lora_parity.core.cache import digest
from lora_parity.results.mappings import CaseSetKeys, DigestKeys, ReferenceKeys, SourceKeys, SubjectKeys
from lora_parity.results.model import Boundary, Cell, Matrix
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.versions import brief
from lora_parity.workflows.between_cells import boundaries_between, findings_between
from lora_parity.workflows.evidence import EvidenceTexts, add_cell_files, case_files
from lora_parity.workflows.judged_cells import compare_with_reference, judged_cell, verdicts_on, with_faults_located
from lora_parity.workflows.judging import Judging

BoundaryT = TypeVar("BoundaryT", bound=Boundary)


class _TaskKeys(CaseSetKeys):
    """The cases of a spec's task, with the way in which their answers are matched."""

    match: str


class _SubjectSettings(DigestKeys):
    """The generation settings that the reference has."""

    generation: dict[str, Any]


class _ReferenceDescription(ReferenceKeys):
    """All that this release writes of the run that the others are compared with."""

    lock: str | None
    packages: dict[str, str]
    settings: dict[str, Any]
    #: It is the digest of the tokens that all runs scored.
    script: str


def subject_of(plan: Plan) -> dict[str, Any]:
    """Returns what a matrix is measured on: the `SubjectKeys`, and whatever its kind of subject adds to them."""
    spec = plan.spec
    reference = plan.runs[0]
    model = reference.model
    task = None
    if spec.task:
        task_digest = digest(dataclasses.asdict(spec.task))
        task = _TaskKeys(match=spec.task.match, count=len(spec.task.cases), digest=task_digest)
    subject = SubjectKeys(
        model=SourceKeys(name=model.name, revision=model.revision, digest=model.digest),
        tokenizer=SourceKeys(name=reference.tokenizer.name, digest=reference.tokenizer.digest),
        cases=CaseSetKeys(count=len(spec.cases), digest=digest([case.prompt for case in spec.cases])),
        task=task,
        settings=_SubjectSettings(generation=reference.generation, digest=digest(reference.generation)),
        adapters={name: source.digest for name, source in reference.adapters.items()},
        checks=spec.checks,
    )
    return {**subject, **reference.subject.facts()}


def cell_id(plan: Plan, subject: dict[str, Any], run: Run, adapter: str | None) -> str:
    """Returns a cell's id, which has a readable start and ends in a digest.

    Other adapters and the choice of checks are no part of it, so adding one renames no cell.
    """
    variant = run.variant
    subject_digests = [subject[part]["digest"] for part in ("model", "tokenizer", "cases", "settings")]
    adapter_digest = run.subject.adapter_source(adapter).digest if adapter else None
    cell_digest = digest(subject_digests, plan.runs[0].variant.identity, [variant.identity, adapter, adapter_digest])

    version = brief(variant.pins.get(variant.package, variant.installed or ""))
    words = [PurePath(variant.engine).stem, version, adapter]
    readable = "-".join(word for word in words if word)
    fit_for_file_name = re.sub(r"[^A-Za-z0-9._-]+", "_", readable)
    return f"{fit_for_file_name[:60]}-{cell_digest[:8]}"


def merge(judging: Judging, outcomes: list[RunOutcome]) -> tuple[Matrix, EvidenceTexts]:
    """Returns the whole matrix of the runs' outcomes, and the text of each file under evidence/."""
    matrix, files, sides = judge_cells(judging, outcomes, with_places=True)
    boundaries = boundaries_between(judging, outcomes, matrix.cells, sides)
    boundaries = with_causes(judging, boundaries, matrix.cells, sides)
    runs = tally(judging, outcomes)
    return dataclasses.replace(matrix, boundaries=boundaries, pairs=find_pairs(boundaries), runs=runs), files


def judge_cells(
    judging: Judging, outcomes: list[RunOutcome], *, with_places: bool = False
) -> tuple[Matrix, EvidenceTexts, dict[str, Side]]:
    """Returns a matrix that has no boundaries yet, its files of evidence, and each cell's records by the cell's id.

    The first outcome is the reference's. `with_places` also looks for the place in the model where each fault lies.
    """
    plan = judging.plan
    subject = subject_of(plan)
    files = case_files(plan.spec)
    # All comparisons come first: they may need engines, and the one that diagnoses should start only once.
    compared_cells = compare_with_reference(judging, outcomes)
    verdicts = verdicts_on(judging, compared_cells)
    if with_places:
        verdicts = with_faults_located(judging, compared_cells, verdicts)

    cells = []
    sides = {}
    for compared, verdict in zip(compared_cells, verdicts, strict=True):
        cell = judged_cell(judging, compared, verdict, cell_id(plan, subject, compared.outcome.run, compared.adapter))
        evidence = add_cell_files(files, compared.outcome, compared.adapter)
        cells.append(dataclasses.replace(cell, evidence=evidence))
        sides[cell.id] = compared.comparison.right

    matrix = Matrix(
        tool=__version__,
        subject=subject,
        reference=dict(_describe_reference(judging, cells[0])),
        tolerances=judging.judge.tolerances(),
        cells=cells,
        boundaries=[],
        pairs=[],
        runs={},
        groups=find_groups(cells, functools.partial(findings_between, judging, sides)),
    )
    return matrix, files, sides


def _describe_reference(judging: Judging, cell: Cell) -> _ReferenceDescription:
    sequences = [script.sequences for script in judging.scripts.values() if isinstance(script, Script)]
    return _ReferenceDescription(
        label=cell.label,
        engine=cell.engine,
        axes=cell.axes,
        lock=cell.lock,
        packages=cell.packages,
        settings=cell.settings,
        script=digest(sequences),
    )


def with_causes(
    judging: Judging, boundaries: Iterable[BoundaryT], cells: list[Cell], sides: Mapping[str, Side]
) -> list[BoundaryT]:
    """Returns the boundaries, each with its cause if it lies in one of the spec's checks and between two of `cells`."""
    labels = {cell.id: cell.label for cell in cells}
    return [_with_cause(judging, boundary, labels, sides) for boundary in boundaries]


def _with_cause(
    judging: Judging, boundary: BoundaryT, labels: Mapping[str, str], sides: Mapping[str, Side]
) -> BoundaryT:
    if boundary.change == "fixes":
        bad, good = boundary.cells
    else:
        good, bad = boundary.cells
    if boundary.check not in judging.plan.spec.checks or good not in sides or bad not in sides:
        return boundary
    comparison = judging.comparison(sides[good], sides[bad], boundary.adapter)
    cause = judging.answered(judging.judge.boundary_cause(comparison, boundary, (labels[good], labels[bad])))
    return dataclasses.replace(boundary, cause=cause)


def tally(judging: Judging, outcomes: Iterable[RunOutcome]) -> dict[str, int]:
    """Returns how many runs were executed, and how many had all their records in the store.

    What a run measures later, for tolerances, causes and places, counts as part of it.
    """
    counts = {"executed": 0, "cached": 0}
    executed_later = set(judging.further_runs.executed)
    for outcome in outcomes:
        if outcome.failure:
            continue
        if outcome.executed or outcome.run in executed_later:
            counts["executed"] += 1
        else:
            counts["cached"] += 1
        # A search can have several outcomes of one run, and what was measured later counts only for the first.
        executed_later.discard(outcome.run)
    return counts
