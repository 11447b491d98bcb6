"""Gathers the faults in the published tables and the benchmark into the file that `check --quick` reads."""

import json
import runpy
import sys
from pathlib import Path

from packaging.version import Version

from lora_parity import api
from lora_parity.results.cells import FAILURES
from lora_parity.results.known import KNOWN_FILE, WITH_IMAGES

RESULTS = Path(__file__).resolve().parent.parent / "results"
BENCHMARK = RESULTS.with_name("benchmarks") / "verdicts"
#: These of the benchmark's adapters each stand for a kind that the published tables lack.
BENCHMARK_KINDS = {
    "pissa": "init_lora_weights",
    "replicated": "layer_replication",
    "trained_tokens": "trainable_token_indices",
    "block_diagonal": "use_bdlora",
    "alora": "alora_invocation_tokens",
    "kasa": "kasa_config",
    "only_q": "q_without_v",
    "pattern_of_targets": "targets_pattern",
}
#: These crash because SmolLM2's output layer shares the embeddings' weights, so they say nothing of other models.
ONLY_WITH_TIED_WEIGHTS = {("llama.cpp", "embeddings"), ("ollama", "embeddings")}


def kind_of(adapter):
    """The rows with images have a plain adapter under the name `language`."""
    return WITH_IMAGES if adapter == "language" else adapter


def release_of(cell):
    package = cell.engine if cell.engine in cell.packages else "peft"
    return package, cell.packages[package]


def faults_in(matrix, architecture):
    cells = sorted((cell for cell in matrix.cells if not cell.reference), key=lambda cell: Version(release_of(cell)[1]))
    for at, cell in enumerate(cells):
        engine, version = release_of(cell)
        later = (c for c in cells[at:] if (release_of(c)[0], c.adapter, c.status) == (engine, cell.adapter, "agree"))
        if cell.status in FAILURES and (engine, cell.adapter) not in ONLY_WITH_TIED_WEIGHTS:
            yield {
                "architecture": architecture,
                "feature": kind_of(cell.adapter),
                "engine": engine,
                "version": version,
                "status": cell.status,
                "fixed_in": next((release_of(own)[1] for own in later), None),
            }


def faults_in_benchmark():
    """The integration tests hold the real engines to the benchmark's table."""
    if str(BENCHMARK) not in sys.path:
        sys.path.append(str(BENCHMARK))
    awkward = runpy.run_path(str(BENCHMARK / "awkward.py"))
    for adapter, kind in BENCHMARK_KINDS.items():
        _reference, *outcomes = awkward["TRUTH"]["llama/model"][adapter]
        for (engine, entry), (status, _cause) in zip(awkward["ENGINES"].items(), outcomes, strict=True):
            if status in FAILURES:
                yield {
                    "architecture": None,
                    "feature": kind,
                    "engine": engine,
                    "version": entry["packages"][engine],
                    "status": status,
                    "fixed_in": None,
                }


def gathered():
    """A fault without an architecture is a LoRA feature's, in any model."""
    features = api.read_results(RESULTS / "lora-features")
    faults = [*faults_in(features, None), *faults_in_benchmark()]
    kinds = {*features.subject["adapters"], *BENCHMARK_KINDS.values()}
    architectures = set()
    cells = list(features.cells)
    for file in sorted(RESULTS.glob("architectures/**/matrix.json")):
        matrix = api.read_results(file)
        architectures.add(architecture := matrix.subject["miniature"]["architecture"])
        faults += faults_in(matrix, architecture)
        kinds.update(map(kind_of, matrix.subject["adapters"]))
        cells += matrix.cells
    measured = [cell for cell in cells if cell.date and not cell.reference]
    releases = sorted(map(release_of, measured), key=lambda release: (release[0], Version(release[1])))
    return {
        "date": max(cell.date for cell in measured).partition("T")[0],
        # Of each engine's releases, the last one stays.
        "newest": dict(releases),
        "architectures": sorted(architectures),
        "kinds": sorted(kinds),
        "faults": faults,
    }


if __name__ == "__main__":
    KNOWN_FILE.write_text(json.dumps(gathered()).replace("}, {", "},\n{") + "\n", "utf-8")
