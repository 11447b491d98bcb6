"""Lays out the sections of what `explain` prints. A section with nothing to show is the empty string."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from lora_parity.core.checks import check_type
from lora_parity.core.text import printable, some
from lora_parity.reports import swaps, verdict
from lora_parity.reports.explanation import SideBySide
from lora_parity.reports.needs import notes_on_cell
from lora_parity.reports.places import depth_lines, module_lines, place_sentence
from lora_parity.reports.statement import printable_lines
from lora_parity.reports.tables import grid, name_of
from lora_parity.reports.worst_cases import CaseView, WorstCase
from lora_parity.results.cells import Cell
from lora_parity.results.findings import Diagnosis

MOST_PACKAGES = 12
MOST_WARNINGS = 10
#: The widths of the ladder's first two columns.
CHECK_WIDTH = 11
STATUS_WIDTH = 14
#: Where a tolerance comes from. Any other was measured.
TOLERANCE_SOURCES = {"spread": "from the reference's spread", "default": "uncalibrated", "spec": "from the spec"}


def section(title: str, lines: list[str]) -> str:
    """Returns the lines, indented under their title."""
    if not lines:
        return ""
    indented = [f"  {line}" for line in lines]
    return printable_lines([f"{title}:", *indented])


def verdict_lines(cell: Cell, reference_label: str) -> list[str]:
    """Returns the lines that name the cell, and give its status, reason, cause and advice."""
    title = name_of(cell.label, cell.reference)
    if cell.adapter and any(check_type(check).can_see_adapter for check in cell.checks):
        title += f" with adapter {cell.adapter}"
    if not cell.reference:
        title += f", against {reference_label}"
    return [title, verdict.status_and_reason(cell), *_cause_lines(cell.cause)]


def _cause_lines(cause: Diagnosis | None) -> list[str]:
    return [f"{label}: {text}" for label, text in verdict.labelled_cause(cause)]


def server_command(cell: Cell) -> str:
    """Returns the section that has the cell's needs, its command and its remedy."""
    lines = []
    for note in notes_on_cell(cell):
        lines.append(note.words)
        if note.line:
            lines.append(f"  {note.line}")
    return printable_lines(lines)


def ladder(cell: Cell) -> str:
    """Returns the section that has each check with its status, reason, cause and figures."""
    lines = []
    for check, finding in cell.checks.items():
        details = []
        if finding.reason:
            details.append(finding.reason)
        if finding.cause and finding.cause.text:
            details.append(f"→ {finding.cause.text}")
        details += _figure_lines(finding.figures)
        margin = f"{check:<{CHECK_WIDTH}}{finding.status:<{STATUS_WIDTH}}"
        for detail in details or [""]:
            lines.append((margin + detail).rstrip())
            margin = "".ljust(CHECK_WIDTH + STATUS_WIDTH)
    return section("The ladder (intervals are 99%, over cases)", lines)


def _figure_lines(figures: Mapping[str, Any]) -> list[str]:
    """Returns a line for each group of figures that a check's finding has."""
    lines = []
    if figures.get("tokens") and "tolerance" in figures:
        tolerance = figures["tolerance"]
        source = TOLERANCE_SOURCES.get(tolerance["source"], "measured")
        mean = _estimate(figures, "mean_abs", ".2g")
        lines.append(
            f"Δ mean {mean}, max {figures['max_abs']:.2g}, over {figures['tokens']} tokens; "
            f"tolerance {tolerance['mean_abs']:.2g} / {tolerance['max_abs']:.2g}, {source}"
        )
    if "top1" in figures:
        lines.append(f"same top token {_estimate(figures, 'top1', '.1%')}, KL {_estimate(figures, 'kl', '.2g')}")
    if "slope" in figures:
        slope = _estimate(figures, "slope", ".2f")
        healthy = " to ".join(f"{end:.2f}" for end in figures["slope_band"])
        lines.append(f"slope {slope}, healthy from {healthy}; effect {figures['effect']:.2g}")
    if "swaps" in figures:
        lines += swaps.figure_lines(figures)
    elif figures.get("ways"):
        ways = [way.upper() if way in figures["failed_ways"] else way for way in figures["ways"]]
        lines.append(", ".join(ways))
    if "draws" in figures:
        lines.append(f"{figures['draws']} draws at each of {figures['places']} places, p = {figures['p_value']:.2g}")
    if "match_rate" in figures:
        lines.append(f"{figures['match_rate']:.1%} of {figures['cases']} answers match ({figures['match']})")
    if "accuracy" in figures:
        accuracies = f"{figures['accuracy']:.1%} against {figures['reference_accuracy']:.1%}"
        change = _estimate(figures, "accuracy_change", "+.1%")
        lines.append(f"accuracy {accuracies}, change {change}, p = {figures['p_value']:.2g}")
    return lines


def _estimate(figures: Mapping[str, Any], name: str, number_format: str) -> str:
    """Returns one figure, with its interval in brackets if it has one."""
    text = format(figures[name], number_format)
    if interval := figures.get(f"{name}_interval"):
        low, high = interval
        text += f" ({low:{number_format}} to {high:{number_format}})"
    return text


def places(cell: Cell) -> list[str]:
    """Returns the sections that say in which modules, and at which depth, each check goes wrong."""
    sections = []
    for finding in cell.checks.values():
        sections.append(section("The adapter's modules, each scored alone", module_lines(finding.figures)))
        lines = depth_lines(finding.figures)
        if place := place_sentence(finding.figures):
            lines.append(place)
        sections.append(section("Each block's relative error on the worst case (* is more than rounding)", lines))
    return sections


def worst_case(worst: WorstCase) -> str:
    """Returns the section that shows both sides of a case where they part, with their likeliest tokens there."""
    name_width = max(len(side.name) for side in worst.sides)
    excerpts = [f"{side.name:<{name_width}}  {_excerpt(side)}" for side in worst.sides]
    text = section(f"`{worst.check}`, {worst.case}, at position {worst.position}", excerpts)
    columns = []
    for side in worst.sides:
        columns.append([f"{logprob:7.3f} {token!r}" for token, logprob in side.top])
    if not any(columns):
        return text
    headers = [f"top tokens, {side.name}" for side in worst.sides]
    table = grid(headers, itertools.zip_longest(*columns, fillvalue=""), "plain")
    indented = [f"    {line}" for line in table.splitlines()]
    return "\n".join([text, *indented])


def _excerpt(side: CaseView) -> str:
    token = "(ends)" if side.token is None else side.token
    text = f"{side.before}[[{token}]]{side.after}"
    if side.logprob is not None:
        text += f"   ({side.logprob:.3f})"
    return text


def risks(cell: Cell) -> str:
    """Returns the section that has the cell's latent risks."""
    lines = []
    for risk in cell.risks:
        if risk.case is not None:
            lines.append(f"{risk.check}, on {risk.case}: {risk.reason}")
            lines += [f"  {line}" for line in _cause_lines(risk.cause)]
        elif risk.cause:
            lines.append(f"{risk.reason}; {risk.cause.advice}")
        else:
            lines.append(risk.reason)
    return section("Latent risks", lines)


def images(rows: Sequence[SideBySide]) -> str:
    """Returns the table of what each side has made of some cases' images."""
    return _side_by_side_table("images of", rows)


def differences(
    settings: Sequence[SideBySide], packages: Sequence[SideBySide], warnings: Mapping[str, list[str]]
) -> list[str]:
    """Returns the sections on how a cell's settings, packages and warnings differ from the reference's."""
    on_both_sides = [row for row in packages if row["reference"] and row["cell"]]
    only_in_reference = [row["name"] for row in packages if not row["cell"]]
    only_in_cell = [row["name"] for row in packages if not row["reference"]]
    return [
        _side_by_side_table("setting", settings),
        _side_by_side_table("package", on_both_sides),
        *_only_on_one_side("the reference", only_in_reference, warnings["reference"]),
        *_only_on_one_side("this run", only_in_cell, warnings["cell"]),
    ]


def _side_by_side_table(title: str, rows: Sequence[SideBySide]) -> str:
    if not rows:
        return ""
    texts = [[row["name"], _value_text(row["reference"]), _value_text(row["cell"])] for row in rows]
    return grid([title, "reference", "this run"], texts)


def _value_text(value: object) -> str:
    return "-" if value is None else str(value)


def _only_on_one_side(side: str, packages: list[str], warnings: list[str]) -> list[str]:
    sections = []
    if packages:
        sections.append(printable(f"Packages only in {side}: {some(packages, MOST_PACKAGES)}."))
    lines = warnings[:MOST_WARNINGS]
    if len(warnings) > MOST_WARNINGS:
        lines.append(f"and {len(warnings) - MOST_WARNINGS} more")
    sections.append(section(f"Warnings that only {side} gave", lines))
    return sections
