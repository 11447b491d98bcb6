"""Gathers what a matrix shows as statements: in full for a bug report, or in brief for a terminal."""

from collections import Counter

from lora_parity.core.text import counted, listed, some
from lora_parity.reports import verdict
from lora_parity.reports.boundaries import (
    boundary_statement,
    brief_boundary_statement,
    pair_statement,
    placed_boundaries,
)
from lora_parity.reports.kernels import kernel_notes
from lora_parity.reports.needs import WITH_FLAGS, agrees_with_flags, cell_sentences
from lora_parity.reports.quantisation import smallest_sentences
from lora_parity.reports.risks import brief_risk_statements
from lora_parity.reports.statement import MOST_NAMED, Statement, distinct_labels, listed_checks
from lora_parity.reports.subjects import subject_notes
from lora_parity.results.cells import CELL_STATUSES, Cell
from lora_parity.results.command_values import unmeasured_checks
from lora_parity.results.model import Matrix


def sentences(matrix: Matrix) -> list[str]:
    """Returns the matrix's findings in full, as sentences that can be pasted into a bug report."""
    return [str(statement) for statement in full_statements(matrix)]


def full_statements(matrix: Matrix) -> list[Statement]:
    """Returns each finding once and in full, and then the summary."""
    return [*statements_without_summary(matrix), Statement(summary(matrix))]


def statements_without_summary(matrix: Matrix) -> list[Statement]:
    """Returns each finding once and in full, for a report that shows the summary elsewhere."""
    cells_by_id = {cell.id: cell for cell in matrix.cells}
    statements = [pair_statement(pair) for pair in matrix.pairs]
    for boundary, placed in placed_boundaries(matrix):
        statements.append(boundary_statement(boundary, cells_by_id, placed=placed))
    statements += verdict.in_full(matrix.cells)
    statements += map(Statement, smallest_sentences(matrix.cells))
    statements += map(Statement, cell_sentences(matrix.cells))
    statements += map(Statement, caveats(matrix))
    return list(dict.fromkeys(statements))


def brief_statements(matrix: Matrix) -> list[Statement]:
    """Returns each finding once, in two sentences at most, and then the summary. Needs go below the table."""
    cells_by_id = {cell.id: cell for cell in matrix.cells}
    statements = [pair_statement(pair) for pair in matrix.pairs]
    for boundary, placed in placed_boundaries(matrix):
        statements.append(brief_boundary_statement(boundary, cells_by_id, placed=placed))
    statements += verdict.in_brief(matrix.cells)
    statements += map(Statement, smallest_sentences(matrix.cells))
    statements += map(Statement, caveats(matrix))
    statements += brief_risk_statements(matrix.cells)
    statements.append(Statement(summary(matrix)))
    return list(dict.fromkeys(statements))


def caveats(matrix: Matrix) -> list[str]:
    """Returns the notes that limit what the matrix's verdicts mean."""
    return [
        *subject_notes(matrix.subject),
        *_calibration_notes(matrix.cells),
        *kernel_notes(matrix.cells),
        *verdict.harmless_differences(matrix.cells),
    ]


def _calibration_notes(cells: list[Cell]) -> list[str]:
    labels = distinct_labels(cell for cell in cells if not cell.calibrated)
    if not labels:
        return []
    verb = "are" if len(labels) > 1 else "is"
    return [
        f"Uncalibrated: the reference's noise could not be measured, so {some(labels, MOST_NAMED)} "
        f"{verb} judged by default tolerances."
    ]


def summary(matrix: Matrix) -> str:
    """Returns how many cells have each status, which adapters agree everywhere, and what agreement leaves open."""
    reference = matrix.reference["label"]
    compared = [cell for cell in matrix.cells if not cell.reference]
    if not compared:
        return f"The matrix holds only the reference, {reference}, so nothing was compared."
    parts = [f"{counted(len(compared), 'cell')} against the reference, {reference}: {_tally(compared)}."]
    sound_adapters = _adapters_that_agree_everywhere(matrix, compared)
    needing_flags = {cell.adapter for cell in matrix.cells if cell.needs}
    if without_flags := [adapter for adapter in sound_adapters if adapter not in needing_flags]:
        parts.append(f"{_agree_everywhere(without_flags)}.")
    if with_flags := [adapter for adapter in sound_adapters if adapter in needing_flags]:
        parts.append(f"{_agree_everywhere(with_flags)}, but {WITH_FLAGS}.")
    if any(cell.adapter_untested for cell in compared):
        parts.append("Where no check applies the adapter, agreement says nothing of it.")
    unmeasured = []
    for cell in compared:
        if cell.status == "agree":
            unmeasured += unmeasured_checks(cell)
    if unmeasured:
        parts.append(f"Not measured: {listed_checks(dict.fromkeys(unmeasured))}.")
    return " ".join(parts)


def _tally(cells: list[Cell]) -> str:
    """Returns how many cells have each status, such as "3 agree (1 with flags), 2 differs"."""
    counts = Counter(cell.status for cell in cells)
    texts = {status: f"{counts[status]} {status}" for status in reversed(CELL_STATUSES) if counts[status]}
    if with_flags := sum(map(agrees_with_flags, cells)):
        texts["agree"] += f" ({with_flags} with flags)"
    return ", ".join(texts.values())


def _agree_everywhere(adapters: list[str]) -> str:
    if len(adapters) > 1:
        return f"Adapters {listed(adapters)} agree everywhere"
    return f"Adapter {adapters[0]} agrees everywhere"


def _adapters_that_agree_everywhere(matrix: Matrix, compared: list[Cell]) -> list[str]:
    """Returns the adapters that every run was tested on and agrees on. With shards missing, that is known of none."""
    if matrix.missing_shards:
        return []
    in_doubt = set()
    for cell in matrix.cells:
        if cell.status != "agree" or cell.adapter_untested or cell.conflicts:
            in_doubt.add(cell.adapter)
    adapters = dict.fromkeys(cell.adapter for cell in compared)
    return [adapter for adapter in adapters if adapter and adapter not in in_doubt]
