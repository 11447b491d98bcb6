"""The arguments with which each release of SGLang starts. Its offline engine and its server take the same ones."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from lora_parity_harness.engines import spec_settings
from lora_parity_harness.engines.base import Lacking
from lora_parity_harness.engines.command_line import flags
from lora_parity_harness.engines.releases import at_least, require
from lora_parity_harness.model_files import model_config, stored_config
from lora_parity_harness.protocol import Setup
from lora_parity_harness.variations import config_of, tensor_shapes

#: Every release that is told its targets can put an adapter on these modules.
KNOWN_TARGETS = {
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "qkv_proj",
    "gate_up_proj",
    "embed_tokens",
    "lm_head",
}
#: From this release on, adapters can be loaded one by one. A bad one that is given at the start ends the process.
LOADS_LATER = "0.4.9.post3"
#: The argument for the number of adapters in a batch, before 1.0 and from then on.
OLD_SLOTS_KEYWORD = "max_loras_per_batch"
SLOTS_KEYWORD = "max_device_loras"
#: SGLang's name for each attention backend that a spec can name.
ATTENTIONS = {"flash_attention": "fa3", "flashinfer": "flashinfer", "sdpa": "torch_native", "triton": "triton"}
SUPPORTED_SETTINGS = (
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
#: SGLang takes the values of these settings as they are, under these names.
RENAMED_SETTINGS = {"tensor_parallel": "tp_size", "eager": "disable_cuda_graph", "lora_backend": "lora_backend"}
#: A model has images, or layers with a state in the place of keys and values, if a key of its config starts like this.
UNUSUAL_CACHE_KEYS = r"vision_config|audio_config|linear_|mamba|ssm_|conv_|hybrid_"
CPU_ARGUMENTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "disable_overlap_schedule": True,
    # Otherwise sliding-window layers get only a share of the small cache, which may be less than one window.
    "disable_hybrid_swa_memory": True,
    "mem_fraction_static": 0.8,
}


def arguments(setup: Setup) -> dict[str, Any]:
    """Returns the keyword arguments of `sglang.Engine`, and sets the environment variables that its processes need."""
    keywords: dict[str, Any] = {
        "model_path": setup.model,
        "tokenizer_path": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "context_length": spec_settings.context_limit(setup),
        "host": "127.0.0.1",
    }
    if setup.adapters:
        keywords.update(_lora_arguments(setup))
    return {**keywords, **arguments_beside_a_command(setup)}


def arguments_beside_a_command(setup: Setup) -> dict[str, Any]:
    """Returns what this machine needs and what the spec sets. Only these are added to a command of the user's."""
    # torch's TCP store would listen on every interface.
    os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tempfile.mkdtemp()}/store")
    keywords: dict[str, Any] = {}
    if setup.dtype != "auto":
        keywords["dtype"] = setup.dtype
    if setup.device == "cpu":
        require("sglang", "0.5.0", "running on the CPU")
        keywords.update(CPU_ARGUMENTS, max_total_tokens=4 * setup.context)
        keywords["context_length"] = spec_settings.context_limit(setup)
        if _runs_without_cache(setup):
            keywords["disable_radix_cache"] = True
        if setup.interpreted:
            del keywords["lora_backend"]
        if "model_impl" not in setup.options and "--model-impl" not in (setup.server_flags or ()):
            os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(_other_architectures(setup.model)))
    return {**keywords, **_setting_arguments(setup), **setup.options}


def _runs_without_cache(setup: Setup) -> bool:
    """Returns whether the harness turns the prefix cache off. On the CPU it is on only for text and plain attention."""
    if setup.device != "cpu" or "prefix_caching" in setup.settings or "disable_radix_cache" in setup.options:
        return False
    return any(re.match(UNUSUAL_CACHE_KEYS, key) for key in {**stored_config(setup.model), **model_config(setup.model)})


def require_usual_cache(setup: Setup) -> None:
    """Raises Lacking if the harness has turned off a prefix cache that the user's engine would have."""
    if _runs_without_cache(setup) and "--disable-radix-cache" not in (setup.server_flags or ()):
        raise Lacking("without a GPU, this tool turns SGLang's prefix cache off for such a model")


def server_flags(keywords: dict[str, Any]) -> list[str]:
    """Returns keyword arguments as the flags of this release's server."""
    as_flags = dict(keywords)
    # From 1.0 the server has one switch for each phase. `Engine` still takes the old keyword.
    if at_least("sglang", "1") and as_flags.pop("disable_cuda_graph", False):
        as_flags.update(disable_decode_cuda_graph=True, disable_prefill_cuda_graph=True)
    return flags(as_flags)


def flags_for_settings(setup: Setup) -> list[str]:
    """Returns the flags that give a server the spec's `settings`."""
    return server_flags(_setting_arguments(setup))


def given_at_start(setup: Setup) -> dict[str, str]:
    """Returns the name of each adapter's folder in the releases that can't load one later, and otherwise nothing."""
    if at_least("sglang", LOADS_LATER):
        return {}
    return spec_settings.numbered_names(setup.adapters)


def adapter_slots(keywords: dict[str, Any]) -> int:
    """Returns the number of adapters that one batch can hold, when SGLang is started with these arguments."""
    return max(int(keywords.get(OLD_SLOTS_KEYWORD, 0)), int(keywords.get(SLOTS_KEYWORD, 0)))


def _lora_arguments(setup: Setup) -> dict[str, Any]:
    slots_keyword = SLOTS_KEYWORD if at_least("sglang", "1") else OLD_SLOTS_KEYWORD
    # The base model takes a slot too.
    keywords: dict[str, Any] = {slots_keyword: spec_settings.ADAPTER_SLOTS + 1}
    names = given_at_start(setup)
    if names:
        keywords["lora_paths"] = [f"{name}={folder}" for folder, name in names.items()]
    else:
        keywords["enable_lora"] = True
        keywords["max_lora_rank"] = spec_settings.highest_rank(setup.adapters)
        keywords["lora_target_modules"] = _target_modules(setup.adapters)
    if setup.settings.get("prefix_caching"):
        require("sglang", "0.5.0", "prefix caching with adapters")
    if setup.settings.get("eager") is False:
        require("sglang", "0.4.6.post2", "CUDA graphs with adapters")
    if not at_least("sglang", "0.5"):
        keywords["disable_radix_cache"] = True
    if not at_least("sglang", "0.4.6.post2"):
        keywords["disable_cuda_graph"] = True
    return keywords


def _target_modules(adapters: list[str]) -> list[str]:
    """Returns the adapters' modules, as a user would give them. `all` crashes some models, so it is the last resort."""
    paths: list[str] = []
    for folder in adapters:
        listed = config_of(folder).get("target_modules")
        if isinstance(listed, list):
            paths += map(str, listed)
        # SGLang will say what is wrong with a file that can't be read.
        with contextlib.suppress(Exception):
            paths += [key.split(".lora_")[0] for key in tensor_shapes(folder) if ".lora_" in key]
    names = {path.rpartition(".")[2] for path in paths}
    if names and names <= KNOWN_TARGETS:
        return sorted(names)
    return ["all"]


def _setting_arguments(setup: Setup) -> dict[str, Any]:
    """Returns the arguments for the spec's settings."""
    settings = spec_settings.checked_settings(setup, SUPPORTED_SETTINGS, "SGLang")
    keywords = {keyword: settings[name] for name, keyword in RENAMED_SETTINGS.items() if name in settings}
    if "lora_backend" in settings:
        require("sglang", "0.4.2.post2", "choosing a LoRA backend")
    if "attention" in settings:
        keywords["attention_backend"] = spec_settings.attention_name(settings["attention"], ATTENTIONS, "SGLang")
    if keywords.get("attention_backend") == "fa3":
        require("sglang", "0.4.4.post2", "FlashAttention")
    if "prefix_caching" in settings:
        keywords["disable_radix_cache"] = not settings["prefix_caching"]
    if settings.get("tokenizer_mode") == "slow":
        keywords["tokenizer_mode"] = "slow"
    quantization = spec_settings.quantization_method(setup)
    if quantization:
        keywords["quantization"] = quantization
    if quantization == "bitsandbytes":
        keywords["load_format"] = "bitsandbytes"
    rope_key = "rope_parameters" if at_least("transformers", "5") else "rope_scaling"
    changes = spec_settings.config_changes(setup, rope_key, ["rope_type"])
    if changes:
        keywords["json_model_override_args"] = json.dumps(changes)
    return keywords


def _other_architectures(model: str) -> list[str]:
    """Returns SGLang's model files that don't define this model's architecture, if another one does.

    Importing them all doubles the time that it takes to start.
    """
    config = json.loads(Path(model, "config.json").read_bytes())
    architectures = config.get("architectures") or []
    package = importlib.util.find_spec("sglang")
    package_file = package.origin if package and package.origin else ""
    needed = []
    others = []
    for file in Path(package_file).parent.glob("srt/models/*.py"):
        source = file.read_text("utf-8")
        if any(f"class {architecture}(" in source for architecture in architectures):
            needed.append(file.stem)
        else:
            others.append(file.stem)
    return sorted(others) if needed else []
