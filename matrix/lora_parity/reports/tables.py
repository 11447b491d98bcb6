"""The tables of cells and of runs, and what every table must state about how it was measured."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from tabulate import tabulate

from lora_parity.core.text import counted, printable, some
from lora_parity.reports.kernels import device_note
from lora_parity.reports.needs import marked
from lora_parity.reports.subjects import model_identity, model_name
from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix

#: Makes text safe to stand in a table's format.
Escape = Callable[[str], str]

#: The sign for each status, where there is room for only one character.
STATUS_MARKS = {
    "agree": "✓",
    "inconclusive": "?",
    "unsupported": "⊘",
    "differs": "✕",
    "crashed": "!",
    "timeout": "!",
    "unresolvable": "∅",
    "build_failed": "∅",
    "skipped": "·",
    "not_run": "·",
}
LEGEND = {
    "✓": "agrees",
    "✕": "differs",
    "!": "crashes or hangs",
    "⊘": "refuses",
    "?": "inconclusive",
    "∅": "can't be installed",
    "·": "not measured",
}
#: What the table of cells shows for each status of a check.
CHECK_MARKS = {"agree": "ok", "differs": "DIFFERS", "inconclusive": "?", "unsupported": "refused", "not_run": "-"}
#: The packages that have a column in a table of runs.
SHOWN_PACKAGES = ("torch", "transformers", "peft")
#: Aligning a longer Markdown table takes seconds, and nobody reads its source.
MOST_ALIGNED_ROWS = 300
#: A fact names so many of the values that the cells have, and counts the rest.
MOST_VALUES = 8


def grid(
    headers: Sequence[str], rows: Iterable[Sequence[str]], style: str = "simple", escape: Escape = printable
) -> str:
    """Returns a table in one of tabulate's styles, with all its text escaped."""
    head = list(map(escape, headers))
    body = [list(map(escape, row)) for row in rows]
    if style == "github" and len(body) >= MOST_ALIGNED_ROWS:
        rule = ["---" for _ in head]
        return "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *body])
    # Left to itself, tabulate would print version 4.40 as 4.4.
    return tabulate(body, head, tablefmt=style, disable_numparse=True)


def name_of(label: str, reference: bool) -> str:
    """Returns a run's name in a table: its label, with a note if it is the reference."""
    return f"{label} (reference)" if reference else label


def cell_name(cell: Cell) -> str:
    """Returns a cell's name in a sentence: its run, and its adapter if some check could have shown that."""
    if cell.adapter and not cell.adapter_untested:
        return f"{cell.label} with adapter {cell.adapter}"
    return cell.label


def adapter_of(cell: Cell) -> str | None:
    """Returns the name of the cell's adapter, with a warning if the status beside it says nothing of that adapter."""
    return f"{cell.adapter} (not tested)" if cell.adapter_untested else cell.adapter


def device_of(cell: Cell) -> str:
    """Returns the device that the cell ran on, with the name of its hardware."""
    if note := device_note(cell):
        return f"cpu ({cell.hardware['cpu']}; {note})"
    device = cell.settings["device"]
    if device == "cuda" and cell.hardware.get("gpus"):
        return f"{device} ({cell.hardware['gpus'][0]['name']})"
    return f"{device} ({cell.hardware['cpu']})"


def dtype_of(cell: Cell) -> str:
    """Returns the dtype that the cell asked for, and for `auto` also the one that the engine chose."""
    asked: str = cell.settings["dtype"]
    if asked == "auto" and cell.loaded.get("dtype"):
        return f"auto ({cell.loaded['dtype']})"
    return asked


class LogprobDistance(NamedTuple):
    """The absolute difference of a cell's logprobs from the reference's, which reports call Δ."""

    mean: float
    largest: float


def distance_of(cell: Cell) -> LogprobDistance | None:
    """Returns the cell's Δ with the adapter where that was measured, and else without. The reference has none."""
    if cell.reference:
        return None
    for check in ("adapter", "base"):
        if check in cell.checks:
            figures = cell.checks[check].figures
            if "mean_abs" in figures and "max_abs" in figures:
                return LogprobDistance(figures["mean_abs"], figures["max_abs"])
    return None


def cell_table(matrix: Matrix, style: str = "simple", escape: Escape = printable) -> str:
    """Returns a table with a row for each cell, and a column for each check."""
    checks = matrix.subject["checks"]
    rows = []
    for cell in matrix.cells:
        status = marked(cell.status, cell)
        if cell.conflicts:
            status += " (conflict)"
        marks = [CHECK_MARKS[cell.checks[check].status] for check in checks]
        distance = distance_of(cell)
        sizes = f"{distance.mean:.2g} / {distance.largest:.2g}" if distance else "-"
        rows.append([name_of(cell.label, cell.reference), adapter_of(cell) or "-", status, *marks, sizes])
    return grid(["run", "adapter", "status", *checks, "Δ mean / max"], rows, style, escape)


def run_table(matrix: Matrix, style: str = "simple", escape: Escape = printable) -> str:
    """Returns a table with a row for each run, which says what the run was made with."""
    cell_of_run = {(cell.label, cell.reference): cell for cell in matrix.cells}
    rows = []
    for cell in cell_of_run.values():
        versions = [cell.packages.get(name, "-") for name in SHOWN_PACKAGES]
        python = cell.settings["python"] or "-"
        shims = ", ".join(cell.shims) or "-"
        rows.append([name_of(cell.label, cell.reference), *versions, python, cell.settings["dtype"], shims])
    return grid(["run", *SHOWN_PACKAGES, "python", "dtype", "shims"], rows, style, escape)


def circumstances(cell: Cell) -> Hashable:
    """Returns all that `facts` takes from a cell, as a key. Of cells with equal keys, one is enough to look at."""
    model = model_identity(cell.sources.get("model", {}))
    day = cell.date and cell.date[:10]
    return model, day, device_of(cell), dtype_of(cell), cell.settings["runtime"], *cell.shims


def facts(matrix: Matrix, cells: list[Cell] | None = None) -> dict[str, str]:
    """Returns how these cells, or all of the matrix's, were measured. Cells that never ran count only if none did."""
    distinct = {circumstances(cell): cell for cell in cells or matrix.measurements}
    measured = [cell for cell in distinct.values() if cell.date]
    described = measured or list(distinct.values())
    models = [cell.sources.get("model", matrix.subject["model"]) for cell in described]
    commits = [model.get("revision") or f"none (digest {model['digest']})" for model in models]
    shims = []
    for cell in described:
        shims += cell.shims
    return {
        "model": _distinct_values(map(model_name, models)),
        "commit": _distinct_values(commits),
        "cases": str(matrix.subject["cases"]["count"]),
        "device": _distinct_values(map(device_of, described)),
        "runtime": _distinct_values(cell.settings["runtime"] for cell in described),
        "dtype": _distinct_values(map(dtype_of, described)),
        "shims": _distinct_values(shims),
        "date": _span_of_days(measured),
        "tool": f"lora-parity {matrix.tool}",
    }


def _distinct_values(values: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(values))
    return some(distinct, MOST_VALUES) if distinct else "none"


def _span_of_days(cells: list[Cell]) -> str:
    days = sorted({cell.date[:10] for cell in cells if cell.date})
    if not days:
        return "none"
    return f"{days[0]} to {days[-1]}" if len(days) > 1 else days[0]


def heading(matrix: Matrix, cells: list[Cell] | None = None) -> str:
    """Returns one line that says how these cells, or all of the matrix's, were measured."""
    known = facts(matrix, cells)
    return (
        f"{known['model']}, commit {known['commit']}; {counted(matrix.subject['cases']['count'], 'case')}; "
        f"{known['dtype']} on {known['device']} in {known['runtime']}; shims: {known['shims']}; "
        f"{known['date']}; {known['tool']}"
    )
