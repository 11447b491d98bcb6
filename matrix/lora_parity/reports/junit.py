"""JUnit XML: one suite, with a test for each cell."""

from __future__ import annotations

from collections import Counter
from xml.etree import ElementTree

from lora_parity.reports.facts import facts
from lora_parity.reports.sentences import told
from lora_parity.reports.table import name_of
from lora_parity.results.values import FAILURES, Cell, Matrix
from lora_parity.words import printable


def _kind(cell: Cell) -> str | None:
    if cell.status == "differs" or cell.conflicts:
        return "failure"
    return None if cell.status == "agree" else "error" if cell.status in FAILURES else "skipped"


def junit_report(matrix: Matrix) -> str:
    def add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
        return ElementTree.SubElement(parent, tag, {name: printable(str(text)) for name, text in attributes.items()})

    counts = Counter(map(_kind, matrix.cells))
    totals = {"failures": counts["failure"], "errors": counts["error"], "skipped": counts["skipped"]}
    root = ElementTree.Element("testsuites")
    suite = add(root, "testsuite", name="lora-parity", tests=len(matrix.cells), **totals)
    properties = add(suite, "properties")
    for name, value in facts(matrix).items():
        add(properties, "property", name=name, value=value)
    for cell in matrix.cells:
        test = add(suite, "testcase", classname=name_of(cell.label, cell.reference), name=cell.adapter or "no adapter")
        if kind := _kind(cell):
            conflict = "".join(f" Another measurement has the status {other.status}." for other in cell.conflicts)
            outcome = add(test, kind, type=cell.status, message=cell.reason)
            outcome.text = printable(f"{cell.id}: {cell.reason}.{told(cell.cause)}{conflict}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
