"""Tells the reader where the causes in a report are explained."""

from collections.abc import Iterable

from lora_parity.core.text import listed
from lora_parity.reports import verdict
from lora_parity.results.cells import Cell
from lora_parity.results.findings import Diagnosis

#: The manual's page that has a heading for each cause's code.
CAUSES_PAGE = "docs/reference/causes.md"


def cause_links(cells: Iterable[Cell]) -> list[str]:
    """Returns the sentence that names the causes of these cells' verdicts and remedies, or nothing if there is none."""
    codes = []
    for cell in cells:
        if cell.status == "agree":
            continue
        mended = cell.remedy.get("causes", []) if cell.remedy else []
        for cause in (cell.cause, *map(Diagnosis.from_json, mended)):
            if cause and cause.code and verdict.known_cause(cause):
                codes.append(cause.code)
    if not codes:
        return []
    anchors = [f"#{code}" for code in dict.fromkeys(codes)]
    anchors[0] = CAUSES_PAGE + anchors[0]
    subject = "the cause" if len(anchors) == 1 else "the causes"
    return [f"The manual explains {subject} at {listed(anchors)}"]
