"""The data that the page's scripts read.

They parse the overview at once, so it is small. A cell's details are parsed only when that cell is opened.
"""

import json
from collections.abc import Iterator
from typing import Any, TypedDict

from lora_parity.core.text import short
from lora_parity.reports import verdict
from lora_parity.reports.boundaries import axis_name
from lora_parity.reports.locks import FolderEvidence
from lora_parity.reports.needs import NEEDS_MARK, agrees_with_flags, needs_text, notes_on_cell
from lora_parity.reports.page.pairs import PairVerdicts, VerdictOnPair
from lora_parity.reports.places import place_sentence
from lora_parity.reports.tables import LEGEND, STATUS_MARKS, adapter_of, device_of, distance_of, dtype_of, name_of
from lora_parity.results.cells import Cell
from lora_parity.results.command_values import SERVE, serve_name
from lora_parity.results.findings import Finding
from lora_parity.results.merging import SHOWN_FIRST
from lora_parity.results.model import Matrix
from lora_parity.results.order import version_order

#: The page holds so much of the end of each log.
LOG_LINES = 25
LOG_CHARACTERS = 2500
#: A cell's value on an axis that it doesn't have.
NO_VALUE = "none"
#: The kind of a cell that is not in the table of every run against every other.
NO_KIND = -1


class PageStatus(TypedDict):
    """A status, with its sign and its name as it is spoken."""

    name: str
    mark: str
    words: str


class PageAxis(TypedDict):
    """Something that can be the map's rows or columns, with its values in order."""

    name: str
    values: list[str]


class PageOverview(TypedDict):
    """All that the map and the table of pairs are drawn from."""

    statuses: list[PageStatus]
    legend: dict[str, str]
    checks: list[str]
    axes: list[PageAxis]
    #: For each measurement: its id, status, place on each axis, status at each check, kind, mean Δ, whether it has a
    #: conflict, and whether it is the reference. Statuses and places are indices into the lists above.
    cells: list[tuple[str, int, list[int], list[int], int, float | None, int, int]]
    #: The flags with which a measurement agrees, by its index in `cells`, and the mark that says so.
    needs: dict[int, str]
    needs_mark: str
    #: The ids of each boundary's two cells, and its check.
    boundaries: list[list[str]]
    verdicts: dict[str, VerdictOnPair]


class PageDetails(TypedDict):
    """All that the page shows when one measurement is opened."""

    reason: str
    #: The cause and the advice, each after its label.
    cause: list[tuple[str, str]]
    #: What is said of its command, each with a line of shell, which may be empty.
    command: list[tuple[str, str]]
    checks: dict[str, dict[str, Any]]
    profile: dict[str, Any] | None
    outputs: list[dict[str, Any]]
    images: list[dict[str, Any]]
    risks: list[str]
    #: The device, dtype, shims and date.
    facts: list[str]
    #: The lock's key among the shared files; or the main packages, if the folder lacks the lock.
    lock: str | dict[str, str]
    log: str | None


def overview(matrix: Matrix, pair_verdicts: PairVerdicts) -> PageOverview:
    """Returns every measurement's status and place, with numbers for names so that large matrices stay small."""
    measurements = matrix.measurements
    checks = matrix.subject["checks"]
    coordinates = [_coordinates(cell) for cell in measurements]
    axes = _axes(coordinates)
    pairs = pair_verdicts.table(matrix.cells)
    # A cell's further measurements have its `id`, so only the objects tell them apart.
    first_measurements = {id(cell) for cell in matrix.cells}
    conflicting_ids = {cell.id for cell in matrix.cells if cell.conflicts}
    status_numbers = {status: number for number, status in enumerate(SHOWN_FIRST)}
    rows = []
    for cell, values in zip(measurements, coordinates, strict=True):
        status = status_numbers[cell.status]
        place = [numbers[values.get(axis, NO_VALUE)] for axis, numbers in axes.items()]
        check_statuses = [status_numbers[cell.status_at(check)] for check in checks]
        kind = pairs.kinds.get(cell.id, NO_KIND) if id(cell) in first_measurements else NO_KIND
        distance = distance_of(cell)
        mean = distance.mean if distance else None
        has_conflict = int(cell.id in conflicting_ids)
        rows.append((cell.id, status, place, check_statuses, kind, mean, has_conflict, int(cell.reference)))
    return {
        "statuses": [_status(name) for name in SHOWN_FIRST],
        "legend": LEGEND,
        "checks": checks,
        "axes": [PageAxis(name=axis, values=list(numbers)) for axis, numbers in axes.items()],
        "cells": rows,
        "needs": {index: needs_text(cell) for index, cell in enumerate(measurements) if agrees_with_flags(cell)},
        "needs_mark": NEEDS_MARK,
        "boundaries": [[*boundary.cells, boundary.check] for boundary in matrix.boundaries],
        "verdicts": pairs.verdicts,
    }


def _status(name: str) -> PageStatus:
    return {"name": name, "mark": STATUS_MARKS[name], "words": verdict.status_words(name)}


def _coordinates(cell: Cell) -> dict[str, str]:
    """Returns the cell's value on everything that can be a row or a column."""
    values = {
        "run": name_of(cell.label, cell.reference),
        "adapter": adapter_of(cell) or NO_VALUE,
        "engine": cell.engine,
        **cell.packages,
        "python": cell.settings["python"] or NO_VALUE,
        "dtype": dtype_of(cell),
        "device": device_of(cell),
        "date": cell.date[:10] if cell.date else NO_VALUE,
    }
    for axis, value in cell.axes.items():
        name = axis_name(axis)
        if axis == SERVE:
            values[name] = serve_name(value)
        elif name not in values:
            values[name] = short(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return values


def _axes(coordinates: list[dict[str, str]]) -> dict[str, dict[str, int]]:
    """Returns the number of each value on each axis. Only `run` and `adapter` are kept if they have a single value."""
    all_axes: dict[str, str] = {}
    for values in coordinates:
        all_axes.update(values)
    axes = {}
    for axis in all_axes:
        distinct = list(dict.fromkeys(values.get(axis, NO_VALUE) for values in coordinates))
        if len(distinct) == 1 and axis not in ("run", "adapter"):
            continue
        if axis != "adapter":
            distinct.sort(key=version_order)
        axes[axis] = {value: number for number, value in enumerate(distinct)}
    return axes


def details(matrix: Matrix, evidence: FolderEvidence) -> Iterator[PageDetails]:
    """Yields the details of each measurement, in the order of the overview."""
    for cell in matrix.measurements:
        yield {
            "reason": cell.reason,
            "cause": verdict.labelled_cause(cell.cause),
            "command": [(note.words, note.line) for note in notes_on_cell(cell)],
            "checks": {check: _check_details(finding) for check, finding in cell.checks.items()},
            "profile": cell.profile.to_json() if cell.profile else None,
            "outputs": [output.to_json() for output in cell.outputs],
            "images": [image.to_json() for image in cell.images],
            "risks": [f"{risk.case or 'The adapter'}: {risk.reason}" for risk in cell.risks],
            "facts": [device_of(cell), dtype_of(cell), ", ".join(cell.shims) or NO_VALUE, cell.date or NO_VALUE],
            "lock": evidence.path(cell, "lock") or cell.packages,
            "log": evidence.path(cell, "log"),
        }


def _check_details(finding: Finding) -> dict[str, Any]:
    """Returns a finding's status, reason and figures, and the sentence that says where its difference begins."""
    shown = {"status": finding.status, "reason": finding.reason, **finding.figures}
    if place := place_sentence(finding.figures):
        shown["place_sentence"] = place
    return shown


def shared_files(matrix: Matrix, evidence: FolderEvidence) -> dict[str, str | dict[str, str]]:
    """Returns each lock's pins and the end of each log, by the file's path. Many cells can share one."""
    contents: dict[str, str | dict[str, str]] = {}
    for cell in matrix.measurements:
        if lock := evidence.path(cell, "lock"):
            contents[lock] = evidence.pins(cell)
        log = evidence.path(cell, "log")
        if log and log not in contents:
            ending = evidence.text(log)[-LOG_CHARACTERS:].rstrip()
            contents[log] = "\n".join(ending.split("\n")[-LOG_LINES:])
    return contents
