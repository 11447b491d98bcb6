"""Lays out what the commands print. A matrix's findings are brief here, since `explain` and matrix.md have the rest.

Most functions take the document that the API returns for their command, which `--json` prints as it is.
"""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lora_parity.core.text import counted, gigabytes, listed, printable
from lora_parity.reports import evidence_text
from lora_parity.reports.cause_links import cause_links
from lora_parity.reports.findings import findings
from lora_parity.reports.kernels import plan_notes
from lora_parity.reports.needs import footnotes
from lora_parity.reports.quantisation import cost_tables
from lora_parity.reports.searches import search_commands, search_tables
from lora_parity.reports.sentences import brief_statements
from lora_parity.reports.statement import printable_lines
from lora_parity.reports.subjects import subject_notes
from lora_parity.reports.tables import SHOWN_PACKAGES, cell_table, grid, heading, name_of
from lora_parity.reports.worst_cases import WorstCase
from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix
from lora_parity.results.scrubbing import server_name, with_text_changed
from lora_parity.results.searches import SearchResult

#: A longer table doesn't fit a terminal's memory. The written reports have all cells.
MOST_CELLS = 1000
PLANNED_SETTINGS = ("python", "dtype", "cuda")


def terminal_report(matrix: Matrix, servers: Sequence[str] = ()) -> str:
    """Returns a matrix's table and findings. Results hold no server's address, but those given here are shown."""
    for url in servers:
        show_address = operator.methodcaller("replace", server_name(url), url)
        matrix = with_text_changed(matrix, show_address)
    bullets = printable_lines(f"- {statement}" for statement in findings(matrix, brief_statements))
    parts = [printable(heading(matrix))]
    if isinstance(matrix, SearchResult):
        parts += search_tables(matrix)
        parts.append(bullets)
        for introduction, command in search_commands(matrix):
            parts.append(printable_lines([introduction, f"  {command}"]))
    else:
        if len(matrix.cells) <= MOST_CELLS:
            parts += [cell_table(matrix), *cost_tables(matrix.cells)]
        if notes := [*footnotes(matrix.cells), *cause_links(matrix.cells)]:
            parts.append(printable_lines(notes))
        parts.append(bullets)
    return "\n\n".join(parts)


def explanation_text(explanation: Mapping[str, Any]) -> str:
    """Returns what `explain` prints: one cell's verdict, and then all the evidence for it."""
    cell = Cell.from_json(explanation["cell"])
    opening = evidence_text.verdict_lines(cell, explanation["reference"]["label"]) + subject_notes(explanation)
    parts = [printable_lines(opening), evidence_text.server_command(cell), evidence_text.ladder(cell)]
    parts.append(evidence_text.images(explanation.get("images", [])))
    parts += evidence_text.places(cell)
    traceback = explanation["traceback"] or ""
    parts.append(evidence_text.section("The crash", traceback.splitlines()))
    for document in explanation["worst_cases"]:
        parts.append(evidence_text.worst_case(WorstCase.from_json(document)))
    parts.append(evidence_text.risks(cell))
    parts += evidence_text.differences(explanation["settings"], explanation["lock"], explanation["warnings"])
    parts += map(printable, cause_links([cell]))
    if "log" in cell.evidence:
        parts.append(printable(f"The end of its log is in {cell.evidence['log']}"))
    return "\n\n".join(part for part in parts if part)


def plan_text(plan: Mapping[str, Any]) -> str:
    """Returns what `plan` prints: the cells, why some can't run, and what the others will cost."""
    cells = plan["cells"]
    headers = ["run", "adapter", "status", *SHOWN_PACKAGES, *PLANNED_SETTINGS, "lock"]
    table = grid(headers, map(_planned_row, cells))
    notes = [*_reasons(cells), *plan_notes(plan), *subject_notes(plan["subject"])]
    settings = cells[0]["settings"]
    runs = plan["runs"]
    disk = plan["disk"]
    lines = [
        f"{table}\n",
        *map(printable, notes),
        f"Checks: {', '.join(plan['subject']['checks'])}.",
        f"Device: {settings['device']}. Runtime: {settings['runtime']}.",
        f"{counted(runs['planned'], 'run')} to do, {runs['cached']} cached. Their environments need "
        f"about {gigabytes(disk['needed_bytes'])} more; {gigabytes(disk['free_bytes'])} are free.",
    ]
    return "\n".join(lines)


def _planned_row(cell: Mapping[str, Any]) -> list[str]:
    row = [name_of(cell["label"], cell["reference"]), cell["adapter"] or "-", cell["status"]]
    row += [cell["packages"].get(name, "-") for name in SHOWN_PACKAGES]
    row += [cell["settings"][name] or "-" for name in PLANNED_SETTINGS]
    row.append(cell["lock"][:8] if cell["lock"] else "-")
    return row


def _reasons(runs: Iterable[Mapping[str, Any]]) -> list[str]:
    """Returns one line for each run that has a reason for its status, however many cells the run has."""
    lines = [f"{run['label']} ({run['status']}): {run['reason']}" for run in runs if run["reason"]]
    return list(dict.fromkeys(lines))


def _versions(packages: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in packages.items()) or "-"


def build_text(build: Mapping[str, Any]) -> str:
    """Returns what `build` prints: each run's environment with the versions that it imports, or why it has none."""
    rows = []
    for run in build["runs"]:
        imported = _versions(run.get("imported", {}))
        rows.append([run["label"], run["status"], run["device"], imported, run.get("cuda") or "-"])
    table = grid(["run", "status", "device", "imported", "torch's CUDA"], rows)
    return "\n".join([table, *map(printable, _reasons(build["runs"]))])


def doctor_text(checkup: Mapping[str, Any]) -> str:
    """Returns what `doctor` prints: which parts, and which of a spec's runs, this machine can use."""
    machine = checkup["machine"]
    cache = checkup["cache"]
    rows = []
    for name, part in [*checkup["can"].items(), *checkup.get("runs", {}).items()]:
        rows.append([name, "yes" if part["ok"] else "no", part["detail"]])
    return (
        f"lora-parity {checkup['tool']} on {machine['system']} {machine['arch']}, {machine['cpu']}\n\n"
        f"{grid(['part', 'usable', 'detail'], rows)}\n\n"
        f"`auto` means device {checkup['device']} and runtime {checkup['runtime']} here.\n"
        f"The cache is {cache['path']}, with {gigabytes(cache['free_bytes'])} free.\n"
        "Each torch takes about 5 GB, or 10 with Docker."
    )


def cache_text(cache: Mapping[str, Any]) -> str:
    """Returns what the `cache` commands print: the environments that are stored, and the room that each part takes."""
    lines = []
    if "removed" in cache:
        lines.append(f"Removed {counted(len(cache['removed']), 'environment')}.")
    rows = [_environment_row(environment) for environment in cache["environments"]]
    if rows:
        lines.append(grid(["environment", "runtime", "python", "last used (UTC)"], rows))
    else:
        lines.append("No environment is stored.")
    sizes = ", ".join(f"{name} {gigabytes(count)}" for name, count in cache["bytes"].items())
    return "\n".join([*lines, "", f"{cache['path']}: {sizes}."])


def _environment_row(environment: Mapping[str, Any]) -> list[str]:
    last_used = "now"
    if not environment["in_use"]:
        # This is an ISO timestamp, cut to the minute.
        last_used = environment["used"][:16].replace("T", " ")
    return [_versions(environment["packages"]), environment["runtime"], environment["python"], last_used]


def repro_text(repro: Mapping[str, Any]) -> str:
    """Returns what `repro` prints about the folder that it wrote."""
    lines = [
        f"Wrote {repro['folder']}. BUG.md is the text to post.",
        repro["limit"] or "`sh run.sh` there shows the fault.",
        "It holds your prompts and adapter, so look through it before you share it.",
    ]
    return printable_lines(lines)


def watch_text(watched: Mapping[str, Any]) -> str:
    """Returns what `watch` added to its site."""
    lines = []
    if watched["measured"]:
        lines.append(f"Added to {watched['site']}: {listed(watched['measured'])}.")
    if watched["not_run"]:
        lines.append(f"Could not be run this time: {listed(watched['not_run'])}. The site says why.")
    if not lines:
        lines.append(f"{watched['site']} has every release already.")
    for news in watched["news"]:
        lines += [f"- {news['title']}.", f"  {news['summary']}"]
        if news["repro"]:
            lines.append(f"  Its repro is in {watched['site']}/{news['repro']}")
    return printable_lines(lines)
