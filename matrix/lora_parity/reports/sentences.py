"""A matrix's findings in full, as sentences that can be pasted into a bug report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lora_parity.core.checks import check_type
from lora_parity.core.text import counted, listed, short, some
from lora_parity.reports.places import beginning
from lora_parity.reports.tables import INTERPRETED, name_of
from lora_parity.results.model import CELL_STATUSES, Boundary, Cell, Diagnosis, Matrix, Pair, Risk
from lora_parity.results.searches import CRASH

UNMEASURED = {
    "unresolvable": "can't be installed",
    "skipped": "was skipped",
    "build_failed": "could not be built",
    "not_run": "was not run",
    "crashed": "crashed",
    "timeout": "timed out",
    "unsupported": "is unsupported",
    "inconclusive": "is inconclusive",
}
CRASH_VERBS = {"breaks": "begins to crash", "fixes": "ends the crash", "changes": "changes the crash"}
MOST_NAMED = 5
RISKS = "Latent risks, which change no status:"


@dataclass(frozen=True)
class Statement:
    """One finding in words. A page sets its claim off, and folds the further sentences away."""

    claim: str
    #: The rest of the first sentence, after a colon. Without one, the claim is all that there is.
    detail: str = ""
    #: Each with a space before it.
    more: str = ""

    def __str__(self) -> str:
        return f"{self.claim}: {self.detail.rstrip('.')}.{self.more}" if self.detail else self.claim + self.more


def sentences(matrix: Matrix) -> list[str]:
    return list(map(str, statements(matrix)))


def statements(matrix: Matrix) -> list[Statement]:
    cells = {cell.id: cell for cell in matrix.cells}
    found = list(map(pair_statement, matrix.pairs))
    found += [boundary_statement(boundary, cells, placed=placed) for boundary, placed in placed_boundaries(matrix)]
    found += map(_of_runs, alike_runs(matrix.cells, lambda cell: (cell.reason, cell.cause)))
    return list(dict.fromkeys([*found, *caveats(matrix), Statement(summary(matrix))]))


def placed_boundaries(matrix: Matrix) -> Iterator[tuple[Boundary, bool]]:
    """Each with whether its words must say where on the other axes it lies."""
    steps = Counter((b.axis, str(b.before), str(b.after), b.adapter) for b in matrix.boundaries)
    in_pairs = {pair.cell for pair in matrix.pairs}
    for b in matrix.boundaries:
        yield b, steps[b.axis, str(b.before), str(b.after), b.adapter] > 1 or not in_pairs.isdisjoint(b.cells)


def _for(adapters: Iterable[str | None]) -> str:
    names = [name for name in adapters if name is not None]
    return f" for adapter{'s' if len(names) > 1 else ''} {listed(names)}" if names else ""


def _short(axis: str) -> str:
    return axis.removeprefix("packages.")


def try_this(cause: Diagnosis | None) -> str:
    """With a space before it."""
    return f" Try this: {cause.advice}." if cause and cause.advice else ""


def told(cause: Diagnosis | None) -> str:
    """With a space before it."""
    return f" Diagnosis: {cause.text}.{try_this(cause)}" if cause else ""


def _cause(check: str, agreeing: Iterable[str], cell: Cell, cause: Diagnosis | None) -> str:
    # Where only the way of scoring is wrong, the rung names no stage.
    stage = "" if cause and cause.kind == "prompt_logprobs" else _stage(check, agreeing, cell)
    return stage + (" No known cause fits the evidence." if cause and cause.kind == "unknown" else told(cause))


def _stage(check: str, agreeing: Iterable[str], cell: Cell) -> str:
    """A rung names the stage only if every rung below it was climbed."""
    row = check_type(check)
    below = [name for name in ("tokens", *row.follows) if row.uses_weights and (name != "adapter" or cell.adapter)]
    if not row.stage or not set(below) <= set(agreeing):
        return ""
    beams = check == "generation" and cell.settings["generation"].get("num_beams", 1) > 1
    stage = "beam search" if beams else row.stage
    if not below:
        return f" The cause lies in {stage}."
    return f" {listed(f'`{name}`' for name in below)} agree{'' if below[1:] else 's'}, so the cause lies in {stage}."


def boundary_claim(boundary: Boundary, newer: Cell, *, placed: bool) -> str:
    held = [f"{_short(axis)} {value}" for axis, value in newer.axes.items() if axis != boundary.axis]
    what = CRASH_VERBS[boundary.change] if boundary.check == CRASH else f"{boundary.change} `{boundary.check}`"
    return (
        f"{_short(boundary.axis)} {short(boundary.before)} → {short(boundary.after)} {what}{_for([boundary.adapter])}"
        f"{f' (with {listed(held)})' if placed and held else ''}"
    )


def boundary_statement(boundary: Boundary, cells: dict[str, Cell], *, placed: bool = False) -> Statement:
    older, newer = (cells[name] for name in boundary.cells)
    text = "" if boundary.check == CRASH else _cause(boundary.check, boundary.agreeing, newer, boundary.cause)
    if boundary.change == "changes" and boundary.check != CRASH:
        text += " Both differ from the reference."
    if boundary.package and not boundary.exact:
        text += " What lies between the two was not measured."
    if moved := sorted(boundary.also_moved, key=lambda name: name not in newer.packages):
        names = [
            f"{name} {older.packages[name]} → {newer.packages[name]}"
            if name in older.packages and name in newer.packages
            else name
            for name in moved
        ]
        text += f" Also moved: {some(names, MOST_NAMED)}."
    elif boundary.package:
        text += " No other package moved."
    return Statement(boundary_claim(boundary, newer, placed=placed), boundary.reason, text)


def pair_statement(pair: Pair) -> Statement:
    together = " and ".join(f"{_short(axis)} {value}" for axis, value in pair.values.items())
    either = " or ".join(f"{_short(axis)} {value}" for axis, value in pair.mended_by.items())
    claim = f"{together} break `{pair.check}`{_for([pair.adapter])} only together"
    return Statement(claim, f"it agrees with either {either}")


def alike_runs(cells: Iterable[Cell], how: Callable[[Cell], object]) -> list[list[list[Cell]]]:
    """The runs that went wrong in the same way with the same adapters, each as its cells."""
    by_run: dict[tuple[object, ...], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.status != "agree":
            by_run[cell.label, cell.reference, cell.status, tuple(cell.failed_checks[:1]), how(cell)].append(cell)
    groups: dict[object, list[list[Cell]]] = defaultdict(list)
    for (_, *shared), own in by_run.items():
        groups[(*shared, *(cell.adapter for cell in own))].append(own)
    return list(groups.values())


def runs_claim(runs: list[list[Cell]]) -> str:
    cell = runs[0][0]
    name = f"The reference, {cell.label}," if cell.reference else some([own[0].label for own in runs], MOST_NAMED)
    name, adapters = f"Each of {name}" if runs[1:] else name, _for(other.adapter for other in runs[0])
    if cell.status == "differs":
        return f"{name} {'fails' if cell.reference else 'differs at'} `{cell.failed_checks[0]}`{adapters}"
    whole_run = cell.status in ("unresolvable", "skipped", "build_failed")
    return f"{name} {UNMEASURED[cell.status]}{'' if whole_run else adapters}"


def _of_runs(runs: list[list[Cell]]) -> Statement:
    cell = runs[0][0]
    more = told(cell.cause)
    if cell.status == "differs":
        check = cell.failed_checks[0]
        if not (cell.reference or cell.checks[check].adapter_is_idle):
            more = _cause(check, [name for name, f in cell.checks.items() if f.status == "agree"], cell, cell.cause)
        more = beginning(cell.checks[check].figures) + more
        for case, output in list(cell.checks[check].figures.get("own_output", {}).items())[:1]:
            more += f" From its own ids, it answers {case} with {output[:80]!r}."
    return Statement(runs_claim(runs), cell.reason, more)


def risk_statements(cells: list[Cell]) -> list[Statement]:
    """One for the risks that have one cause, whichever cases and runs show it."""
    groups: dict[object, list[tuple[Cell, Risk]]] = defaultdict(list)
    for cell in cells:
        for risk in cell.risks:
            shared = (risk.code, risk.fields.get("message")) if risk.code else risk.reason
            groups[risk.check, risk.cause and risk.cause.kind, shared, risk.case is None and cell.adapter].append(
                (cell, risk)
            )
    found = []
    for group in groups.values():
        cell, risk = group[0]
        if risk.case is None:
            found.append(Statement(f"Adapter {cell.adapter}", risk.reason, try_this(risk.cause)))
            continue
        labels = list(dict.fromkeys(name_of(cell.label, cell.reference) for cell, _ in group))
        cases = list(dict.fromkeys(str(risk.case) for _, risk in group))
        where = f"in {some(labels, MOST_NAMED)}, on case{'s' * bool(cases[1:])} {some(cases, MOST_NAMED)}"
        found.append(Statement(f"`{risk.check}` {where}", risk.reason, told(risk.cause)))
    return found


def miniature_caveat(subject: Mapping[str, Any]) -> list[str]:
    if not (small := subject.get("miniature")):
        return []
    return [
        f"This is a miniature: a small{', unquantised' * small.get('unquantised', False)} {small['architecture']} "
        "with random weights, and adapters with the real ones' configs and keys. Counts and shapes are the "
        "miniature's. It can't show faults in the real weights, accuracy, long contexts or overflow."
    ]


def caveats(matrix: Matrix) -> list[Statement]:
    cells, found = matrix.cells, miniature_caveat(matrix.subject)
    if labels := list(dict.fromkeys(cell.label for cell in cells if not cell.calibrated)):
        found.append(
            f"Uncalibrated: the reference's noise could not be measured, so {some(labels, MOST_NAMED)} "
            f"{'are' if labels[1:] else 'is'} judged by default tolerances."
        )
    interpreted = [cell for cell in cells if cell.interpreted and cell.date]
    if labels := list(dict.fromkeys(cell.label for cell in interpreted)):
        few = next(filter(None, (cell.setup.get("most_cases") for cell in interpreted)), None)
        found.append(
            f"{INTERPRETED}: {some(labels, MOST_NAMED)} ran on the CPU, in Triton's interpreter."
            + f" That is slow, so only the first {few} cases were taken." * bool(few)
        )
    tied = (cell for cell in cells if cell.status == "agree" and cell.cause)
    if labels := list(dict.fromkeys(cell.label for cell in tied)):
        found.append(
            f"Some answers of {some(labels, MOST_NAMED)} are not the reference's, but only where two tokens were "
            "almost equally likely. That is rounding, and harmless."
        )
    return list(map(Statement, found))


def summary(matrix: Matrix) -> str:
    others = [cell for cell in matrix.cells if not cell.reference]
    if not others:
        return f"The matrix holds only the reference, {matrix.reference['label']}, so nothing was compared."
    counts = Counter(cell.status for cell in others)
    tally = ", ".join(f"{counts[status]} {status}" for status in reversed(CELL_STATUSES) if counts[status])
    text = f"{counted(len(others), 'cell')} against the reference, {matrix.reference['label']}: {tally}."
    unsound = {
        cell.adapter for cell in matrix.cells if cell.status != "agree" or cell.adapter_untested or cell.conflicts
    }
    if sound := [
        name
        for name in dict.fromkeys(cell.adapter for cell in others)
        if name and name not in unsound and not matrix.missing_shards
    ]:
        text += (
            f" Adapters {listed(sound)} agree everywhere." if sound[1:] else f" Adapter {sound[0]} agrees everywhere."
        )
    if any(cell.adapter_untested for cell in others):
        text += " Where no check applies the adapter, agreement says nothing of it."
    if lacking := dict.fromkeys(name for cell in others if cell.status == "agree" for name in cell.not_measured):
        text += f" Not measured: {listed(f'`{name}`' for name in lacking)}."
    return text
