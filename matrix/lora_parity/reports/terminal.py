"""What the commands print. A matrix's findings are brief here, since `explain` and matrix.md have the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from lora_parity.core.text import counted, gigabytes, printable, some
from lora_parity.reports.findings import findings
from lora_parity.reports.searches import search_commands, search_tables
from lora_parity.reports.sentences import (
    MOST_NAMED,
    Statement,
    alike_runs,
    boundary_claim,
    caveats,
    pair_statement,
    placed_boundaries,
    runs_claim,
    summary,
    try_this,
)
from lora_parity.reports.tables import cell_table, grid, heading, name_of
from lora_parity.results.model import Boundary, Cell, Diagnosis, Matrix
from lora_parity.results.searches import SearchResult

#: More don't fit a terminal's memory. The written reports have them all.
MOST_CELLS = 1000


def terminal_report(matrix: Matrix) -> str:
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
    return list(dict.fromkeys([*found, *caveats(matrix.cells), *_risks(matrix.cells), Statement(summary(matrix))]))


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
    return Statement(runs_claim(runs), detail, try_this(cause))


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
    rows = [[name, "yes" if part["ok"] else "no", part["detail"]] for name, part in found["can"].items()]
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
