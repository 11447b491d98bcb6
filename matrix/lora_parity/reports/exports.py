"""Writes results for other programs: a badge, JUnit XML, CSV, and pip's constraints files."""

import csv
import io
from collections import Counter
from collections.abc import Hashable, Iterator
from html import escape
from xml.etree import ElementTree

from lora_parity.core.text import printable
from lora_parity.reports import verdict
from lora_parity.reports.findings import gaps
from lora_parity.reports.locks import FolderEvidence, requirement_lines
from lora_parity.reports.needs import agrees_with_flags, cell_sentences, needs_text, unmeasured_text
from lora_parity.reports.subjects import model_name
from lora_parity.reports.tables import (
    adapter_of,
    cell_name,
    circumstances,
    device_of,
    distance_of,
    dtype_of,
    facts,
    heading,
    name_of,
)
from lora_parity.results.cells import FAILURES, Cell
from lora_parity.results.model import PACKAGES, Matrix

BADGE_LABEL = "LoRA parity"
#: These are in pixels. The text is fitted to the width that they give, whichever font there is.
CHARACTER_WIDTH = 6.4
MARGIN = 7
RED = "#b42318"
GREEN = "#1a7f37"
AMBER = "#8a6100"
BLUE = "#0b5cad"

#: A spreadsheet takes text that starts with one of these signs for a formula.
FORMULA_SIGNS = ("=", "+", "-", "@")
FIRST_COLUMNS = ("id", "run", "engine", "adapter", "reference", "status", "conflict", "reason", "cause")
LAST_COLUMNS = ("python", "model", "commit", "device", "dtype", "shims", "date", "tool")
#: Each of these columns follows those, if some cell has a text for it.
COMMAND_COLUMNS = {"needs": needs_text, "command_not_measured": unmeasured_text}


def badge(matrix: Matrix) -> str:
    """Returns an SVG badge that says how many cells agree."""
    words, colour = _badge_message(matrix)
    left = _badge_width(BADGE_LABEL)
    right = _badge_width(words)
    title = " ".join([*cell_sentences(matrix.cells), heading(matrix)])
    return f"""<svg xmlns="http://www.w3.org/2000/svg" width="{left + right}" height="20" role="img">
  <title>{BADGE_LABEL}: {words}. {escape(printable(title))}</title>
  <rect width="{left + right}" height="20" rx="3" fill="{colour}"/>
  <path d="M3 0H{left}V20H3a3 3 0 0 1-3-3V3a3 3 0 0 1 3-3z" fill="#444"/>
  <g fill="#fff" font-family="Verdana,DejaVu Sans,sans-serif" font-size="11">
    <text x="{MARGIN}" y="14" textLength="{left - 2 * MARGIN}">{BADGE_LABEL}</text>
    <text x="{left + MARGIN}" y="14" textLength="{right - 2 * MARGIN}">{words}</text>
  </g>
</svg>
"""


def _badge_width(text: str) -> int:
    return round(CHARACTER_WIDTH * len(text)) + 2 * MARGIN


def _badge_message(matrix: Matrix) -> tuple[str, str]:
    """Returns the words on the badge's right half, and its colour."""
    compared = [cell for cell in matrix.cells if not cell.reference]
    agreeing = [cell for cell in compared if cell.status == "agree" and not cell.conflicts]
    with_flags = sum(map(agrees_with_flags, agreeing))
    words = f"{len(agreeing)} of {len(compared)} agree"
    if with_flags:
        words += f", {with_flags} with flags"
    if partly_measured := sum(1 for cell in agreeing if unmeasured_text(cell)):
        words += f", {partly_measured} partly measured"
    if not compared:
        words = "nothing compared"
    elif matrix.incomplete:
        words += ", incomplete"
    if any(cell.status in ("differs", "crashed", "timeout") for cell in matrix.cells):
        return words, RED
    if len(agreeing) == len(compared) and not matrix.incomplete:
        return words, BLUE if with_flags else GREEN
    return words, AMBER


def junit_report(matrix: Matrix) -> str:
    """Returns JUnit XML with a test for each cell, and a failed one for each way in which results are incomplete."""
    result_gaps = gaps(matrix)
    tags = [_junit_tag(cell) for cell in matrix.cells]
    counts = Counter(tags)
    root = ElementTree.Element("testsuites")
    suite = _add_element(
        root,
        "testsuite",
        name="lora-parity",
        tests=len(matrix.cells) + len(result_gaps),
        failures=counts["failure"] + len(result_gaps),
        errors=counts["error"],
        skipped=counts["skipped"],
    )
    properties = _add_element(suite, "properties")
    for name, value in facts(matrix).items():
        _add_element(properties, "property", name=name, value=value)
    for cell, tag in zip(matrix.cells, tags, strict=True):
        run = name_of(cell.label, cell.reference)
        test = _add_element(suite, "testcase", classname=run, name=adapter_of(cell) or "no adapter")
        if tag:
            outcome = _add_element(test, tag, type=cell.status, message=cell.reason)
            outcome.text = _junit_text(cell)
        if sentences := cell_sentences([cell]):
            _add_element(test, "system-out").text = printable(" ".join(sentences))
    for gap in result_gaps:
        test = _add_element(suite, "testcase", classname="results", name="complete")
        _add_element(test, "failure", type="incomplete", message=gap)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_element(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    texts = {name: printable(str(value)) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, texts)


def _junit_tag(cell: Cell) -> str | None:
    """Returns the element by which JUnit says that the cell's test did not pass, or None if it did."""
    if cell.status == "differs" or cell.conflicts:
        return "failure"
    if cell.status == "agree":
        return None
    return "error" if cell.status in FAILURES else "skipped"


def _junit_text(cell: Cell) -> str:
    text = f"{cell.id}: {verdict.as_paragraph(cell)}"
    for other in cell.conflicts:
        text += f" Another measurement has the status {other.status}."
    return printable(text)


def csv_report(matrix: Matrix) -> str:
    """Returns CSV with a row for each measurement of each cell."""
    measurements = matrix.measurements
    checks = matrix.subject["checks"]
    axes = _axis_columns(measurements)
    conflicting_ids = {cell.id for cell in matrix.cells if cell.conflicts}
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
    check_columns = [f"checks.{check}" for check in checks]
    command_columns = {name: text_of for name, text_of in COMMAND_COLUMNS.items() if any(map(text_of, measurements))}
    headers = [*FIRST_COLUMNS, *check_columns, "mean_abs", "max_abs", *axes, *LAST_COLUMNS, *command_columns]
    writer.writerow(map(_csv_text, headers))
    for cell in measurements:
        model = cell.sources.get("model", matrix.subject["model"])
        versions = {PACKAGES + name: version for name, version in cell.packages.items()}
        axis_values = cell.axes | versions
        row: list[object] = [cell.id, cell.label, cell.engine, adapter_of(cell), cell.reference, cell.status]
        row += [cell.id in conflicting_ids, cell.reason, cell.cause.kind if cell.cause else None]
        row += [cell.checks[check].status for check in checks]
        row += distance_of(cell) or (None, None)
        row += map(axis_values.get, axes)
        row += [cell.settings["python"], model_name(model), model.get("revision"), device_of(cell), dtype_of(cell)]
        row += [" ".join(cell.shims), cell.date, matrix.tool]
        row += [text_of(cell) for text_of in command_columns.values()]
        writer.writerow(map(_csv_text, row))
    return output.getvalue()


def _axis_columns(cells: list[Cell]) -> list[str]:
    """Returns a column's name for each main package, and then for each axis with a dotted name, such as `env.X`."""
    packages: dict[str, object] = {}
    axes: dict[str, object] = {}
    for cell in cells:
        packages.update(cell.packages)
        axes.update(cell.axes)
    columns = [PACKAGES + name for name in packages]
    columns += [axis for axis in axes if "." in axis]
    return list(dict.fromkeys(columns))


def _csv_text(value: object) -> str:
    """Returns a value as text that a spreadsheet won't take for a formula."""
    if value is None:
        return ""
    text = printable(str(value))
    return f"'{text}" if text.lstrip().startswith(FORMULA_SIGNS) else text


def constraints(matrix: Matrix, evidence: FolderEvidence) -> Iterator[tuple[str, str]]:
    """Yields the name and text of a constraints file for each cell that agrees."""
    # Thousands of cells can share a lock and a heading, so each is made once.
    requirements_by_lock: dict[str | None, str] = {}
    headings: dict[Hashable, str] = {}
    for cell in matrix.cells:
        if cell.status != "agree" or cell.conflicts or not cell.lock:
            continue
        lock = evidence.path(cell, "lock")
        if lock is None or lock not in requirements_by_lock:
            requirements_by_lock[lock] = requirement_lines(evidence.pins(cell))
        how_measured = circumstances(cell)
        if how_measured not in headings:
            headings[how_measured] = heading(matrix, [cell])
        notes = [
            f"These packages agree with the reference: {cell_name(cell)}, on Python {cell.settings['python']}.",
            *cell_sentences([cell]),
            f"{headings[how_measured]}.",
            "Use them with: pip install --constraint THIS_FILE ...",
        ]
        comments = "".join(f"# {printable(note)}\n" for note in notes)
        yield f"{cell.id}.txt", comments + requirements_by_lock[lock]
