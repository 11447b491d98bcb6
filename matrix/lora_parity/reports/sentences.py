"""The findings, as sentences that can be pasted into a bug report."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from lora_parity.reports.table import name_of
from lora_parity.results.searches import CRASH
from lora_parity.results.values import CELL_STATUSES, Boundary, Cell, Diagnosis, Matrix, Pair, Risk
from lora_parity.words import counted, listed, short, some

STAGES = {
    "tokens": "the tokenizer or chat template",
    "base": "the base model, not the adapter",
    "adapter": "how the adapter is loaded or applied",
    "greedy": "decoding",
    "generation": "how the generation settings are applied",
    "text": "turning ids into text",
    "sampling": "how tokens are drawn",
}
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


def sentences(matrix: Matrix) -> list[str]:
    cells = {cell.id: cell for cell in matrix.cells}
    steps = Counter((b.axis, str(b.before), str(b.after), b.adapter) for b in matrix.boundaries)
    found = [_pair(pair) for pair in matrix.pairs]
    in_pairs = {pair.cell for pair in matrix.pairs}
    for boundary in matrix.boundaries:
        repeated = steps[boundary.axis, str(boundary.before), str(boundary.after), boundary.adapter] > 1
        paired = not in_pairs.isdisjoint(boundary.cells)
        found.append(boundary_sentence(boundary, cells, placed=repeated or paired))
    found += _cells(matrix.cells)
    found += _caveats(matrix.cells)
    return list(dict.fromkeys([*found, summary(matrix)]))


def _for(adapters: Iterable[str | None]) -> str:
    names = [name for name in adapters if name is not None]
    return f" for adapter{'s' if len(names) > 1 else ''} {listed(names)}" if names else ""


def _short(axis: str) -> str:
    return axis.removeprefix("packages.")


def told(cause: Diagnosis | None) -> str:
    """With a space before it."""
    if cause is None:
        return ""
    return f" Diagnosis: {cause.text}." + (f" Try this: {cause.advice}." if cause.advice else "")


def _cause(check: str, agreeing: Iterable[str], cell: Cell, cause: Diagnosis | None) -> str:
    stage = _stage(check, agreeing, cell)
    return stage + (" No known cause fits the evidence." if cause and cause.kind == "unknown" else told(cause))


def _stage(check: str, agreeing: Iterable[str], cell: Cell) -> str:
    """A rung names the stage only if every rung below it was climbed."""
    if check not in STAGES:
        return ""
    ladder = list(STAGES)[: 3 if check == "sampling" else list(STAGES).index(check)]
    below = [name for name in ladder if check != "text" and (name != "adapter" or cell.adapter)]
    if not set(below) <= set(agreeing):
        return ""
    beams = check == "generation" and cell.settings["generation"].get("num_beams", 1) > 1
    stage = "beam search" if beams else STAGES[check]
    if not below:
        return f" The cause lies in {stage}."
    return f" {listed(f'`{name}`' for name in below)} agree{'' if below[1:] else 's'}, so the cause lies in {stage}."


def boundary_sentence(boundary: Boundary, cells: dict[str, Cell], *, placed: bool = False) -> str:
    older, newer = (cells[name] for name in boundary.cells)
    held = [f"{_short(axis)} {value}" for axis, value in newer.axes.items() if axis != boundary.axis]
    what = CRASH_VERBS[boundary.change] if boundary.check == CRASH else f"{boundary.change} `{boundary.check}`"
    text = (
        f"{_short(boundary.axis)} {short(boundary.before)} → {short(boundary.after)} {what}{_for([boundary.adapter])}"
        f"{f' (with {listed(held)})' if placed and held else ''}: {boundary.reason.rstrip('.')}."
    )
    if boundary.check != CRASH:
        text += _cause(boundary.check, boundary.agreeing, newer, boundary.cause)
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
    return text


def _pair(pair: Pair) -> str:
    together = " and ".join(f"{_short(axis)} {value}" for axis, value in pair.values.items())
    either = " or ".join(f"{_short(axis)} {value}" for axis, value in pair.mended_by.items())
    return f"{together} break `{pair.check}`{_for([pair.adapter])} only together: it agrees with either {either}."


def _cells(cells: list[Cell]) -> list[str]:
    """One sentence for the runs that went wrong in the same way with the same adapters."""
    by_run: dict[tuple[str, bool, str, str, Diagnosis | None], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.status != "agree":
            by_run[cell.label, cell.reference, cell.status, cell.reason, cell.cause].append(cell)
    groups: dict[object, list[list[Cell]]] = defaultdict(list)
    for (_, *how), own in by_run.items():
        groups[(*how, *(cell.adapter for cell in own), *own[0].failed_checks[:1])].append(own)
    found = []
    for runs in groups.values():
        cell = runs[0][0]
        reference, status, reason = cell.reference, cell.status, cell.reason
        name = f"The reference, {cell.label}," if reference else some([own[0].label for own in runs], MOST_NAMED)
        name = f"Each of {name}" if runs[1:] else name
        adapters = _for(other.adapter for other in runs[0])
        if status == "differs":
            check = cell.failed_checks[0]
            agreeing = [other for other, finding in cell.checks.items() if finding.status == "agree"]
            cause = (
                told(cell.cause) if reference or "no effect" in reason else _cause(check, agreeing, cell, cell.cause)
            )
            found.append(f"{name} {'fails' if reference else 'differs at'} `{check}`{adapters}: {reason}.{cause}")
            for case, output in list(cell.checks[check].figures.get("own_output", {}).items())[:1]:
                found[-1] += f" From its own ids, it answers {case} with {output[:80]!r}."
        else:
            whole_run = status in ("unresolvable", "skipped", "build_failed")
            found.append(f"{name} {UNMEASURED[status]}{'' if whole_run else adapters}: {reason.rstrip('.')}.")
            found[-1] += told(cell.cause)
    return found


def risk_sentences(cells: list[Cell]) -> list[str]:
    """One for the risks that have one cause, whichever cases and runs show it."""
    groups: dict[tuple[str, str, str], list[tuple[Cell, Risk]]] = defaultdict(list)
    for cell in cells:
        for risk in cell.risks:
            kind = risk.cause.kind if risk.cause else ""
            shared = (
                f"{cell.adapter} {risk.reason}"
                if risk.case is None
                else re.sub(r"\(.*|[\d.e-]{2,}|\d", "", risk.reason)
            )
            groups[risk.check, kind, shared].append((cell, risk))
    found = []
    for (check, _, _), group in groups.items():
        cell, risk = group[0]
        if risk.case is None:
            found.append(f"Adapter {cell.adapter}: {risk.reason}. Try this: {risk.cause and risk.cause.advice}.")
            continue
        labels = list(dict.fromkeys(name_of(cell.label, cell.reference) for cell, _ in group))
        cases = list(dict.fromkeys(str(risk.case) for _, risk in group))
        found.append(
            f"`{check}` in {some(labels, MOST_NAMED)}, on case{'s' * bool(cases[1:])} {some(cases, MOST_NAMED)}: "
            f"{risk.reason}.{told(risk.cause)}"
        )
    return found


def _caveats(cells: list[Cell]) -> list[str]:
    found = []
    if labels := list(dict.fromkeys(cell.label for cell in cells if not cell.calibrated)):
        found.append(
            f"Uncalibrated: the reference's noise could not be measured, so {some(labels, MOST_NAMED)} "
            f"{'are' if labels[1:] else 'is'} judged by default tolerances."
        )
    tied = (cell for cell in cells if cell.status == "agree" and cell.cause)
    if labels := list(dict.fromkeys(cell.label for cell in tied)):
        found.append(
            f"Some answers of {some(labels, MOST_NAMED)} are not the reference's, but only where two tokens were "
            "almost equally likely. That is rounding, and harmless."
        )
    return found


def summary(matrix: Matrix) -> str:
    others = [cell for cell in matrix.cells if not cell.reference]
    if not others:
        return f"The matrix holds only the reference, {matrix.reference['label']}, so nothing was compared."
    counts = Counter(cell.status for cell in others)
    tally = ", ".join(f"{counts[status]} {status}" for status in reversed(CELL_STATUSES) if counts[status])
    text = f"{counted(len(others), 'cell')} against the reference, {matrix.reference['label']}: {tally}."
    unsound = {cell.adapter for cell in matrix.cells if cell.status != "agree"}
    if sound := [name for name in dict.fromkeys(cell.adapter for cell in others) if name and name not in unsound]:
        text += (
            f" Adapters {listed(sound)} agree everywhere." if sound[1:] else f" Adapter {sound[0]} agrees everywhere."
        )
    if lacking := dict.fromkeys(name for cell in others if cell.status == "agree" for name in cell.not_measured):
        text += f" Not measured: {listed(f'`{name}`' for name in lacking)}."
    return text
