"""The web page: one file, which asks the network for nothing."""

from __future__ import annotations

import base64
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from lora_parity.ladder import LADDER
from lora_parity.reports.facts import facts
from lora_parity.reports.findings import apart_sentence, findings
from lora_parity.reports.locks import Files
from lora_parity.reports.marks import LEGEND, MARKS
from lora_parity.reports.page.data import details, overview, shared_files
from lora_parity.reports.searches import search_commands
from lora_parity.reports.sentences import risk_sentences, summary
from lora_parity.results.folder import APART
from lora_parity.results.searches import Probe, Search, SearchResult
from lora_parity.results.values import Matrix
from lora_parity.words import printable, short

HERE = Path(__file__).parent
SCRIPTS = ("common.js", "map.js", "pairs.js", "plot.js", "cell.js", "main.js")
#: Sentences that are open at first, and that the page holds at all. matrix.md has every one.
FIRST_SENTENCES, MOST_SENTENCES = 6, 300


def _json(value: Any) -> str:
    """Without a `<`, nothing in it can end its element."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _sentence(text: str) -> Markup:
    return Markup(re.sub(rf"`({'|'.join(LADDER)})`", r"<code>\1</code>", str(escape(printable(text)))))


def _parts(text: str) -> tuple[str, str, str]:
    """A finding's claim, the rest of its first sentence, and the sentences that can be folded away."""
    first, *more = re.split(r"(?<=\.) (?=[A-Z`])", text, maxsplit=1)
    what, colon, how = first.partition(": ")
    return (what + colon, how, "".join(more)) if colon else ("", first, "".join(more))


def _in_line(search: Search) -> list[Probe]:
    """`isolate` tries sets of changes, which have only the order in which it did."""
    return sorted(search.tried, key=lambda probe: probe.position or 0) if search.job == "bisect" else search.tried


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def page(matrix: Matrix, files: Files) -> str:
    style = (HERE / "page.css").read_text("utf-8")
    script = "\n".join(['"use strict";', *((HERE / name).read_text("utf-8") for name in SCRIPTS)])
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters.update(sentence=_sentence, parts=_parts, short=short)
    searched = isinstance(matrix, SearchResult)
    elsewhere = {summary(matrix), *map(apart_sentence, matrix.apart)}
    found = [line for line in findings(matrix) if line not in elsewhere]
    return environment.from_string((HERE / "page.html").read_text("utf-8")).render(
        facts=facts(matrix),
        summary=summary(matrix),
        probe_marks={"same": MARKS["agree"], "differs": MARKS["differs"], "unusable": MARKS["not_run"]},
        legend=LEGEND,
        first=found[:FIRST_SENTENCES],
        rest=found[FIRST_SENTENCES:MOST_SENTENCES],
        unlisted=len(found[MOST_SENTENCES:]),
        risks=[] if searched else risk_sentences(matrix.cells)[:MOST_SENTENCES],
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
