"""Results that answer the same question: merged into one, or held against earlier ones."""

import dataclasses
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from lora_parity.core.checks import in_ladder_order
from lora_parity.results.model import FAILURES, Cell, Finding, Group, Matrix, Since, StatusChange
from lora_parity.results.order import is_versioned, line_of, version_order


def unshared(one: Matrix, other: Matrix) -> list[str]:
    """What the two were not both made with. An adapter or a task that only one has is no obstacle."""
    a, b = one.subject, other.subject
    found = [part for part in ("model", "tokenizer", "cases", "settings") if a[part]["digest"] != b[part]["digest"]]
    if "model" in found and "tokenizer" in found:
        found.remove("tokenizer")
    if any(one.reference[key] != other.reference[key] for key in ("engine", "axes")):
        found.append("reference")
    if a["task"] and b["task"] and a["task"]["digest"] != b["task"]["digest"] and "cases" not in found:
        found.append("task")
    # A synthetic adapter is made for its model.
    others = (name for name, digest in a["adapters"].items() if b["adapters"].get(name, digest) != digest)
    return found + [f"adapter {name}" for name in others if "model" not in found]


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
    checks = in_ladder_order({name for matrix in matrices for name in matrix.subject["checks"]})
    measured: dict[str, list[Cell]] = defaultdict(list)
    for matrix in matrices:
        for cell in matrix.measurements:
            measured[cell.id].append(_with_checks(cell, checks))
    cells = _relabelled(sorted(map(_one, measured.values()), key=lambda cell: not cell.reference))
    subject = _union(matrix.subject for matrix in matrices) | {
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
        reference=_union(matrix.reference for matrix in matrices),
        tolerances=_union(matrix.tolerances for matrix in matrices),
        extra=_union(matrix.extra for matrix in matrices),
        cells=cells,
        boundaries=[],
        pairs=[],
        runs=dict(runs),
        groups=_groups(matrices, {cell.id: cell for cell in cells}),
        shards=sorted(
            {shard for matrix in matrices for shard in matrix.shards}, key=lambda own: (own.matrix, own.number)
        ),
        redacted=all(matrix.redacted for matrix in matrices),
    )


def _union(mappings: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Every key, with its first value."""
    found: dict[str, Any] = {}
    for mapping in mappings:
        found |= {key: value for key, value in mapping.items() if key not in found}
    return found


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

    by_age = sorted(
        measurements, key=lambda c: (c.date or "", len(c.evidence), len(c.outputs), len(c.extra), place(c), c.reason)
    )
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
                found.append(joined := Group([], {}, extra=group.extra))
            joined.cells.extend(name for name in members if name not in home)
            home |= {name: home.get(name, joined) for name in members}
            against = (
                (home[name], verdict) for name, verdict in group.against.items() if name in same and name in home
            )
            joined.against.update((other.cells[0], verdict) for other, verdict in against if other is not joined)
    return found


def since(matrix: Matrix, earlier: Sequence[Matrix]) -> Since:
    """Against those of `earlier` that answer the same question. Without any, every failure is new."""
    fitting = [old for old in earlier if not unshared(matrix, old)]
    # A cell that could not be measured then says nothing about how it stood.
    known = {c.id: c for old in fitting for c in old.cells if c.status not in ("skipped", "not_run")}
    lines: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    if any(cell.id not in known for cell in matrix.cells):
        for cell in known.values():
            for axis in filter(is_versioned, cell.axes):
                lines[axis, line_of(cell, axis)].append(cell)
    news, lost = [], {}
    for cell in matrix.cells:
        before = known.get(cell.id) or _nearest_older(cell, lines)
        # A failure is its own news, and says why checks are missing.
        if before and cell.status not in FAILURES and (checks := [c for c in before.judged if c not in cell.judged]):
            lost[cell.id] = checks
        if change := _change(before, cell):
            news.append(StatusChange(change, cell.id, *((before.label, before.status) if before else (None, None))))
    date = max((old.date for old in fitting or earlier if old.date), default=None)
    return Since(date, [] if fitting else min((unshared(matrix, old) for old in earlier), key=len), news, lost)


def _nearest_older(cell: Cell, lines: dict[tuple[str, str], list[Cell]]) -> Cell | None:
    """A new release that fails like the one before it has broken nothing."""
    for axis in filter(is_versioned, cell.axes):
        own = version_order(cell.axes[axis])
        older = [(version_order(c.axes[axis]), c) for c in lines.get((axis, line_of(cell, axis)), ())]
        if older := [pair for pair in older if pair[0] < own]:
            return max(older, key=lambda pair: pair[0])[1]
    return None


def _change(before: Cell | None, cell: Cell) -> Literal["broke", "fixed", "new"] | None:
    fails = cell.status in FAILURES
    if before is None:
        return "new" if fails else None
    if before.status not in FAILURES:
        return "broke" if fails else None
    if cell.status == "agree":
        # Leaving a check out mends nothing.
        return (
            "fixed"
            if all(name not in cell.not_measured and name in cell.checks for name in before.failed_checks)
            else None
        )
    agreed = {name for name, finding in before.checks.items() if finding.status == "agree"}
    return "broke" if agreed & set(cell.failed_checks) else None
