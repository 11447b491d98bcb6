"""What a baseline runs in each environment: the harness's own measurements. drive.py OUT NEW_TOKENS ADAPTER..."""

import json
import sys
import time
from pathlib import Path

from lora_parity_harness import engines
from lora_parity_harness.measurements import measure
from lora_parity_harness.protocol import Setup
from lora_parity_harness.requests import GenerateRequest, ScoreRequest, TokenizeRequest, text_prompts


def main(out, new_tokens, *adapters):
    began, here = time.monotonic(), Path(__file__).parent
    setup = Setup(
        "hf", str(here / "model"), str(here / "model"), "cpu", "float32", 1024, "lora_parity_harness.engines.hf"
    )
    engine = engines.start(setup)

    def take(request):
        return list(measure(engine, setup, request))

    records = {}
    texts = [json.loads(line)["prompt"] for line in (here / "cases.jsonl").read_text().splitlines()]
    tokens = take(TokenizeRequest(texts))
    prompts = [item["ids"] for item in tokens]
    for adapter in adapters:
        greedy = take(GenerateRequest(text_prompts(prompts), str(here / adapter), {"max_new_tokens": int(new_tokens)}))
        script = Path(out, f"script-{adapter}.json")
        if not script.exists():
            script.write_text(json.dumps([ids + item["ids"] for ids, item in zip(prompts, greedy, strict=True)]))
        sequences = text_prompts(json.loads(script.read_text()))
        with_adapter = take(ScoreRequest(sequences, str(here / adapter)))
        records[adapter] = [greedy, with_adapter, take(ScoreRequest(sequences))]
    Path(out, "records.json").write_text(json.dumps([tokens, records]))
    Path(out, "seconds").write_text(str(time.monotonic() - began))


if __name__ == "__main__":
    main(*sys.argv[1:])
