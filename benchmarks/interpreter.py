"""Seconds for 100 tokens that are scored with an adapter on every projection, in Triton's interpreter."""

import argparse
import json
import re
import tempfile
import uuid
from pathlib import Path

from tabulate import tabulate

from lora_parity import api
from lora_parity.core.resources import SPECS

ENGINES = {"vllm": "0.32.0", "sglang": "0.5.20"}


def measure(model, folder):
    # A variable of its own keeps each run from being answered by the cache.
    own = {"settings": {"kernels": "triton"}, "env": {"BENCHMARK": uuid.uuid4().hex}}
    spec = {
        "model": model,
        "adapters": {"plain": {"synthetic": "plain"}},
        "cases": str(SPECS / "ticket-router/four-cases.jsonl"),
        "generation": {"max_new_tokens": 8},
        "checks": ["adapter"],
        "stress": "none",
        "reference": {"engine": "hf", "packages": {"torch": "2.13.0", "transformers": "5.19.0", "peft": "0.22.0"}},
        "matrix": [{"engine": name, "packages": {name: version}, **own} for name, version in ENGINES.items()],
    }
    (folder / "spec.yaml").write_text(json.dumps(spec))
    loaded = api.load_spec(folder / "spec.yaml", device="cpu", runtime="venv", jobs=1)
    estimates = [run["seconds"] for run in api.plan(loaded)["interpreted"]]
    for cell, estimate in zip(api.run(loaded, folder / "out").cells[1:], estimates, strict=True):
        log = (folder / "out" / cell.evidence["log"]).read_text()
        steps = re.findall(r"(?ms)^--- (?:varied )?adapter scores.*?^--- ok after ([\d.]+) s", log)
        files = (folder / "out" / cell.evidence[name] for name in ("adapter_scores", "varied_adapter_scores"))
        tokens = sum(len(item["ids"]) for file in files for item in json.loads(file.read_text())["items"])
        whole = sum(map(float, re.findall(r"(?m)^--- ok after ([\d.]+) s", log)))
        yield cell.label, cell.status, tokens, 100 * sum(map(float, steps)) / tokens, whole, estimate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=str(SPECS / "embedded/model"), help="a hub id or an absolute path")
    with tempfile.TemporaryDirectory() as folder:
        rows = list(measure(parser.parse_args().model, Path(folder)))
    headers = ["run", "status", "tokens", "s / 100 tokens", "whole run, s", "plan's estimate, s"]
    print(tabulate(rows, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
