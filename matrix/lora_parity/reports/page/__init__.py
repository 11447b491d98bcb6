"""The web page: one file, which asks the network for nothing."""

import base64
import hashlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from lora_parity.core.checks import CHECKS
from lora_parity.core.text import printable, short
from lora_parity.reports.exports import FolderEvidence
from lora_parity.reports.findings import apart_sentence, findings, search_commands
from lora_parity.reports.sentences import risk_statements, summary
from lora_parity.reports.tables import (
    LEGEND,
    STATUS_MARKS,
    adapter_of,
    device_of,
    distance_of,
    dtype_of,
    facts,
    name_of,
)
from lora_parity.results.folder import APART
from lora_parity.results.merging import SHOWN_FIRST
from lora_parity.results.model import PACKAGES, Cell, Group, Matrix
from lora_parity.results.order import version_order
from lora_parity.results.searches import Probe, Search, SearchResult

LOG_LINES, LOG_CHARACTERS = 25, 2500
#: Kinds of cell, for one adapter, whose verdicts against each other the page holds.
MOST_KINDS = 120
NONE = "none"


class PairVerdicts:
    """What a matrix says about two of its cells against each other, without their records."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self._group = {cell: group for group in groups for cell in group.cells}

    def kind(self, cell: Cell) -> object:
        """The same for cells that stand alike to all others. None for one that has no answers to compare."""
        if cell.status not in ("agree", "differs", "inconclusive"):
            return None
        if group := self._group.get(cell.id):
            return group.cells[0]
        return cell.status, *(finding.status for finding in cell.checks.values())

    def between(self, one: Cell, other: Cell) -> tuple[str, str | None] | None:
        """The verdict with its lowest check; None if the two were not compared."""
        groups = self._group.get(one.id), self._group.get(other.id)
        if groups[0] and groups[1]:
            if groups[0] is groups[1]:
                return "agree", None
            if known := groups[0].against.get(groups[1].cells[0]) or groups[1].against.get(groups[0].cells[0]):
                return known
        for check, found in one.checks.items():
            if {found.status, other.checks.get(check, found).status} == {"agree", "differs"}:
                return "differs", check
        statuses = {one.status, other.status}
        if "agree" in statuses and "differs" not in statuses:
            return "agree" if statuses == {"agree"} else "inconclusive", None
        return None


def _coordinates(cell: Cell) -> dict[str, str]:
    """Its value on everything that can be a row or a column."""
    values = {
        "run": name_of(cell.label, cell.reference),
        "adapter": adapter_of(cell) or NONE,
        "engine": cell.engine,
        **cell.packages,
        "python": cell.settings["python"] or NONE,
        "dtype": dtype_of(cell),
        "device": device_of(cell),
        "date": (cell.date or NONE)[:10],
    }
    for axis, value in cell.axes.items():
        text = short(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        values.setdefault(axis.removeprefix(PACKAGES), text)
    return values


def overview(matrix: Matrix) -> dict[str, Any]:
    cells, checks = matrix.measurements, matrix.subject["checks"]
    places = list(map(_coordinates, cells))
    axes: dict[str, dict[str, int]] = {}
    for name in dict.fromkeys(name for place in places for name in place):
        values = list(dict.fromkeys(place.get(name, NONE) for place in places))
        if values[1:] or name in ("run", "adapter"):
            ordered = values if name == "adapter" else sorted(values, key=version_order)
            axes[name] = {value: at for at, value in enumerate(ordered)}
    shown = {id(cell) for cell in matrix.cells}
    conflicts = {cell.id for cell in matrix.cells if cell.conflicts}
    kinds, verdicts = _kinds(matrix)
    statuses = {status: at for at, status in enumerate(SHOWN_FIRST)}
    return {
        "statuses": [{"name": status, "mark": STATUS_MARKS[status]} for status in SHOWN_FIRST],
        "legend": LEGEND,
        "checks": checks,
        "axes": [{"name": name, "values": list(values)} for name, values in axes.items()],
        "cells": [
            [
                cell.id,
                statuses[cell.status],
                [values[place.get(name, NONE)] for name, values in axes.items()],
                [statuses[cell.status_at(check)] for check in checks],
                kinds.get(cell.id, -1) if id(cell) in shown else -1,
                (distance_of(cell) or [None])[0],
                int(cell.id in conflicts),
                int(cell.reference),
            ]
            for cell, place in zip(cells, places, strict=True)
        ],
        "boundaries": [[*boundary.cells, boundary.check] for boundary in matrix.boundaries],
        "verdicts": verdicts,
    }


def _kinds(matrix: Matrix) -> tuple[dict[str, int], dict[str, Any]]:
    """Each cell's kind; and under "3 5", the verdict between kinds 3 and 5."""
    pair_verdicts = PairVerdicts(matrix.groups)
    numbers: dict[object, int] = {}
    examples: dict[str | None, dict[int, Cell]] = defaultdict(dict)
    kinds = {}
    for cell in matrix.cells:
        if (kind := pair_verdicts.kind(cell)) is not None:
            kinds[cell.id] = numbers.setdefault((cell.adapter, kind), len(numbers))
            examples[cell.adapter].setdefault(kinds[cell.id], cell)
    pairs = (
        pair
        for own in examples.values()
        for pair in itertools.combinations_with_replacement(list(own.items())[:MOST_KINDS], 2)
    )
    return kinds, {f"{a} {b}": found for (a, one), (b, other) in pairs if (found := pair_verdicts.between(one, other))}


def details(matrix: Matrix, files: FolderEvidence) -> Iterator[dict[str, Any]]:
    for cell in matrix.measurements:
        yield {
            "reason": cell.reason,
            "cause": cell.cause and {"text": cell.cause.text, "advice": cell.cause.advice},
            "checks": {name: {"status": f.status, "reason": f.reason, **f.figures} for name, f in cell.checks.items()},
            "profile": cell.profile and cell.profile.to_json(),
            "outputs": [output.to_json() for output in cell.outputs],
            "risks": [f"{risk.case or 'The adapter'}: {risk.reason}" for risk in cell.risks],
            "facts": [device_of(cell), dtype_of(cell), ", ".join(cell.shims) or NONE, cell.date or NONE],
            "lock": files.path(cell, "lock") or cell.packages,
            "log": files.path(cell, "log"),
        }


def shared_files(matrix: Matrix, files: FolderEvidence) -> dict[str, Any]:
    """Each lock, and the end of each log, once."""
    found: dict[str, Any] = {}
    for cell in matrix.measurements:
        if lock := files.path(cell, "lock"):
            found[lock] = files.pins(cell)
        if (log := files.path(cell, "log")) and log not in found:
            found[log] = "\n".join(files.text(log)[-LOG_CHARACTERS:].rstrip().split("\n")[-LOG_LINES:])
    return found


HERE = Path(__file__).parent
SCRIPTS = ("common.js", "map.js", "pairs.js", "plot.js", "cell.js", "main.js")
#: Sentences that are open at first, and that the page holds at all. matrix.md has every one.
FIRST_SENTENCES, MOST_SENTENCES = 6, 300


def _json(value: Any) -> str:
    """Without a `<`, nothing in it can end its element."""
    return json.dumps(value, separators=(",", ":"), check_circular=False).replace("<", "\\u003c")


def _sentence(text: str) -> Markup:
    return Markup(re.sub(rf"`({'|'.join(CHECKS)})`", r"<code>\1</code>", str(escape(printable(text)))))


def _in_line(search: Search) -> list[Probe]:
    """`isolate` tries sets of changes, which have only the order in which it did."""
    return sorted(search.tried, key=lambda probe: probe.position or 0) if search.job == "bisect" else search.tried


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def page(matrix: Matrix, files: FolderEvidence) -> str:
    style = (HERE / "page.css").read_text("utf-8")
    script = "\n".join(['"use strict";', *((HERE / name).read_text("utf-8") for name in SCRIPTS)])
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters.update(sentence=_sentence, short=short)
    searched = isinstance(matrix, SearchResult)
    summed_up = summary(matrix)
    elsewhere = {summed_up, *map(apart_sentence, matrix.apart)}
    found = [line for line in findings(matrix) if str(line) not in elsewhere]
    return environment.from_string((HERE / "page.html").read_text("utf-8")).render(
        facts=facts(matrix),
        summary=summed_up,
        probe_marks={
            "same": STATUS_MARKS["agree"],
            "differs": STATUS_MARKS["differs"],
            "unusable": STATUS_MARKS["not_run"],
        },
        legend=LEGEND,
        first=found[:FIRST_SENTENCES],
        rest=found[FIRST_SENTENCES:MOST_SENTENCES],
        unlisted=len(found[MOST_SENTENCES:]),
        risks=[] if searched else risk_statements(matrix.cells)[:MOST_SENTENCES],
        apart=[(a.folder, apart_sentence(a)) for a in matrix.apart if a.folder.startswith(f"{APART}/")],
        redacted=matrix.redacted,
        search=matrix.search if isinstance(matrix, SearchResult) else None,
        probes=_in_line(matrix.search) if isinstance(matrix, SearchResult) else [],
        commands=search_commands(matrix) if isinstance(matrix, SearchResult) else [],
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(script)}",
        style=Markup(style),
        script=Markup(script),
        overview=Markup(_json(overview(matrix))),
        details=Markup("\n".join(map(_json, details(matrix, files)))),
        files=Markup(_json(shared_files(matrix, files))),
    )
