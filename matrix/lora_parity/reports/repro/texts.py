"""Fills in a repro's templates: the bug report, each side's lock, Dockerfile and script, and the scripts that join."""

import json
from pathlib import Path

import jinja2

from lora_parity.core.text import printable
from lora_parity.reports import verdict
from lora_parity.reports.boundaries import boundary_statement
from lora_parity.reports.kernels import bug_report_note
from lora_parity.reports.locks import requirement_lines
from lora_parity.reports.markdown import escape
from lora_parity.reports.repro.fault import Fault
from lora_parity.reports.repro.sides import ReproSide
from lora_parity.reports.repro.subject import SubjectRecipe
from lora_parity.reports.tables import cell_name, device_of, dtype_of, facts, grid
from lora_parity.results.model import Matrix

TEMPLATES = Path(__file__).parent / "templates"
#: In a script, a longer mapping gets a line for each key.
LONGEST_LITERAL = 80


def repro_texts(
    matrix: Matrix, fault: Fault, sides: list[ReproSide], subject: SubjectRecipe, limit: str | None
) -> dict[str, str]:
    """Returns the text of each file that is written anew, by its name. `limit` says why there can be no scripts."""
    environment = _environment()
    shared = {"fault": fault, "action": fault.action, "sides": sides, "subject": subject, "limit": limit}

    def render(template: str, values: dict[str, object]) -> str:
        return environment.get_template(f"{template}.j2").render(shared | values)

    case_lines = ",\n".join(map(json.dumps, fault.cases))
    texts = {
        "BUG.md": render("BUG.md", _bug_report_values(matrix, fault, sides)),
        "cases.json": f"[\n{case_lines}\n]\n",
    }
    for side in sides:
        values = vars(side) | {"before": side.before}
        texts[f"{side.name}.txt"] = f"# Python {side.python}. Install with --no-deps.\n{requirement_lines(side.pins)}"
        texts[f"{side.name}.Dockerfile"] = render("Dockerfile", values)
        if not limit and side.template:
            texts[f"{side.name}.py"] = render(side.template, values)
    if not limit:
        texts["compare.py"] = render("compare.py", {})
        texts["run.sh"] = render("run.sh", {})
    return texts


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(literal=_python_literal, line=printable, text=escape)
    return environment


def _python_literal(value: object) -> str:
    """Returns a value as Python source."""
    source = repr(value)
    if not isinstance(value, dict) or len(source) <= LONGEST_LITERAL:
        return source
    lines = [f"    {key!r}: {item!r}," for key, item in value.items()]
    return "\n".join(["{", *lines, "}"])


def _bug_report_values(matrix: Matrix, fault: Fault, sides: list[ReproSide]) -> dict[str, object]:
    """Returns the variables that only the template of BUG.md has."""
    reference, cell = (side.cell for side in sides)
    cells_by_id = {other.id: other for other in matrix.cells}
    boundaries = [boundary for boundary in matrix.boundaries if cell.id in boundary.cells]
    check_rows = [[check, finding.status, finding.reason] for check, finding in cell.checks.items()]
    return {
        "name": cell_name(cell),
        "cell": cell,
        "reference": reference,
        "title": verdict.as_bug_title(cell, fault.check, reference),
        "summary": verdict.as_bug_summary(cell),
        "boundaries": [str(boundary_statement(boundary, cells_by_id)) for boundary in boundaries],
        "ladder": grid(["check", "status", "detail"], check_rows, "github", escape),
        "stacks": _stack_table(sides),
        "facts": facts(matrix, [reference, cell]),
        "kernel_note": bug_report_note([reference, cell]),
    }


def _stack_table(sides: list[ReproSide]) -> str:
    """Returns a table with a column for each side, which says what that side ran with."""
    reference, candidate = (side.cell for side in sides)
    cells = [reference, candidate]
    rows = [["engine", reference.engine, candidate.engine]]
    for package in reference.packages | candidate.packages:
        rows.append([package, *(cell.packages.get(package, "-") for cell in cells)])
    rows.append(["Python", *(side.python for side in sides)])
    rows.append(["dtype", *map(dtype_of, cells)])
    rows.append(["device", *map(device_of, cells)])
    rows.append(["shims", *(", ".join(cell.shims) or "none" for cell in cells)])
    return grid(["", *(side.name for side in sides)], rows, "github", escape)
