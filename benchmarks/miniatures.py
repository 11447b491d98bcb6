"""Whether a miniature of SmolLM2 gives each kind of synthetic adapter the status and cause that the real model does."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabulate import tabulate

from lora_parity import api
from lora_parity.core.features import SYNTHETIC
from lora_parity.core.resources import SPECS

OUT = Path("results/scratch/bench-miniatures")
ENGINES = {"vllm": "0.31.0", "sglang": "0.5.20"}
#: Both models are run side by side.
ONE_THREAD = {"env": {"OMP_NUM_THREADS": "1"}}
SPEC = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "adapters": {kind: {"synthetic": kind} for kind in SYNTHETIC if "experts" not in kind},
    "cases": str(SPECS / "ticket-router/four-cases.jsonl"),
    "generation": {"max_new_tokens": 4},
    "checks": ["base", "adapter"],
    "stress": "none",
    "reference": {"engine": "hf", "packages": {"torch": "2.13.0", "transformers": "5.19.0", "peft": "0.22.0"}}
    | ONE_THREAD,
    "matrix": [{"engine": name, "packages": {name: version}} | ONE_THREAD for name, version in ENGINES.items()],
}


def verdicts(miniature):
    spec = api.load_spec(OUT / "spec.yaml", device="cpu", runtime="venv", jobs=1, miniature=miniature)
    cells = api.run(spec, OUT / ("miniature" if miniature else "real")).cells
    return {(c.label, c.adapter): f"{c.status} {c.cause.code if c.cause else ''}" for c in cells if not c.reference}


def main():
    OUT.mkdir(parents=True, exist_ok=True)
    (OUT / "spec.yaml").write_text(json.dumps(SPEC))
    with ThreadPoolExecutor() as pool:
        real, small = pool.map(verdicts, (False, True))
    print(tabulate([(*cell, real[cell], small[cell]) for cell in real], ["run", "adapter", "real", "miniature"]))
    print(f"\nAlike in {sum(real[cell] == small[cell] for cell in real)} of {len(real)} cells.")


if __name__ == "__main__":
    main()
