"""Measures how far healthy half precision lies from float32, beside the tolerances.

It runs the harness's `hf` engine in the current Python, which needs torch, transformers and peft and nothing else:

    PYTHONPATH=matrix:harness python benchmarks/noise.py MODEL_FOLDER ADAPTER_FOLDER... --device cuda
"""

import argparse
import json
import tempfile
from pathlib import Path

from lora_parity.checks.sides import Comparison, Side
from lora_parity.checks.verdict import climb
from lora_parity_harness import engines
from lora_parity_harness.protocol import Record, Request, Setup
from lora_parity_harness.serve import measure

CASES = Path(__file__).resolve().parents[1] / "matrix/specs/ticket-router/cases.jsonl"
GREEDY = {"max_new_tokens": 8}
CHECKS = ("base", "adapter", "greedy")


def record(setup, engine, request):
    with tempfile.TemporaryDirectory() as folder:
        return Record("ok", measure(engine, setup, request, Path(folder, "progress")), loaded=engine.describe())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("adapters", nargs="+")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    cases = [json.loads(line) for line in CASES.read_text().splitlines()]
    references, scripts = {}, {}
    # The first float32 run is the reference; the second shows what a repeat changes.
    for dtype in ("float32", "float32", "float16", "bfloat16"):
        setup = Setup("hf", given.model, given.model, given.device, dtype, context=1024)
        engine = engines.start(setup)
        print(engine.describe())
        prompts = [engine.tokenize(case["prompt"]) for case in cases]
        for adapter in given.adapters:
            greedy = record(setup, engine, Request("generate", prompts, adapter, GREEDY))
            own = [prompt + item["ids"] for prompt, item in zip(prompts, greedy.items, strict=True)]
            script = scripts.setdefault(adapter, own)
            records = {
                "greedy": greedy,
                "adapter_scores": record(setup, engine, Request("score", script, adapter)),
                "base_scores": record(setup, engine, Request("score", script)),
            }
            side = Side(records, dtype, GREEDY)
            if references.setdefault(adapter, side) is not side:
                comparison = Comparison(references[adapter], side, [case["id"] for case in cases])
                for check, finding in climb(comparison, CHECKS).items():
                    print(dtype, Path(adapter).name, check, finding.status, finding.figures, flush=True)


if __name__ == "__main__":
    main()
