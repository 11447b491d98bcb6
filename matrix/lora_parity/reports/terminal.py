"""What the commands print. A matrix's findings are brief here, since `explain` and matrix.md have the rest."""

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from lora_parity.core.checks import check_type
from lora_parity.core.text import counted, gigabytes, printable, some
from lora_parity.reports.findings import findings, search_commands, search_tables
from lora_parity.reports.places import beginning, depth_lines, module_lines
from lora_parity.reports.sentences import (
    MOST_NAMED,
    Statement,
    alike_runs,
    boundary_claim,
    caveats,
    miniature_caveat,
    pair_statement,
    placed_boundaries,
    runs_claim,
    summary,
    try_this,
)
from lora_parity.reports.tables import INTERPRETED, cell_table, grid, heading, name_of
from lora_parity.results.model import Boundary, Cell, Diagnosis, Matrix
from lora_parity.results.privacy import server_name, with_text_changed
from lora_parity.results.searches import SearchResult

MOST_PACKAGES = 12
MOST_WARNINGS = 10
SOURCES = {"spread": "from the reference's spread", "default": "uncalibrated", "spec": "from the spec"}


def explanation_text(found: dict[str, Any]) -> str:
    cell = found["cell"]
    adapter = (
        f" with adapter {cell['adapter']}"
        if cell["adapter"] and any(check_type(name).can_see_adapter for name in cell["checks"])
        else ""
    )
    against = "" if cell["reference"] else f", against {found['reference']['label']}"
    head = [f"{name_of(cell['label'], cell['reference'])}{adapter}{against}", f"{cell['status']}: {cell['reason']}"]
    log = [f"The end of its log is in {cell['evidence']['log']}"] if "log" in cell["evidence"] else []
    risks = [line for risk in cell.get("risks", ()) for line in _risk(risk)]
    parts = [
        _lines([*head, *_cause(cell.get("cause")), *miniature_caveat(found)]),
        _section("The ladder (intervals are 99%, over cases)", _ladder(cell["checks"])),
        *(part for finding in cell["checks"].values() for part in _places(finding)),
        _section("The crash", (found["traceback"] or "").splitlines()),
        *(_case(worst) for worst in found["worst_cases"]),
        _section("Latent risks", risks),
        _table("setting", found["settings"]),
        _table("package", [row for row in found["lock"] if row["reference"] and row["cell"]]),
    ]
    for side, other, name in (("reference", "cell", "the reference"), ("cell", "reference", "this run")):
        if only := [row["name"] for row in found["lock"] if not row[other]]:
            parts.append(printable(f"Packages only in {name}: {some(only, MOST_PACKAGES)}."))
        warnings = found["warnings"][side]
        more = [f"and {len(warnings) - MOST_WARNINGS} more"] if warnings[MOST_WARNINGS:] else []
        parts.append(_section(f"Warnings that only {name} gave", [*warnings[:MOST_WARNINGS], *more]))
    return "\n\n".join(filter(None, [*parts, _lines(log)]))


def _lines(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


def _section(title: str, lines: list[str]) -> str:
    return _lines([f"{title}:", *(f"  {line}" for line in lines)]) if lines else ""


def _cause(cause: dict[str, str] | None) -> list[str]:
    if not cause:
        return []
    return [f"Diagnosis: {cause['text']}", *([f"Try this: {cause['advice']}"] if cause["advice"] else [])]


def _places(finding: dict[str, Any]) -> list[str]:
    title = "Each block's relative error on the worst case (* is more than rounding)"
    return [
        _section("The adapter's modules, each scored alone", module_lines(finding)),
        _section(title, [*depth_lines(finding), *filter(None, [beginning(finding).strip()])]),
    ]


def _risk(risk: dict[str, Any]) -> list[str]:
    if risk["case"] is None:
        return [f"{risk['reason']}; {risk['cause']['advice']}"]
    return [f"{risk['check']}, on {risk['case']}: {risk['reason']}", *(f"  {line}" for line in _cause(risk["cause"]))]


def _ladder(checks: dict[str, dict[str, Any]]) -> list[str]:
    lines = []
    for name, finding in checks.items():
        cause = finding.get("cause", {}).get("text")
        details = [*filter(None, [finding.get("reason"), cause and f"→ {cause}"]), *_figures(finding)] or [""]
        starts = [f"{name:<11}{finding['status']:<14}", *[" " * 25] * len(details)]
        lines += [(start + detail).rstrip() for start, detail in zip(starts, details, strict=False)]
    return lines


def _figures(finding: dict[str, Any]) -> list[str]:
    def estimate(name: str, form: str) -> str:
        interval = " to ".join(format(end, form) for end in finding.get(f"{name}_interval", ()))
        return format(finding[name], form) + (f" ({interval})" if interval else "")

    lines = []
    if finding.get("tokens") and "tolerance" in finding:
        limit = finding["tolerance"]
        lines.append(
            f"Δ mean {estimate('mean_abs', '.2g')}, max {finding['max_abs']:.2g}, over {finding['tokens']} tokens; "
            f"tolerance {limit['mean_abs']:.2g} / {limit['max_abs']:.2g}, {SOURCES.get(limit['source'], 'measured')}"
        )
    if "top1" in finding:
        lines.append(f"same top token {estimate('top1', '.1%')}, KL {estimate('kl', '.2g')}")
    if "slope" in finding:
        healthy = " to ".join(f"{end:.2f}" for end in finding["slope_band"])
        lines.append(f"slope {estimate('slope', '.2f')}, healthy from {healthy}; effect {finding['effect']:.2g}")
    if "ways" in finding:
        lines.append(", ".join(way.upper() if way in finding["failed_ways"] else way for way in finding["ways"]))
    if "draws" in finding:
        lines.append(f"{finding['draws']} draws at each of {finding['places']} places, p = {finding['p_value']:.2g}")
    if "match_rate" in finding:
        lines.append(f"{finding['match_rate']:.1%} of {finding['cases']} answers match ({finding['match']})")
    if "accuracy" in finding:
        accuracies = f"{finding['accuracy']:.1%} against {finding['reference_accuracy']:.1%}"
        lines.append(
            f"accuracy {accuracies}, change {estimate('accuracy_change', '+.1%')}, p = {finding['p_value']:.2g}"
        )
    return lines


def _case(worst: dict[str, Any]) -> str:
    sides = worst["sides"]
    width = max(len(side["name"]) for side in sides)
    texts = [
        f"{side['name']:<{width}}  {side['before']}[[{'(ends)' if side['token'] is None else side['token']}]]"
        f"{side['after']}" + ("" if side["logprob"] is None else f"   ({side['logprob']:.3f})")
        for side in sides
    ]
    text = _section(f"`{worst['check']}`, {worst['case']}, at position {worst['position']}", texts)
    tops = [[f"{logprob:7.3f} {token!r}" for token, logprob in side["top"]] for side in sides]
    if not any(tops):
        return text
    rows = [[top[at] if at < len(top) else "" for top in tops] for at in range(max(map(len, tops)))]
    table = grid([f"top tokens, {side['name']}" for side in sides], rows, "plain")
    return "\n".join([text, *(f"    {line}" for line in table.splitlines())])


def _table(what: str, rows: list[dict[str, Any]]) -> str:
    cells = [[row["name"], *("-" if row[s] is None else str(row[s]) for s in ("reference", "cell"))] for row in rows]
    return grid([what, "reference", "this run"], cells) if rows else ""


#: More don't fit a terminal's memory. The written reports have them all.
MOST_CELLS = 1000


def terminal_report(matrix: Matrix, servers: Sequence[str] = ()) -> str:
    """Results hold no server's address, but those that are given here are shown."""
    for url in servers:
        matrix = with_text_changed(matrix, operator.methodcaller("replace", server_name(url), url))
    bullets = "\n".join(f"- {printable(str(line))}" for line in findings(matrix, _brief))
    if isinstance(matrix, SearchResult):
        commands = [f"{printable(words)}\n  {printable(command)}" for words, command in search_commands(matrix)]
        parts = [*search_tables(matrix), bullets, *commands]
    else:
        parts = [*([cell_table(matrix)] if len(matrix.cells) <= MOST_CELLS else []), bullets]
    return "\n\n".join([printable(heading(matrix)), *parts])


def _brief(matrix: Matrix) -> list[Statement]:
    """Each finding once, in two sentences at most."""
    cells = {cell.id: cell for cell in matrix.cells}
    found = list(map(pair_statement, matrix.pairs))
    found += [_of_boundary(boundary, cells, placed=placed) for boundary, placed in placed_boundaries(matrix)]
    found += map(_of_runs, alike_runs(matrix.cells, lambda cell: _known(cell.cause) or cell.reason))
    return list(dict.fromkeys([*found, *caveats(matrix), *_risks(matrix.cells), Statement(summary(matrix))]))


def _known(cause: Diagnosis | None) -> Diagnosis | None:
    return cause if cause and cause.kind != "unknown" else None


def _of_boundary(boundary: Boundary, cells: dict[str, Cell], *, placed: bool) -> Statement:
    """Its cause is left to its cells, where one of them has the same."""
    sides, cause = [cells[name] for name in boundary.cells], _known(boundary.cause)
    limits = ["what lies between the two was not measured"] * bool(boundary.package and not boundary.exact)
    limits += [f"{counted(len(boundary.also_moved), 'other package')} moved too"] * bool(boundary.also_moved)
    own = cause and all(not cell.cause or cell.cause.kind != cause.kind for cell in sides)
    return Statement(
        boundary_claim(boundary, sides[1], placed=placed),
        boundary.reason.rstrip(".") + (f" ({'; '.join(limits)})" if limits else ""),
        f" Diagnosis: {cause.text}." if cause and own else "",
    )


def _of_runs(runs: list[list[Cell]]) -> Statement:
    cell = runs[0][0]
    detail = cell.reason.rstrip(".")
    if cause := _known(cell.cause):
        # Where a check differs, the table has the figures. Else the reason holds what the engine said.
        same = all(other.reason == cell.reason for own in runs for other in own)
        detail = f"{detail}; {cause.text}" if same and cell.status != "differs" else cause.text
    places = {"".join(beginning(found.figures) for found in c.checks.values()) for own in runs for c in own}
    return Statement(runs_claim(runs), detail, try_this(cause) or (places.pop() if len(places) == 1 else ""))


def _risks(cells: list[Cell]) -> list[Statement]:
    places: dict[str, dict[str, None]] = defaultdict(dict)
    for cell in cells:
        for risk in cell.risks:
            places[risk.check][risk.case or f"the files of adapter {cell.adapter}"] = None
    risky = counted(sum(bool(cell.risks) for cell in cells), "cell")
    detail = "; ".join(f"`{check}` on {some(list(own), MOST_NAMED)}" for check, own in places.items())
    return [Statement(f"Latent risks in {risky}, which change no status", detail, " `explain` shows them.")] * bool(
        places
    )


def plan_text(found: dict[str, Any]) -> str:
    cells, disk, shown = found["cells"], found["disk"], ("torch", "transformers", "peft")
    rows = [
        [
            name_of(cell["label"], cell["reference"]),
            cell["adapter"] or "-",
            cell["status"],
            *(cell["packages"].get(name, "-") for name in shown),
            *(cell["settings"][name] or "-" for name in ("python", "dtype", "cuda")),
            (cell["lock"] or "-")[:8],
        ]
        for cell in cells
    ]
    lines = [
        grid(["run", "adapter", "status", *shown, "python", "dtype", "cuda", "lock"], rows) + "\n",
        *_reasons(cells),
        *(
            printable(f"{run['label']}: {INTERPRETED}, for roughly {counted(math.ceil(run['seconds'] / 60), 'minute')}")
            + f", on the first {run['most_cases']} cases" * bool(run["most_cases"])
            + "."
            for run in found["interpreted"]
        ),
        *map(printable, miniature_caveat(found["subject"])),
        f"Checks: {', '.join(found['subject']['checks'])}.",
        f"Device: {cells[0]['settings']['device']}. Runtime: {cells[0]['settings']['runtime']}.",
        f"{counted(found['runs']['planned'], 'run')} to do, {found['runs']['cached']} cached. Their environments need "
        f"about {gigabytes(disk['needed_bytes'])} more; {gigabytes(disk['free_bytes'])} are free.",
    ]
    return "\n".join(lines)


def _reasons(runs: list[dict[str, Any]]) -> Iterable[str]:
    return dict.fromkeys(
        printable(f"{run['label']} ({run['status']}): {run['reason']}") for run in runs if run["reason"]
    )


def _versions(packages: dict[str, str]) -> str:
    return ", ".join(map(" ".join, packages.items())) or "-"


def build_text(found: dict[str, Any]) -> str:
    rows = [
        [run["label"], run["status"], run["device"], _versions(run.get("imported", {})), run.get("cuda") or "-"]
        for run in found["runs"]
    ]
    return "\n".join([grid(["run", "status", "device", "imported", "torch's CUDA"], rows), *_reasons(found["runs"])])


def doctor_text(found: dict[str, Any]) -> str:
    machine, cache = found["machine"], found["cache"]
    parts = [*found["can"].items(), *found.get("runs", {}).items()]
    rows = [[name, "yes" if part["ok"] else "no", part["detail"]] for name, part in parts]
    return (
        f"lora-parity {found['tool']} on {machine['system']} {machine['arch']}, {machine['cpu']}\n\n"
        f"{grid(['part', 'usable', 'detail'], rows)}\n\n"
        f"`auto` means device {found['device']} and runtime {found['runtime']} here.\n"
        f"The cache is {cache['path']}, with {gigabytes(cache['free_bytes'])} free.\n"
        "Each torch takes about 5 GB, or 10 with Docker."
    )


def cache_text(found: dict[str, Any]) -> str:
    rows = [
        [
            _versions(own["packages"]),
            own["runtime"],
            own["python"],
            "now" if own["in_use"] else own["used"][:16].replace("T", " "),
        ]
        for own in found["environments"]
    ]
    removed = f"Removed {counted(len(found['removed']), 'environment')}.\n" if "removed" in found else ""
    table = grid(["environment", "runtime", "python", "last used (UTC)"], rows) if rows else "No environment is stored."
    sizes = ", ".join(f"{name} {gigabytes(count)}" for name, count in found["bytes"].items())
    return f"{removed}{table}\n\n{found['path']}: {sizes}."


def repro_text(found: dict[str, Any]) -> str:
    lines = [
        f"Wrote {found['folder']}. BUG.md is the text to post.",
        found["limit"] or "`sh run.sh` there shows the fault.",
        "It holds your prompts and adapter, so look through it before you share it.",
    ]
    return "\n".join(map(printable, lines))
