"""Lays out results/swaps as one table of ways against releases."""

from pathlib import Path

from tabulate import tabulate

from lora_parity import api
from lora_parity.analysis.checks.swap import WAYS
from lora_parity.reports.swaps import outcome_words

FOLDER = Path(__file__).resolve().parent.parent / "results/swaps"
TITLES = {
    "vllm-server": "vLLM's server",
    "vllm": "vLLM's class `LLM`",
    "sglang-server": "SGLang's server",
    "sglang": "SGLang's class `Engine`",
}
INTRODUCTION = """\
# Which ways of replacing an adapter are safe?

Each cell says what answered after an adapter was given new weights in that way. [The guide](../../docs/swaps.md)
explains the ways and the words. The last row is from `batch`: a request with no adapter, among requests with one.

All ran on the CPU, on the embedded model. A release marked *triton* ran its GPU LoRA kernels in Triton's interpreter,
and the others their code for the CPU. `./nox -s tables` makes this page anew from [the results](matrix.md).
"""


def table_of(cells):
    headings = ["way"]
    for cell in cells:
        release = cell.packages[cell.engine.removesuffix("-server")]
        headings.append(f"{release}, triton" if cell.settings.get("kernels") == "triton" else release)
    swaps = [cell.checks["swap"].figures["swaps"] for cell in cells]
    rows = []
    for way in WAYS:
        if way in swaps[0]:
            rows.append([f"`{way}`", *(outcome_words(way, outcomes[way]["outcome"]) for outcomes in swaps)])
    rows.append(["no adapter, in a mixed batch", *map(unadapted_words, cells)])
    return tabulate(rows, headings, "github", disable_numparse=True)


def unadapted_words(cell):
    figures = cell.checks["batch"].figures
    if "unadapted" not in figures["ways"]:
        return "not measured"
    return "WRONG" if "unadapted" in figures["failed_ways"] else "right"


def page():
    cells = api.read_results(FOLDER).cells
    parts = [INTRODUCTION]
    for engine, title in TITLES.items():
        parts.append(f"## {title}\n\n{table_of([cell for cell in cells if cell.engine == engine])}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    (FOLDER / "README.md").write_text(page(), "utf-8")
