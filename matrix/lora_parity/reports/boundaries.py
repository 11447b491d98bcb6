"""Says where along a matrix's axes a verdict changes: at a boundary, or only at a pair of values together."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from lora_parity.core.text import counted, listed, short, some
from lora_parity.reports import verdict
from lora_parity.reports.statement import MOST_NAMED, Statement, for_adapters, without_full_stop
from lora_parity.results.cells import Cell
from lora_parity.results.command_values import SERVE
from lora_parity.results.model import PACKAGES, Boundary, Matrix, Pair
from lora_parity.results.searches import CRASH

#: What a step does, in a search for a crash.
CRASH_VERBS = {"breaks": "begins to crash", "fixes": "ends the crash", "changes": "changes the crash"}


def axis_name(axis: str) -> str:
    """Returns what reports call an axis. An axis of releases goes by its package's name."""
    return axis.removeprefix(PACKAGES)


def _axis_values(values: Mapping[str, object]) -> list[str]:
    return [f"{axis_name(axis)} {value}" for axis, value in values.items()]


def _command_differences(one: object, other: object) -> tuple[str, str]:
    """Returns what each of two values on the axis `serve` has that the other lacks, since a whole command is long."""
    # Each piece but the first is a flag with its values.
    one_pieces = re.split(r"\s+(?=--)", str(one))
    other_pieces = re.split(r"\s+(?=--)", str(other))
    only_one = " ".join(piece for piece in one_pieces if piece not in other_pieces)
    only_other = " ".join(piece for piece in other_pieces if piece not in one_pieces)
    if not only_one and not only_other:
        return f"`{one}`", f"`{other}`"
    if not only_one:
        return f"without `{only_other}`", f"with `{only_other}`"
    if not only_other:
        return f"with `{only_one}`", f"without `{only_one}`"
    return f"with `{only_one}`", f"with `{only_other}`"


def placed_boundaries(matrix: Matrix) -> Iterator[tuple[Boundary, bool]]:
    """Yields each boundary, and whether its words must say where it lies on the other axes.

    They must if another boundary makes the same step, or if one of its cells fails only by a pair of values.
    """
    step_counts = Counter(map(_step, matrix.boundaries))
    cells_of_pairs = {pair.cell for pair in matrix.pairs}
    for boundary in matrix.boundaries:
        step_is_repeated = step_counts[_step(boundary)] > 1
        touches_pair = not cells_of_pairs.isdisjoint(boundary.cells)
        yield boundary, step_is_repeated or touches_pair


def _step(boundary: Boundary) -> Hashable:
    return boundary.axis, str(boundary.before), str(boundary.after), boundary.adapter


def _claim(boundary: Boundary, newer: Cell, *, placed: bool) -> str:
    """Returns what the step does, such as "vllm 0.1 → 0.2 breaks `base`". If `placed`, the other axes follow."""
    before, after = short(boundary.before), short(boundary.after)
    if boundary.axis == SERVE:
        before, after = _command_differences(before, after)
    step = f"{axis_name(boundary.axis)} {before} → {after}"
    effect = CRASH_VERBS[boundary.change] if boundary.check == CRASH else f"{boundary.change} `{boundary.check}`"
    claim = f"{step} {effect}{for_adapters([boundary.adapter])}"
    other_axes = {axis: value for axis, value in newer.axes.items() if axis != boundary.axis}
    if placed and other_axes:
        places = _axis_values({axis: value for axis, value in other_axes.items() if axis != SERVE})
        if SERVE in other_axes:
            places.append(f"the command of {newer.label}")
        claim += f" (with {listed(places)})"
    return claim


def boundary_statement(boundary: Boundary, cells: Mapping[str, Cell], *, placed: bool = False) -> Statement:
    """Returns a boundary in full, with its cause and its limits. `cells` holds the matrix's cells by their ids."""
    older, newer = (cells[cell_id] for cell_id in boundary.cells)
    sentences = []
    if boundary.check != CRASH:
        sentences += verdict.stage_and_cause(boundary.check, boundary.agreeing, newer, boundary.cause)
        if boundary.change == "changes":
            sentences.append("Both differ from the reference.")
    if boundary.package and not boundary.exact:
        sentences.append("What lies between the two was not measured.")
    if boundary.also_moved:
        sentences.append(f"Also moved: {some(_moves(boundary.also_moved, older, newer), MOST_NAMED)}.")
    elif boundary.package:
        sentences.append("No other package moved.")
    return Statement(_claim(boundary, newer, placed=placed), boundary.reason, tuple(sentences))


def _moves(packages: list[str], older: Cell, newer: Cell) -> list[str]:
    """Returns the packages with their two versions where the cells hold those. The main packages come first."""
    moves = []
    for name in sorted(packages, key=lambda name: name not in newer.packages):
        if name in older.packages and name in newer.packages:
            moves.append(f"{name} {older.packages[name]} → {newer.packages[name]}")
        else:
            moves.append(name)
    return moves


def brief_boundary_statement(boundary: Boundary, cells: Mapping[str, Cell], *, placed: bool) -> Statement:
    """Returns a boundary in two sentences at most. `cells` holds the matrix's cells by their ids."""
    older, newer = (cells[cell_id] for cell_id in boundary.cells)
    limits = []
    if boundary.package and not boundary.exact:
        limits.append("what lies between the two was not measured")
    if boundary.also_moved:
        limits.append(f"{counted(len(boundary.also_moved), 'other package')} moved too")
    detail = without_full_stop(boundary.reason)
    if limits:
        detail += f" ({'; '.join(limits)})"
    cause = verdict.boundary_cause_in_brief(boundary, [older, newer])
    return Statement(_claim(boundary, newer, placed=placed), detail, tuple(cause))


def pair_statement(pair: Pair) -> Statement:
    """Returns the statement that a fault needs two values together, and that a step away from either one ends it."""
    failing = dict(pair.values)
    mending = dict(pair.mended_by)
    if SERVE in failing and SERVE in mending:
        failing[SERVE], mending[SERVE] = _command_differences(failing[SERVE], mending[SERVE])
    together = " and ".join(_axis_values(failing))
    either = " or ".join(_axis_values(mending))
    claim = f"{together} break `{pair.check}`{for_adapters([pair.adapter])} only together"
    return Statement(claim, f"it agrees with either {either}")
