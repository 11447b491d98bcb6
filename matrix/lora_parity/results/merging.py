"""Merges the cells of results that answer the same question. No verdict is lost, whatever their order."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from lora_parity.ladder import LADDER
from lora_parity.results.values import Cell, Finding, Group, Matrix

#: Which of a cell's measurements stands for it: the worst that ran an engine.
SHOWN_FIRST = (
    "differs",
    "crashed",
    "timeout",
    "unsupported",
    "inconclusive",
    "agree",
    "build_failed",
    "unresolvable",
    "not_run",
    "skipped",
)


def merge_cells(matrices: Sequence[Matrix]) -> Matrix:
    """Without boundaries, which take a search."""
    first = matrices[0]
    checks = [name for name in LADDER if any(name in matrix.subject["checks"] for matrix in matrices)]
    measured: dict[str, list[Cell]] = defaultdict(list)
    for matrix in matrices:
        for cell in matrix.measurements:
            measured[cell.id].append(_with_checks(cell, checks))
    cells = _relabelled(sorted(map(_one, measured.values()), key=lambda cell: not cell.reference))
    subject = first.subject | {
        "checks": checks,
        "adapters": {name: digest for matrix in matrices for name, digest in matrix.subject["adapters"].items()},
        "task": next(filter(None, (matrix.subject["task"] for matrix in matrices)), None),
    }
    runs: Counter[str] = Counter()
    for matrix in matrices:
        runs.update(matrix.runs)
    return Matrix(
        tool=", ".join(dict.fromkeys(tool for matrix in matrices for tool in matrix.tool.split(", "))),
        subject=subject,
        reference=first.reference,
        tolerances=first.tolerances,
        cells=cells,
        boundaries=[],
        pairs=[],
        runs=dict(runs),
        groups=_groups(matrices, {cell.id: cell for cell in cells}),
        redacted=all(matrix.redacted for matrix in matrices),
    )


def _with_checks(cell: Cell, checks: list[str]) -> Cell:
    if list(cell.checks) == checks and not cell.also:
        return cell
    findings = {name: cell.checks.get(name, Finding("not_run")) for name in checks}
    lacking = [name for name in checks if name not in cell.checks and name not in cell.not_measured]
    return dataclasses.replace(cell, checks=findings, not_measured=cell.not_measured + lacking, also=[])


def verdict_of(cell: Cell) -> tuple[Any, ...]:
    return cell.status, *((name, f.status) for name, f in cell.checks.items() if f.status != "not_run")


def _one(measurements: list[Cell]) -> Cell:
    """Of those with one verdict from one place, only the newest is kept."""
    if len(measurements) == 1:
        return measurements[0]

    def place(cell: Cell) -> str:
        settings = [cell.settings[name] for name in ("device", "dtype")]
        return json.dumps([cell.hardware, cell.lock, cell.shims, settings, verdict_of(cell)], sort_keys=True)

    by_age = sorted(measurements, key=lambda c: (c.date or "", len(c.evidence), len(c.outputs), place(c), c.reason))
    distinct = {place(cell): cell for cell in by_age}
    newest_first = sorted(distinct.values(), key=lambda cell: (cell.date or "", place(cell)), reverse=True)
    shown, *others = sorted(newest_first, key=lambda c: (SHOWN_FIRST.index(c.status), len(c.not_measured)))
    return dataclasses.replace(shown, also=others)


def _relabelled(cells: list[Cell]) -> list[Cell]:
    """A label names only the axes that varied in its own spec, so runs from several may share one."""

    def run_of(cell: Cell) -> tuple[str, str]:
        return cell.engine, json.dumps(cell.axes, sort_keys=True)

    keys = list(map(run_of, cells))
    runs: dict[tuple[str, str], Cell] = {}
    for key, cell in zip(keys, cells, strict=True):
        runs.setdefault(key, cell)
    sharing: dict[str, list[Cell]] = defaultdict(list)
    for cell in runs.values():
        sharing[cell.label].append(cell)
    labels = {}
    for label, clashing in sharing.items():
        axes = dict.fromkeys(axis for cell in clashing for axis in cell.axes)
        apart = [axis for axis in axes if len({repr(cell.axes.get(axis)) for cell in clashing}) > 1]
        for cell in clashing:
            named = (f"{axis.rpartition('.')[2]}={cell.axes[axis]}" for axis in apart if axis in cell.axes)
            labels[run_of(cell)] = " ".join([label, *named])

    def named_so(cell: Cell, label: str) -> Cell:
        if all(other.label == label for other in (cell, *cell.also)):
            return cell
        return dataclasses.replace(cell, label=label, also=[named_so(other, label) for other in cell.also])

    return [named_so(cell, labels[key]) for key, cell in zip(keys, cells, strict=True)]


def _groups(matrices: Sequence[Matrix], shown: dict[str, Cell]) -> list[Group]:
    """Each keeps the cells that are shown as it knew them. Two that share a cell are one."""
    found: list[Group] = []
    home: dict[str, Group] = {}
    for matrix in matrices:
        same = {cell.id for cell in matrix.cells if verdict_of(cell) == verdict_of(shown[cell.id])}
        for group in matrix.groups:
            if not (members := [name for name in group.cells if name in same]):
                continue
            joined = next((home[name] for name in members if name in home), None)
            if joined is None:
                found.append(joined := Group([], {}))
            joined.cells.extend(name for name in members if name not in home)
            home |= {name: home.get(name, joined) for name in members}
            against = (
                (home[name], verdict) for name, verdict in group.against.items() if name in same and name in home
            )
            joined.against.update((other.cells[0], verdict) for other, verdict in against if other is not joined)
    return found
