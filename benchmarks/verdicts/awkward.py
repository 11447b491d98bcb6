"""Adapters from public bug reports and from peft's own features, with what is true of each in the real engines.

scripts/awkward_adapters.py makes them. The integration tests hold the tool to the same table.
"""

import json
import subprocess
from pathlib import Path

import uv

from catalogue import CURRENT, SGLANG
from lora_parity.core.resources import SPECS

MAKER = Path(__file__).resolve().parents[2] / "scripts/awkward_adapters.py"
ENGINES = {"vllm": {"engine": "vllm", "packages": {"vllm": "0.32.0"}}, "sglang": SGLANG}

AGREES = ("agree", None)
REFUSED, IGNORED = ("unsupported", "feature_refused"), ("differs", "feature_ignored")
MISNAMED, UNMERGEABLE = ("differs", "misnamed_keys"), ("unsupported", "unmergeable_refused")
#: For each model and adapter: the status and the cause's code in the reference, and then in each of `ENGINES`.
TRUTH = {
    "llama/model": {
        "plain": [AGREES] * 3,
        "some_layers": [AGREES] * 3,
        "alpha_zero": [("differs", "alpha_zero")] * 3,
        "extra_level": [MISNAMED] * 3,
        "no_prefix": [MISNAMED] * 3,
        "unlisted_v": [("inconclusive", "reference_drops"), *[("differs", "reference_drops")] * 2],
        "pissa": [AGREES, REFUSED, IGNORED],
        "olora": [AGREES, REFUSED, IGNORED],
        "replicated": [AGREES, UNMERGEABLE, UNMERGEABLE],
        "only_q": [AGREES, AGREES, ("unsupported", "missing_partner")],
        "excluded_v": [AGREES, AGREES, ("unsupported", "missing_partner")],
        "pattern_of_targets": [AGREES, AGREES, ("unsupported", "targets_pattern")],
        "rslora": [AGREES, AGREES, ("differs", "scaling_ignored")],
        "patterns": [AGREES, AGREES, ("unsupported", "scaling_refused")],
        "dora": [AGREES, REFUSED, REFUSED],
        "embeddings": [AGREES, REFUSED, REFUSED],
        "trained_tokens": [AGREES, REFUSED, IGNORED],
        "saved_head": [AGREES, REFUSED, IGNORED],
        "saved_tied": [AGREES, REFUSED, IGNORED],
        "block_diagonal": [AGREES, REFUSED, REFUSED],
        "lora_bias": [AGREES, UNMERGEABLE, ("differs", "unmergeable_ignored")],
        "alora": [AGREES, UNMERGEABLE, ("differs", "unmergeable_ignored")],
        "alora_not_invoked": [("differs", "not_invoked"), UNMERGEABLE, ("differs", "not_invoked")],
        "kasa": [AGREES, REFUSED, ("crashed", "feature_refused")],
    },
    "gemma/text-model": {"text_class": [AGREES] * 3},
    "gemma/model": {"text_class": [AGREES, MISNAMED]},
    "moe/model": {"fused_experts": [AGREES]},
}


def with_peft(*arguments, env=None, also=()):
    """Runs Python with the reference's packages, and with those that `also` pins."""
    pins = [f"--with={name}=={version}" for name, version in CURRENT.items()]
    pins += [f"--with={pin}" for pin in also]
    subprocess.run([uv.find_uv_bin(), "run", "-q", "--no-project", *pins, "python", *arguments], check=True, env=env)


def write_spec(model, adapters, engines, **more):
    """Beside the model's folder. `adapters` are the names of folders in `adapters` there."""
    spec = {
        "model": f"./{model.name}",
        "adapters": {name: f"./adapters/{name}" for name in adapters},
        "cases": str(SPECS / "ticket-router/four-cases.jsonl"),
        "generation": {"max_new_tokens": 2},
        "checks": ["tokens", "base", "adapter", "greedy"],
        "stress": "none",
        "reference": {"engine": "hf", "packages": CURRENT},
        "matrix": list(engines),
    }
    path = model.with_suffix(".yaml")
    path.write_text(json.dumps(spec | more, indent=1))
    return path


def spec_of(folder, model):
    """With as many engines as the table has truths for."""
    runs = len(next(iter(TRUTH[model].values())))
    return write_spec(folder / model, TRUTH[model], list(ENGINES.values())[: runs - 1])


def outcomes(cells):
    """In the shape of one model's part of `TRUTH`."""
    found = {}
    for cell in cells:
        found.setdefault(cell["adapter"], []).append((cell["status"], (cell["cause"] or {}).get("code")))
    return found
