"""Repairs each adapter that fails somewhere in results/lora-features, and marks in its table what is proved."""

import json
import sys
import tempfile
from pathlib import Path

import yaml
from tabulate import tabulate

from lora_parity import api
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


def repaired(adapter, failing):
    """How it is repaired, and what `fix` finds in the runs where it fails."""
    whole = yaml.safe_load((SPECS / "lora-features.yaml").read_bytes())
    own = {"cases": str(SPECS / whole["cases"]), "matrix": [entry_of(c) for c in failing if c.adapter == adapter]}
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "spec.yaml")).write_text(json.dumps(whole | own))
        spec = api.load_spec(path, device="cpu", runtime="venv")
        for merge in (False, True):
            found = api.fix(spec, Path(scratch, "new"), adapter=adapter, merge=merge)
            print(adapter, "proved" if found["proved"] else " ".join(found["left"]), file=sys.stderr)
            if found["cells"]:
                return "merge" if merge else "fix", found
    return "", {"cells": [], "options": {}}


def same_run(cell, proof):
    """A proof's runs also have the new files among their axes, and the options that those need."""
    axes = {name: value for name, value in proof["axes"].items() if not name.startswith(("adapters.", "options."))}
    return (cell.engine, cell.axes) == (proof["engine"], axes)


def main():
    matrix = api.read_results(FOLDER)
    failing = [cell for cell in matrix.cells if cell.status != "agree"]
    proofs = {adapter: repaired(adapter, failing) for adapter in dict.fromkeys(cell.adapter for cell in failing)}
    rows, left = {}, []
    for cell in matrix.cells:
        row = rows.setdefault(cell.label, {"run": escape(name_of(cell.label, cell.reference))})
        row[cell.adapter] = STATUS_MARKS[cell.status]
        if cell.status != "agree":
            how, found = proofs[cell.adapter]
            same = (own for own in found["cells"] if same_run(cell, own))
            proof = next(same, {"status": "", "reason": "it has no repair"})
            row[cell.adapter] += f" {how}" if proof["status"] == "agree" else ""
            said = f"- Not repaired: {cell.adapter} in {cell.label}. With `{how}`: {escape(proof['reason'])}"
            left += [said] * (proof["status"] != "agree")
            for name, value in found["options"].get(cell.engine, {}).items():
                left.append(f"- For {cell.adapter}, {cell.engine} is started with `{name}: {value}`, as `fix` advises.")
    used = {STATUS_MARKS[cell.status] for cell in matrix.cells}
    legend = " · ".join(f"{mark} {words}" for mark, words in LEGEND.items() if mark in used)
    notes = "\n".join(dict.fromkeys(left))
    parts = [tabulate(rows.values(), "keys", "github"), legend, MARKS, notes, escape(heading(matrix))]
    (FOLDER / "table.md").write_text("\n\n".join(filter(None, parts)) + "\n", "utf-8")


if __name__ == "__main__":
    main()
