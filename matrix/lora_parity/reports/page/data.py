"""What the page's script is given. It reads the overview at once, and a cell's details only when they are opened."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from lora_parity.reports.facts import device_of, dtype_of
from lora_parity.reports.locks import Files
from lora_parity.reports.marks import LEGEND, MARKS
from lora_parity.reports.table import distance_of, name_of
from lora_parity.results.likeness import Likeness
from lora_parity.results.merging import SHOWN_FIRST
from lora_parity.results.order import version_order
from lora_parity.results.values import PACKAGES, Cell, Matrix
from lora_parity.words import short

LOG_LINES, LOG_CHARACTERS = 25, 2500
#: Kinds of cell, for one adapter, whose verdicts against each other the page holds.
MOST_KINDS = 120
NONE = "none"


def _place(cell: Cell) -> dict[str, str]:
    """Its value on everything that can be a row or a column."""
    values = {
        "run": name_of(cell.label, cell.reference),
        "adapter": cell.adapter or NONE,
        "engine": cell.engine,
        **cell.packages,
        "python": cell.settings["python"] or NONE,
        "dtype": dtype_of(cell),
        "device": device_of(cell),
        "date": (cell.date or NONE)[:10],
    }
    for axis, value in cell.axes.items():
        text = short(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        values.setdefault(axis.removeprefix(PACKAGES), text)
    return values


def overview(matrix: Matrix) -> dict[str, Any]:
    cells, checks = matrix.measurements, matrix.subject["checks"]
    places = list(map(_place, cells))
    axes: dict[str, dict[str, int]] = {}
    for name in dict.fromkeys(name for place in places for name in place):
        values = list(dict.fromkeys(place.get(name, NONE) for place in places))
        if values[1:] or name in ("run", "adapter"):
            ordered = values if name == "adapter" else sorted(values, key=version_order)
            axes[name] = {value: at for at, value in enumerate(ordered)}
    shown = {id(cell) for cell in matrix.cells}
    conflicts = {cell.id for cell in matrix.cells if cell.conflicts}
    kinds, verdicts = _kinds(matrix)
    statuses = {status: at for at, status in enumerate(SHOWN_FIRST)}
    return {
        "statuses": [{"name": status, "mark": MARKS[status]} for status in SHOWN_FIRST],
        "legend": LEGEND,
        "checks": checks,
        "axes": [{"name": name, "values": list(values)} for name, values in axes.items()],
        "cells": [
            [
                cell.id,
                statuses[cell.status],
                [values[place.get(name, NONE)] for name, values in axes.items()],
                [statuses[cell.status_at(check)] for check in checks],
                kinds.get(cell.id, -1) if id(cell) in shown else -1,
                (distance_of(cell) or [None])[0],
                int(cell.id in conflicts),
                int(cell.reference),
            ]
            for cell, place in zip(cells, places, strict=True)
        ],
        "boundaries": [[*boundary.cells, boundary.check] for boundary in matrix.boundaries],
        "verdicts": verdicts,
    }


def _kinds(matrix: Matrix) -> tuple[dict[str, int], dict[str, Any]]:
    """Each cell's kind; and under "3 5", the verdict between kinds 3 and 5."""
    likeness = Likeness(matrix.groups)
    numbers: dict[object, int] = {}
    examples: dict[str | None, dict[int, Cell]] = defaultdict(dict)
    kinds = {}
    for cell in matrix.cells:
        if (kind := likeness.kind(cell)) is not None:
            kinds[cell.id] = numbers.setdefault((cell.adapter, kind), len(numbers))
            examples[cell.adapter].setdefault(kinds[cell.id], cell)
    pairs = (
        pair
        for own in examples.values()
        for pair in itertools.combinations_with_replacement(list(own.items())[:MOST_KINDS], 2)
    )
    return kinds, {f"{a} {b}": found for (a, one), (b, other) in pairs if (found := likeness.between(one, other))}


def details(matrix: Matrix, files: Files) -> Iterator[dict[str, Any]]:
    for cell in matrix.measurements:
        yield {
            "reason": cell.reason,
            "cause": cell.cause and vars(cell.cause),
            "checks": {name: finding.to_json() for name, finding in cell.checks.items()},
            "profile": cell.profile and vars(cell.profile),
            "outputs": [vars(output) for output in cell.outputs],
            "risks": [f"{risk.case or 'The adapter'}: {risk.reason}" for risk in cell.risks],
            "facts": [device_of(cell), dtype_of(cell), ", ".join(cell.shims) or NONE, cell.date or NONE],
            "lock": files.path(cell, "lock") or cell.packages,
            "log": files.path(cell, "log"),
        }


def shared_files(matrix: Matrix, files: Files) -> dict[str, Any]:
    """Each lock, and the end of each log, once."""
    found: dict[str, Any] = {}
    for cell in matrix.measurements:
        if lock := files.path(cell, "lock"):
            found[lock] = files.pins(cell)
        if (log := files.path(cell, "log")) and log not in found:
            found[log] = "\n".join(files.text(log)[-LOG_CHARACTERS:].rstrip().split("\n")[-LOG_LINES:])
    return found
