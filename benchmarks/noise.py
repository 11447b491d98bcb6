"""Measures how far healthy half precision lies from float32, and the tolerances that follow from it.

It runs the harness's `hf` engine in the current Python, which needs torch, transformers and peft and nothing else:

    PYTHONPATH=matrix:harness python benchmarks/noise.py MODEL_FOLDER ADAPTER_FOLDER... --device cuda
"""

import argparse
import json
from pathlib import Path

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.core.checks import AGAIN, VARIED
from lora_parity.core.engines import ENGINES
from lora_parity.spec.cases import varied_texts
from lora_parity_harness import engines
from lora_parity_harness.measurements import measure
from lora_parity_harness.protocol import Record, Setup
from lora_parity_harness.requests import Batch, BatchRequest, GenerateRequest, Prompt, ScoreRequest, text_prompts

CASES = Path(__file__).resolve().parents[1] / "matrix/specs/ticket-router/cases.jsonl"
GREEDY = {"max_new_tokens": 8}
CHECKS = ("base", "adapter", "greedy", "batch")


def run(given, dtype, attention, texts, scripts):
    """Each adapter's side. The first run writes the scripts."""
    setup = Setup(
        "hf",
        given.model,
        given.model,
        given.device,
        dtype,
        1024,
        ENGINES["hf"].module,
        options={"attn_implementation": attention},
    )
    engine = engines.start(setup)
    print(engine.describe())

    def record(request):
        return Record("ok", list(measure(engine, setup, request)), loaded=engine.describe())

    def scores(sequences, adapter=None):
        return record(ScoreRequest(text_prompts(sequences), adapter))

    prompts, varied = ([engine.tokenize(text) for text in part] for part in (texts, varied_texts()))
    sides = {}
    for adapter in given.adapters:
        records = {"greedy": record(GenerateRequest(text_prompts(prompts), adapter, GREEDY))}
        own = [ids + item["ids"] for ids, item in zip(prompts, records["greedy"].items, strict=True)]
        script = scripts.setdefault(adapter, own)
        records["batch"] = record(BatchRequest([Batch(text_prompts(prompts), Prompt([]), crowd=0)], adapter, GREEDY))
        records["scored_twice"] = scores(2 * script[:1], adapter)
        for name, folder in (("adapter_scores", adapter), ("base_scores", None)):
            records |= {name: scores(script, folder), VARIED[name]: scores(varied, folder)}
        records[AGAIN] = scores([ids[:-3] for ids in script[:4]])
        sides[adapter] = Side(records, dtype, GREEDY)
    return sides


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("adapters", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", action="append", help="default: float32, float16 and bfloat16")
    given = parser.parse_args()
    cases = [json.loads(line) for line in CASES.read_text().splitlines()]
    texts, scripts = [case["prompt"] for case in cases], {}
    references = run(given, "float32", "sdpa", texts, scripts)
    for dtype in given.dtype or ("float32", "float16", "bfloat16"):
        # The tolerances come from SDPA in this dtype, and eager attention is judged by them.
        reruns = references if dtype == "float32" else run(given, dtype, "sdpa", texts, scripts)
        for adapter, side in run(given, dtype, "eager", texts, scripts).items():
            calibration = Calibration(references[adapter], {dtype: reruns[adapter]})
            comparison = Comparison(references[adapter], side, [case["id"] for case in cases], calibration)
            for check, finding in climb(comparison, CHECKS).items():
                print(dtype, Path(adapter).name, check, finding.status, finding.figures, flush=True)


if __name__ == "__main__":
    main()
