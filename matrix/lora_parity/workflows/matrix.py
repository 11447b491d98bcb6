"""Puts a matrix together: its cells, its boundaries and its evidence."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from lora_parity import __version__
from lora_parity.analysis.boundaries import find_groups, find_pairs
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.records.sides import Side
from lora_parity.core.cache import digest
from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix
from lora_parity.results.shapes import ReferenceKeys
from lora_parity.runner.measurer import RunOutcome
from lora_parity.workflows.between_cells import boundaries_between, findings_between, with_causes
from lora_parity.workflows.evidence import EvidenceTexts, add_cell_files, case_files
from lora_parity.workflows.judged_cells import compare_with_reference, judged_cell
from lora_parity.workflows.judging import Judging
from lora_parity.workflows.planned_cells import cell_id, subject_of
from lora_parity.workflows.second_reference import judged_on_both_bases


class _ReferenceDescription(ReferenceKeys):
    """All that this release writes of the run that the others are compared with."""

    lock: str | None
    packages: dict[str, str]
    settings: dict[str, Any]
    #: It is the digest of the tokens that all runs scored.
    script: str


def make_matrix(judging: Judging, outcomes: list[RunOutcome]) -> tuple[Matrix, EvidenceTexts]:
    """Returns the whole matrix of the runs' outcomes, and the text of each file under evidence/."""
    matrix, files, sides = judge_cells(judging, outcomes, with_places=True)
    boundaries = boundaries_between(judging, outcomes, matrix.cells, sides)
    boundaries = with_causes(judging, boundaries, matrix.cells, sides)
    runs = count_runs(judging, outcomes)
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
    judged = judged_on_both_bases(judging, compared_cells, with_places=with_places)

    cells = []
    sides = {}
    for compared, verdict in judged:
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


def count_runs(judging: Judging, outcomes: Iterable[RunOutcome]) -> dict[str, int]:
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
