"""Repairs each adapter that fails somewhere in results/lora-features, and marks in its table what is proved.

With engines as arguments, only their rows are proved again, and the others stay as they are in the table.
"""

import json
import sys
import tempfile
from pathlib import Path

import yaml
from tabulate import tabulate

from lora_parity import api
from lora_parity.core.engines import ENGINES
from lora_parity.core.resources import SPECS
from lora_parity.reports.markdown import escape
from lora_parity.reports.tables import LEGEND, STATUS_MARKS, heading, name_of

FOLDER = Path(__file__).resolve().parent.parent / "results/lora-features"
MARKS = (
    "**fix**: `lora-parity fix` rewrites the adapter, and this run then agrees. **merge**: no exact rewrite exists, "
    "and this run agrees with what `fix --merge` writes."
)


def entry_of(cell):
    return {"engine": cell.engine, "packages": {axis.partition(".")[2]: pin for axis, pin in cell.axes.items()}}


def repair_key(cell):
    """Cells with one key share a repair. Servers of GGUF files get other files than the rest."""
    return cell.adapter, bool(ENGINES[cell.engine].gguf_served_by)


def repaired(adapter, cells):
    """Returns what `fix` finds for the adapter in these cells' runs, with a merge only if it takes that."""
    whole = yaml.safe_load((SPECS / "lora-features.yaml").read_bytes())
    own = {"cases": str(SPECS / whole["cases"]), "matrix": [entry_of(cell) for cell in cells]}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "spec.yaml")
        path.write_text(json.dumps(whole | own))
        spec = api.load_spec(path, device="cpu", runtime="venv")
        for merge in (False, True):
            repair = api.fix(spec, Path(scratch, "new"), adapter=adapter, merge=merge)
            print(adapter, "proved" if repair["proved"] else " ".join(repair["left"]), file=sys.stderr)
            if repair["cells"]:
                break
    return repair


def same_run(cell, proof):
    """A proof has the same packages, and may start an engine as its server."""
    pins = {name: value for name, value in proof["axes"].items() if name.startswith("packages.")}
    return (cell.engine, cell.axes) == (proof["engine"].removesuffix("-server"), pins) and not proof["reference"]


def mark_and_notes(cell, repair):
    """Returns the sign of a cell that fails, with how it is repaired, and the lines to put below the table."""
    how = "merge" if any(change["kind"] == "merge" for change in repair["changes"]) else "fix"
    proof = next((own for own in repair["cells"] if same_run(cell, own)), {"status": "", "reason": "it has no repair"})
    notes = []
    for name, value in repair["options"].get(cell.engine, {}).items():
        notes.append(f"- For {cell.adapter}, {cell.engine} is started with `{name}: {value}`, as `fix` advises.")
    if proof["status"] == "agree":
        return f"{STATUS_MARKS[cell.status]} {how}", notes
    notes.append(f"- Not repaired: {cell.adapter} in {cell.label}. With `{how}`: {escape(proof['reason'])}")
    return STATUS_MARKS[cell.status], notes


def earlier_table(engines):
    """Returns the table's rows by their runs, and those of its notes that are about other engines."""
    lines = (FOLDER / "table.md").read_text("utf-8").splitlines()
    header, _, *rows = [[text.strip() for text in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    notes = [line for line in lines if line.startswith("- ") and not any(engine in line for engine in engines)]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}, notes


def main(engines):
    matrix = api.read_results(FOLDER)
    earlier_rows, notes = earlier_table(engines) if engines else ({}, [])
    failing = {}
    for cell in matrix.cells:
        if cell.status != "agree" and (not engines or cell.engine in engines):
            failing.setdefault(repair_key(cell), []).append(cell)
    repairs = {key: repaired(key[0], cells) for key, cells in failing.items()}

    rows = {}
    for cell in matrix.cells:
        run = escape(name_of(cell.label, cell.reference))
        row = rows.setdefault(run, {"run": run})
        if cell.status == "agree":
            row[cell.adapter] = STATUS_MARKS["agree"]
        elif cell in failing.get(repair_key(cell), ()):
            row[cell.adapter], new_notes = mark_and_notes(cell, repairs[repair_key(cell)])
            notes += new_notes
        else:
            row[cell.adapter] = earlier_rows[run][cell.adapter]
    used = {STATUS_MARKS[cell.status] for cell in matrix.cells}
    legend = " · ".join(f"{mark} {words}" for mark, words in LEGEND.items() if mark in used)
    parts = [tabulate(rows.values(), "keys", "github"), legend, MARKS, "\n".join(dict.fromkeys(notes))]
    parts.append(escape(heading(matrix)))
    (FOLDER / "table.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
