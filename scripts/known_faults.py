"""Gathers the faults in the published tables into the file that `check --quick` reads, which ships with the tool."""

import json
from pathlib import Path

from packaging.version import Version

from lora_parity import api
from lora_parity.results.cells import FAILURES
from lora_parity.results.known import KNOWN_FILE

RESULTS = Path(__file__).resolve().parent.parent / "results"


def release_of(cell):
    package = cell.engine if cell.engine in cell.packages else "peft"
    return package, cell.packages[package]


def faults_in(matrix, architecture):
    cells = sorted((cell for cell in matrix.cells if not cell.reference), key=lambda cell: Version(release_of(cell)[1]))
    for at, cell in enumerate(cells):
        engine, version = release_of(cell)
        later = (c for c in cells[at:] if (release_of(c)[0], c.adapter, c.status) == (engine, cell.adapter, "agree"))
        if cell.status in FAILURES:
            yield {
                "architecture": architecture,
                "feature": cell.adapter,
                "engine": engine,
                "version": version,
                "status": cell.status,
                "fixed_in": next((release_of(own)[1] for own in later), None),
            }


def gathered():
    """A fault without an architecture is a LoRA feature's, in any model."""
    faults, architectures = list(faults_in(api.read_results(RESULTS / "lora-features"), None)), set()
    for file in sorted(RESULTS.glob("architectures/**/matrix.json")):
        matrix = api.read_results(file)
        architectures.add(architecture := matrix.subject["miniature"]["architecture"])
        faults += faults_in(matrix, architecture)
    return {"architectures": sorted(architectures), "faults": faults}


if __name__ == "__main__":
    KNOWN_FILE.write_text(json.dumps(gathered()).replace("}, {", "},\n{") + "\n", "utf-8")
