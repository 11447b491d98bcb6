"""Results for other programs: a badge, JUnit XML, CSV, and pip's constraints files."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from xml.etree import ElementTree

from lora_parity.core.text import printable
from lora_parity.reports.findings import cell_name, gaps
from lora_parity.reports.sentences import told
from lora_parity.reports.tables import (
    adapter_of,
    circumstances,
    device_of,
    distance_of,
    dtype_of,
    facts,
    heading,
    model_name,
    name_of,
)
from lora_parity.results.folder import evidence_files, pins_in
from lora_parity.results.model import FAILURES, Cell, Matrix

LABEL = "LoRA parity"
#: Pixels. The text is fitted to the width that these give, whichever font there is.
CHARACTER, MARGIN = 6.4, 7


def badge(matrix: Matrix) -> str:
    cells = [cell for cell in matrix.cells if not cell.reference]
    agreeing = sum(cell.status == "agree" and not cell.conflicts for cell in cells)
    words = f"{agreeing} of {len(cells)} agree" if cells else "nothing compared"
    words += ", incomplete" * bool(cells and matrix.incomplete)
    wrong = any(cell.status in ("differs", "crashed", "timeout") for cell in matrix.cells)
    colour = "#b42318" if wrong else "#1a7f37" if agreeing == len(cells) and not matrix.incomplete else "#8a6100"
    left, right = (round(CHARACTER * len(text)) + 2 * MARGIN for text in (LABEL, words))
    return f"""<svg xmlns="http://www.w3.org/2000/svg" width="{left + right}" height="20" role="img">
  <title>{LABEL}: {words}. {escape(printable(heading(matrix)))}</title>
  <rect width="{left + right}" height="20" rx="3" fill="{colour}"/>
  <path d="M3 0H{left}V20H3a3 3 0 0 1-3-3V3a3 3 0 0 1 3-3z" fill="#444"/>
  <g fill="#fff" font-family="Verdana,DejaVu Sans,sans-serif" font-size="11">
    <text x="{MARGIN}" y="14" textLength="{left - 2 * MARGIN}">{LABEL}</text>
    <text x="{left + MARGIN}" y="14" textLength="{right - 2 * MARGIN}">{words}</text>
  </g>
</svg>
"""


def _kind(cell: Cell) -> str | None:
    if cell.status == "differs" or cell.conflicts:
        return "failure"
    return None if cell.status == "agree" else "error" if cell.status in FAILURES else "skipped"


def junit_report(matrix: Matrix) -> str:
    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {name: printable(str(text)) for name, text in attributes.items()})

    counts = Counter(map(_kind, matrix.cells))
    totals = {
        "failures": counts["failure"] + len(gaps(matrix)),
        "errors": counts["error"],
        "skipped": counts["skipped"],
    }
    root = ElementTree.Element("testsuites")
    suite = add(root, "testsuite", name="lora-parity", tests=len(matrix.cells) + len(gaps(matrix)), **totals)
    properties = add(suite, "properties")
    for name, value in facts(matrix).items():
        add(properties, "property", name=name, value=value)
    for cell in matrix.cells:
        test = add(
            suite, "testcase", classname=name_of(cell.label, cell.reference), name=adapter_of(cell) or "no adapter"
        )
        if kind := _kind(cell):
            conflict = "".join(f" Another measurement has the status {other.status}." for other in cell.conflicts)
            outcome = add(test, kind, type=cell.status, message=cell.reason)
            outcome.text = printable(f"{cell.id}: {cell.reason}.{told(cell.cause)}{conflict}")
    for gap in gaps(matrix):
        add(add(suite, "testcase", classname="results", name="complete"), "failure", type="incomplete", message=gap)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _text(value: object) -> str:
    """A spreadsheet takes text that starts with one of these signs for a formula."""
    text = "" if value is None else printable(value if isinstance(value, str) else str(value))
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text


def csv_report(matrix: Matrix) -> str:
    cells, checks = matrix.measurements, matrix.subject["checks"]
    packages = list(dict.fromkeys(name for cell in cells for name in cell.packages))
    axes = list(dict.fromkeys(axis for cell in cells for axis in cell.axes if "." in axis))
    columns = list(dict.fromkeys([*(f"packages.{name}" for name in packages), *axes]))
    conflicts = {cell.id for cell in matrix.cells if cell.conflicts}
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_ALL, lineterminator="\n")
    head = ["id", "run", "engine", "adapter", "reference", "status", "conflict", "reason", "cause"]
    tail = ["python", "model", "commit", "device", "dtype", "shims", "date", "tool"]
    writer.writerow(map(_text, [*head, *(f"checks.{name}" for name in checks), "mean_abs", "max_abs", *columns, *tail]))
    for cell in cells:
        model = cell.sources.get("model", matrix.subject["model"])
        values = cell.axes | {f"packages.{name}": version for name, version in cell.packages.items()}
        row = [
            *(cell.id, cell.label, cell.engine, adapter_of(cell), cell.reference, cell.status, cell.id in conflicts),
            *(cell.reason, cell.cause and cell.cause.kind),
            *(cell.checks[name].status for name in checks),
            *(distance_of(cell) or (None, None)),
            *map(values.get, columns),
            *(cell.settings["python"], model_name(model), model.get("revision"), device_of(cell), dtype_of(cell)),
            *(" ".join(cell.shims), cell.date, matrix.tool),
        ]
        writer.writerow(map(_text, row))
    return output.getvalue()


class FolderEvidence:
    """The locks and logs of a result folder, where it has them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._present = evidence_files(folder)
        self._pins: dict[str, dict[str, str]] = {}

    def path(self, cell: Cell, kind: str) -> str | None:
        return cell.evidence[kind] if cell.evidence.get(kind) in self._present else None

    def text(self, path: str) -> str:
        return (self._folder / path).read_text("utf-8", "replace")

    def pins(self, cell: Cell) -> dict[str, str]:
        """Without its lock, only the main packages."""
        if (path := self.path(cell, "lock")) is None:
            return pins_in("\n".join(f"{name}=={version}" for name, version in cell.packages.items()))
        if path not in self._pins:
            self._pins[path] = pins_in(self.text(path))
        return self._pins[path]


def requirement_lines(pins: Mapping[str, str]) -> str:
    """A package whose address was scrubbed is left for the reader to supply."""

    def line(name: str, value: str) -> str:
        if value[0].isdigit():
            return f"{name}=={value}\n"
        return f"{name} @ {value}\n" if re.match(r"(git\+)?https://", value) else f"# Also: {name} @ {value}\n"

    return "".join(line(name, value) for name, value in pins.items())


def constraints(matrix: Matrix, files: FolderEvidence) -> Iterator[tuple[str, str]]:
    """Each file's name and text."""
    lines: dict[str | None, str] = {None: ""}
    headings: dict[object, str] = {}
    for cell in matrix.cells:
        if cell.status == "agree" and not cell.conflicts and cell.lock:
            lock = files.path(cell, "lock")
            if lock is None or lock not in lines:
                lines[lock] = requirement_lines(files.pins(cell))
            if (key := circumstances(cell)) not in headings:
                headings[key] = heading(matrix, [cell])
            notes = [
                f"These packages agree with the reference: {cell_name(cell)}, on Python {cell.settings['python']}.",
                f"{headings[key]}.",
                "Use them with: pip install --constraint THIS_FILE ...",
            ]
            yield f"{cell.id}.txt", "".join(f"# {printable(note)}\n" for note in notes) + lines[lock]
