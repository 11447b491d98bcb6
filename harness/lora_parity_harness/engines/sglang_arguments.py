"""SGLang's server arguments in each release, for the offline class and the server alike."""

from __future__ import annotations

import importlib.util
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from lora_parity_harness.engines import settings
from lora_parity_harness.engines.base import SLOTS, Refusal, context_limit, highest_rank, release, require
from lora_parity_harness.protocol import Setup

#: From this release on, adapters can be loaded one by one. A bad one that is given at the start ends the process.
LOADS_LATER = (0, 4, 9, 3)
SLOT_NAMES = ("max_loras_per_batch", "max_device_loras")
ATTENTIONS = {"flash_attention": "fa3", "flashinfer": "flashinfer", "sdpa": "torch_native", "triton": "triton"}
SETTINGS = (
    "attention",
    "lora_backend",
    "tensor_parallel",
    "quantization",
    "rope_scaling",
    "sliding_window",
    "prefix_caching",
    "eager",
    "tokenizer_mode",
)
GENERATION_NAMES = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
CPU_ARGUMENTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
    "mem_fraction_static": 0.8,
}


def given_at_start(setup: Setup) -> dict[str, str]:
    """Each adapter's folder with its name, in the releases that can't load one later."""
    early = setup.adapters if release("sglang") < LOADS_LATER else []
    return {folder: f"adapter-{number}" for number, folder in enumerate(early, 1)}


def arguments(setup: Setup) -> dict[str, Any]:
    """Also sets the variables that its processes need."""
    # torch's TCP store would listen on every interface.
    os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tempfile.mkdtemp()}/store")
    chosen: dict[str, Any] = {
        "model_path": setup.model,
        "tokenizer_path": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "context_length": context_limit(setup),
        "host": "127.0.0.1",
    }
    if setup.dtype != "auto":
        chosen["dtype"] = setup.dtype
    if setup.adapters:
        chosen.update(_lora(setup))
    if setup.device == "cpu":
        require("sglang", (0, 5, 0), "running on the CPU")
        chosen.update(CPU_ARGUMENTS, max_total_tokens=4 * setup.context)
        if "model_impl" not in setup.options:
            os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(other_architectures(setup.model)))
    return {**chosen, **_settings(setup), **setup.options}


def _lora(setup: Setup) -> dict[str, Any]:
    # The base model takes a slot too.
    chosen: dict[str, Any] = {SLOT_NAMES[release("sglang") >= (1,)]: SLOTS + 1}
    if early := given_at_start(setup):
        chosen["lora_paths"] = [f"{name}={folder}" for folder, name in early.items()]
    else:
        chosen.update(enable_lora=True, max_lora_rank=highest_rank(setup.adapters), lora_target_modules=["all"])
    if setup.settings.get("prefix_caching"):
        require("sglang", (0, 5, 0), "prefix caching with adapters")
    if setup.settings.get("eager") is False:
        require("sglang", (0, 4, 6, 2), "CUDA graphs with adapters")
    if release("sglang") < (0, 5):
        chosen["disable_radix_cache"] = True
    if release("sglang") < (0, 4, 6, 2):
        chosen["disable_cuda_graph"] = True
    return chosen


def _settings(setup: Setup) -> dict[str, Any]:
    given = settings.only(setup, SETTINGS, "SGLang")
    names = {"tensor_parallel": "tp_size", "eager": "disable_cuda_graph", "lora_backend": "lora_backend"}
    chosen = {own: given[name] for name, own in names.items() if name in given}
    if "lora_backend" in given:
        require("sglang", (0, 4, 2, 2), "choosing a LoRA backend")
    if "attention" in given:
        chosen["attention_backend"] = settings.attention(given["attention"], ATTENTIONS, "SGLang")
    if chosen.get("attention_backend") == "fa3":
        require("sglang", (0, 4, 4, 2), "FlashAttention")
    if "prefix_caching" in given:
        chosen["disable_radix_cache"] = not given["prefix_caching"]
    if given.get("tokenizer_mode") == "slow":
        chosen["tokenizer_mode"] = "slow"
    if quantization := settings.quantization(setup):
        chosen["quantization"] = quantization
    if quantization == "bitsandbytes":
        chosen["load_format"] = "bitsandbytes"
    key = "rope_parameters" if release("transformers") >= (5,) else "rope_scaling"
    if changes := settings.config_changes(setup, key, ["rope_type"]):
        chosen["json_model_override_args"] = json.dumps(changes)
    return chosen


def slots(chosen: dict[str, Any]) -> int:
    return max(int(chosen.get(name, 0)) for name in SLOT_NAMES)


def refusal(message: str) -> Exception:
    """For an adapter that was not loaded."""
    if "memory" in message.lower() and "pool" not in message:
        return MemoryError(message)
    return Refusal(f"SGLang refuses the adapter: {message}")


def other_architectures(model: str) -> list[str]:
    """SGLang's model files that don't define this model's architecture. Importing them all doubles the start."""
    wanted = json.loads(Path(model, "config.json").read_text("utf-8")).get("architectures") or []
    package = importlib.util.find_spec("sglang")
    folder = Path(package.origin if package and package.origin else "").parent
    files = {path.stem: path.read_text("utf-8") for path in folder.glob("srt/models/*.py")}
    own = {name for name, source in files.items() if any(f"class {kind}(" in source for kind in wanted)}
    return sorted(set(files) - own) if own else []
