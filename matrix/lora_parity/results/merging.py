"""Merges results that answer the same question into one, or compares them with earlier ones."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from lora_parity.core.checks import in_ladder_order
from lora_parity.core.text import short_axis
from lora_parity.results.cells import FAILURES, NOT_TRIED, Cell
from lora_parity.results.command_values import SERVE, serve_name, unmeasured_checks, unmeasured_parts
from lora_parity.results.findings import Finding
from lora_parity.results.model import Group, Matrix, Shard, Since, StatusChange
from lora_parity.results.order import is_versioned, line_of, version_order

#: Of a cell's measurements, the one whose status comes first here stands for it: the worst that ran an engine.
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

#: An engine's name and its axes as JSON, which all the cells of one run share.
_RunKey = tuple[str, str]
#: The cells that differ on one axis alone, by that axis and by `line_of`.
_CellsByLine = dict[tuple[str, str], list[Cell]]


def unshared(one: Matrix, other: Matrix) -> list[str]:
    """Returns what two matrices were not both made with, such as `model`. If there is nothing, they can be merged.

    An adapter or a task that only one of them has is no obstacle. What follows from another difference is not named.
    """

    def differs(part: str) -> bool:
        return bool(one.subject[part]["digest"] != other.subject[part]["digest"])

    parts = []
    if differs("model"):
        parts.append("model")
    elif differs("tokenizer"):
        parts.append("tokenizer")
    if differs("cases"):
        parts.append("cases")
    if differs("settings"):
        parts.append("settings")
    if any(one.reference[key] != other.reference[key] for key in ("engine", "axes")):
        parts.append("reference")
    both_have_tasks = one.subject["task"] and other.subject["task"]
    if both_have_tasks and differs("task") and "cases" not in parts:
        parts.append("task")
    # A synthetic adapter is made for its model, so with another model it differs as a matter of course.
    if "model" not in parts:
        for name, digest in one.subject["adapters"].items():
            if other.subject["adapters"].get(name, digest) != digest:
                parts.append(f"adapter {name}")
    return parts


def merge_cells(matrices: Sequence[Matrix]) -> Matrix:
    """Returns one matrix with the cells of all. It has no boundaries or pairs, since those must be searched anew."""
    subject = _merged_subject(matrices)
    cells = _merged_cells(matrices, subject["checks"])
    tools: list[str] = []
    runs: Counter[str] = Counter()
    shards: set[Shard] = set()
    for matrix in matrices:
        tools.extend(matrix.tool.split(", "))
        runs.update(matrix.runs)
        shards.update(matrix.shards)
    return Matrix(
        tool=", ".join(dict.fromkeys(tools)),
        subject=subject,
        reference=_union(matrix.reference for matrix in matrices),
        tolerances=_union(matrix.tolerances for matrix in matrices),
        extra=_union(matrix.extra for matrix in matrices),
        cells=cells,
        boundaries=[],
        pairs=[],
        runs=dict(runs),
        groups=_merged_groups(matrices, {cell.id: cell for cell in cells}),
        shards=sorted(shards, key=lambda shard: (shard.matrix, shard.number)),
        redacted=all(matrix.redacted for matrix in matrices),
    )


def _union(mappings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Returns every key of the mappings, each with the first value that it has."""
    union: dict[str, Any] = {}
    for mapping in mappings:
        for key, value in mapping.items():
            union.setdefault(key, value)
    return union


def _merged_subject(matrices: Sequence[Matrix]) -> dict[str, Any]:
    """Returns a subject with the checks and the adapters of all the matrices, and the first task that any has."""
    checks: set[str] = set()
    adapters: dict[str, str] = {}
    task = None
    for matrix in matrices:
        checks.update(matrix.subject["checks"])
        adapters.update(matrix.subject["adapters"])
        task = task or matrix.subject["task"]
    subject = _union(matrix.subject for matrix in matrices)
    return subject | {"checks": in_ladder_order(checks), "adapters": adapters, "task": task}


def _merged_cells(matrices: Sequence[Matrix], checks: list[str]) -> list[Cell]:
    """Returns one cell for each id, with those of the reference first."""
    measurements_by_id: dict[str, list[Cell]] = defaultdict(list)
    for matrix in matrices:
        for cell in matrix.measurements:
            measurements_by_id[cell.id].append(_with_checks(cell, checks))
    cells = [_as_one_cell(measurements) for measurements in measurements_by_id.values()]
    cells.sort(key=lambda cell: not cell.reference)
    return _with_distinct_labels(cells)


def _with_checks(cell: Cell, checks: list[str]) -> Cell:
    """Returns a cell without its other measurements, and with all of these checks. Those it lacks were not run."""
    if list(cell.checks) == checks and not cell.also:
        return cell
    findings = {check: cell.checks.get(check, Finding("not_run")) for check in checks}
    lacking = [check for check in checks if check not in cell.checks and check not in cell.not_measured]
    not_measured = unmeasured_checks(cell) + lacking + unmeasured_parts(cell)
    return dataclasses.replace(cell, checks=findings, not_measured=not_measured, also=[])


def verdict_of(cell: Cell) -> tuple[Any, ...]:
    """Returns a key that is the same for cells with the same status, and the same status in each check that ran."""
    statuses = [(check, finding.status) for check, finding in cell.checks.items() if finding.status != "not_run"]
    return cell.status, *statuses


def _as_one_cell(measurements: list[Cell]) -> Cell:
    """Returns the measurement that stands for a cell, with the others in its `also`.

    Of those that came to one verdict under the same conditions and the same command, only the newest is kept. Of two
    with one status, one that needs flags stands for the cell, so that the other doesn't hide them.
    """
    if len(measurements) == 1:
        return measurements[0]
    newest = {_conditions_and_verdict(cell): cell for cell in sorted(measurements, key=_recency)}
    kept = sorted(newest.values(), key=lambda cell: (cell.date or "", _conditions_and_verdict(cell)), reverse=True)
    kept.sort(key=lambda cell: (SHOWN_FIRST.index(cell.status), not cell.needs, len(cell.not_measured)))
    return dataclasses.replace(kept[0], also=kept[1:])


def _conditions_and_verdict(cell: Cell) -> str:
    settings = [cell.settings["device"], cell.settings["dtype"]]
    conditions = [cell.hardware, cell.lock, cell.shims, settings]
    return json.dumps([*conditions, verdict_of(cell), cell.command, cell.needs], sort_keys=True)


def _recency(cell: Cell) -> tuple[Any, ...]:
    """Returns a sort key that puts the newest measurement last, and of two as new, the one that holds more.

    The rest of the key breaks ties, so that the order in which results are merged doesn't matter.
    """
    amount = len(cell.evidence), len(cell.outputs), len(cell.extra), bool(cell.remedy)
    return cell.date or "", amount, _conditions_and_verdict(cell), cell.reason


def _with_distinct_labels(cells: list[Cell]) -> list[Cell]:
    """Returns the cells with a label of its own for each run.

    A label names only the axes that varied in its own spec, so runs from several specs may share one.
    """
    run_keys = [(cell.engine, json.dumps(cell.axes, sort_keys=True)) for cell in cells]
    first_cells: dict[_RunKey, Cell] = {}
    for run_key, cell in zip(run_keys, cells, strict=True):
        first_cells.setdefault(run_key, cell)
    runs_by_label: dict[str, dict[_RunKey, Cell]] = defaultdict(dict)
    for run_key, cell in first_cells.items():
        runs_by_label[cell.label][run_key] = cell
    labels = {}
    for runs in runs_by_label.values():
        axes = _varying_axes(list(runs.values()))
        for run_key, cell in runs.items():
            labels[run_key] = _label_with_axes(cell, axes)
    return [_with_label(cell, labels[run_key]) for run_key, cell in zip(run_keys, cells, strict=True)]


def _varying_axes(cells: list[Cell]) -> list[str]:
    """Returns the axes on which the cells don't all have the same value."""
    varying = []
    for axis in _union(cell.axes for cell in cells):
        values = {repr(cell.axes.get(axis)) for cell in cells}
        if len(values) > 1:
            varying.append(axis)
    return varying


def _label_with_axes(cell: Cell, axes: list[str]) -> str:
    """Returns a cell's label followed by its values on these axes, as in `vllm 0.1 dtype=float16`."""
    words = [cell.label]
    for axis in axes:
        if axis in cell.axes:
            value = serve_name(cell.axes[axis]) if axis == SERVE else cell.axes[axis]
            words.append(f"{short_axis(axis)}={value}")
    return " ".join(words)


def _with_label(cell: Cell, label: str) -> Cell:
    if all(measurement.label == label for measurement in (cell, *cell.also)):
        return cell
    return dataclasses.replace(cell, label=label, also=[_with_label(other, label) for other in cell.also])


def _merged_groups(matrices: Sequence[Matrix], shown_cells: dict[str, Cell]) -> list[Group]:
    """Returns the groups of all the matrices. Two groups that share a cell become one.

    A group keeps only the cells that the merged matrix shows with the verdict that they had in the group's own matrix.
    """
    merged_groups: list[Group] = []
    group_of: dict[str, Group] = {}
    for matrix in matrices:
        unchanged = {cell.id for cell in matrix.cells if verdict_of(cell) == verdict_of(shown_cells[cell.id])}
        for group in matrix.groups:
            members = [cell_id for cell_id in group.cells if cell_id in unchanged]
            if not members:
                continue
            merged = next((group_of[cell_id] for cell_id in members if cell_id in group_of), None)
            if merged is None:
                merged = Group([], {}, extra=group.extra)
                merged_groups.append(merged)
            newcomers = [cell_id for cell_id in members if cell_id not in group_of]
            merged.cells.extend(newcomers)
            group_of.update(dict.fromkeys(newcomers, merged))
            for cell_id, verdict in group.against.items():
                other = group_of.get(cell_id)
                if cell_id in unchanged and other is not None and other is not merged:
                    merged.against[other.cells[0]] = verdict
    return merged_groups


def since(matrix: Matrix, earlier: Sequence[Matrix]) -> Since:
    """Returns what has changed since those of the earlier results that answer the same question.

    If none of them does, every failure is new.
    """
    comparable = [old for old in earlier if not unshared(matrix, old)]
    earlier_cells = _tried_cells(comparable)
    has_new_cells = any(cell.id not in earlier_cells for cell in matrix.cells)
    lines = _cells_by_line(earlier_cells.values()) if has_new_cells else {}
    news = []
    no_longer_measured = {}
    for cell in matrix.cells:
        before = earlier_cells.get(cell.id) or _nearest_older(cell, lines)
        if before is None:
            if cell.status in FAILURES:
                news.append(StatusChange("new", cell.id, None, None))
            continue
        lost_checks = _lost_checks(before, cell)
        if lost_checks:
            no_longer_measured[cell.id] = lost_checks
        change = change_between(before, cell)
        if change:
            news.append(StatusChange(change, cell.id, before.label, before.status))
    date = max((old.date for old in comparable or earlier if old.date), default=None)
    obstacles = [] if comparable else min((unshared(matrix, old) for old in earlier), key=len)
    return Since(date, obstacles, news, no_longer_measured)


def _tried_cells(matrices: Sequence[Matrix]) -> dict[str, Cell]:
    """Returns the cells by their ids. One that was not tried is left out, since it says nothing about how it stood."""
    cells = {}
    for matrix in matrices:
        for cell in matrix.cells:
            if cell.status not in NOT_TRIED:
                cells[cell.id] = cell
    return cells


def _cells_by_line(cells: Iterable[Cell]) -> _CellsByLine:
    lines: _CellsByLine = defaultdict(list)
    for cell in cells:
        for axis in filter(is_versioned, cell.axes):
            lines[axis, line_of(cell, axis)].append(cell)
    return lines


def _nearest_older(cell: Cell, lines: _CellsByLine) -> Cell | None:
    """Returns the cell that differs from this one only in having the nearest older version of something.

    A new release is compared with that one, since it has broken nothing if it fails like the one before it.
    """
    for axis in filter(is_versioned, cell.axes):
        version = version_order(cell.axes[axis])
        line = lines.get((axis, line_of(cell, axis)), [])
        older = [other for other in line if version_order(other.axes[axis]) < version]
        if older:
            return max(older, key=lambda other: version_order(other.axes[axis]))
    return None


def _lost_checks(before: Cell, cell: Cell) -> list[str]:
    """Returns the checks that gave a verdict before, and give none now."""
    if cell.status in FAILURES:
        # A failure is news in itself, and says why checks are missing.
        return []
    judged_now = cell.judged
    return [check for check in before.judged if check not in judged_now]


def change_between(before: Cell, cell: Cell) -> Literal["broke", "fixed"] | None:
    """Returns whether a cell broke or was fixed, or None for neither. One that failed before can break more checks."""
    if before.status not in FAILURES:
        return "broke" if cell.status in FAILURES else None
    if cell.status == "agree":
        # Leaving a check out mends nothing.
        measured_again = all(check in cell.checks and check not in cell.not_measured for check in before.failed_checks)
        return "fixed" if measured_again else None
    agreed_before = {check for check, finding in before.checks.items() if finding.status == "agree"}
    return "broke" if agreed_before.intersection(cell.failed_checks) else None
