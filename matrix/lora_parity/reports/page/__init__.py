"""Makes the web page: one file, which asks the network for nothing."""

import base64
import hashlib
import json
import re
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from lora_parity.core.checks import CHECKS
from lora_parity.core.text import printable, short
from lora_parity.reports.findings import apart_sentence, main_findings
from lora_parity.reports.locks import FolderEvidence
from lora_parity.reports.needs import NEEDS_MARK, WITH_FLAGS, agrees_with_flags
from lora_parity.reports.page.data import details, overview, shared_files
from lora_parity.reports.page.pairs import PairVerdicts
from lora_parity.reports.risks import risk_statements
from lora_parity.reports.searches import search_commands
from lora_parity.reports.sentences import statements_without_summary, summary
from lora_parity.reports.tables import LEGEND, STATUS_MARKS, facts
from lora_parity.results.folder import APART
from lora_parity.results.model import Matrix
from lora_parity.results.searches import SearchResult

HERE = Path(__file__).parent
SCRIPTS = ("common.js", "map.js", "pairs.js", "plot.js", "cell.js", "main.js")
#: So many statements are open at first.
FIRST_STATEMENTS = 6
#: The page holds so many statements at all. matrix.md has every one.
MOST_STATEMENTS = 300
PROBE_MARKS = {"same": STATUS_MARKS["agree"], "differs": STATUS_MARKS["differs"], "unusable": STATUS_MARKS["not_run"]}


def page(matrix: Matrix, evidence: FolderEvidence) -> str:
    """Returns the HTML of the matrix's page, with its style, scripts and data inside."""
    style = _read("page.css")
    script = "\n".join(['"use strict";', *map(_read, SCRIPTS)])
    # The summary heads the page, and results that were kept apart get links, so neither is among these.
    statements = main_findings(matrix, statements_without_summary)
    linked_apart = [apart for apart in matrix.apart if apart.folder.startswith(f"{APART}/")]
    template = _environment().from_string(_read("page.html"))
    return template.render(
        facts=facts(matrix),
        summary=summary(matrix),
        legend=_legend(matrix),
        first=statements[:FIRST_STATEMENTS],
        rest=statements[FIRST_STATEMENTS:MOST_STATEMENTS],
        unlisted=len(statements[MOST_STATEMENTS:]),
        apart=[(apart.folder, apart_sentence(apart)) for apart in linked_apart],
        redacted=matrix.redacted,
        **_search_or_risks(matrix),
        policy=f"default-src 'none'; img-src data:; style-src {_policy_hash(style)}; script-src {_policy_hash(script)}",
        style=Markup(style),
        script=Markup(script),
        overview=Markup(_inline_json(overview(matrix, PairVerdicts(matrix.groups)))),
        details=Markup("\n".join(map(_inline_json, details(matrix, evidence)))),
        files=Markup(_inline_json(shared_files(matrix, evidence))),
    )


def _legend(matrix: Matrix) -> dict[str, str]:
    """Returns the meaning of each sign in the map."""
    if not any(map(agrees_with_flags, matrix.measurements)):
        return LEGEND
    tick = STATUS_MARKS["agree"]
    return {tick: LEGEND[tick], tick + NEEDS_MARK: f"agrees {WITH_FLAGS}"} | LEGEND


def _search_or_risks(matrix: Matrix) -> dict[str, object]:
    """Returns the template's values that depend on the job: a search shows its probes, and a matrix its risks."""
    if not isinstance(matrix, SearchResult):
        return {"search": None, "risks": risk_statements(matrix.cells)[:MOST_STATEMENTS]}
    probes = matrix.search.tried
    # A bisection's probes lie on a line. `isolate` tries sets of changes, which have only the order in which it did.
    if matrix.search.job == "bisect":
        probes = sorted(probes, key=lambda probe: probe.position or 0)
    return {
        "search": matrix.search,
        "risks": [],
        "probes": probes,
        "probe_marks": PROBE_MARKS,
        "commands": search_commands(matrix),
    }


def _read(name: str) -> str:
    return (HERE / name).read_text("utf-8")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_unless_markup,
    )
    environment.filters.update(sentence=_sentence_html, short=short)
    return environment


def _printable_unless_markup(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


def _sentence_html(text: str) -> Markup:
    """Returns text as HTML. As in Markdown, a check's name in backticks is the only markup let through."""
    html = str(escape(printable(text)))
    return Markup(re.sub(rf"`({'|'.join(CHECKS)})`", r"<code>\1</code>", html))


def _inline_json(value: object) -> str:
    """Returns JSON without any `<`, so that nothing in it can end the element that holds it."""
    return json.dumps(value, separators=(",", ":"), check_circular=False).replace("<", "\\u003c")


def _policy_hash(text: str) -> str:
    """Returns the hash by which a content security policy allows this inline style or script."""
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
