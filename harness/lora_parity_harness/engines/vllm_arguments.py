"""The arguments with which each release of vLLM starts. Its offline engine and its server take the same ones."""

from __future__ import annotations

import os
from typing import Any

from lora_parity_harness.engines import spec_settings
from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.engines.command_line import flags
from lora_parity_harness.engines.releases import at_least, require
from lora_parity_harness.model_files import longrope_length, model_config
from lora_parity_harness.protocol import Setup
from lora_parity_harness.variations import config_of, tensor_shapes

#: The ranks that LoRA can be set up for, each with the first release that takes it.
RANKS = {8: "0", 16: "0", 32: "0", 64: "0", 128: "0.5.5", 256: "0.5.5", 320: "0.8", 512: "0.8"}
#: For each attention backend, vLLM's name for it from each release on. It is None where the backend is gone.
ATTENTIONS: dict[str, dict[str, str | None]] = {
    "flash_attention": {"0": "FLASH_ATTN"},
    "flashinfer": {"0": "FLASHINFER"},
    "sdpa": {"0": "TORCH_SDPA", "0.12": None},
    "triton": {"0.8.2": "TRITON_ATTN_VLLM_V1", "0.11": "TRITON_ATTN"},
    "xformers": {"0": "XFORMERS", "0.12": None},
}
#: Releases before 0.13 take the attention backend from this environment variable.
ATTENTION_VARIABLE = "VLLM_ATTENTION_BACKEND"
#: This share of a GPU's memory is left for the GPU's context, and for other programs to grow into.
SPARE_SHARE = 0.08
SUPPORTED_SETTINGS = (
    "attention",
    "tensor_parallel",
    "quantization",
    "rope_scaling",
    "sliding_window",
    "prefix_caching",
    "eager",
    "tokenizer_mode",
)
#: vLLM takes the values of these settings as they are, under another name.
RENAMED_SETTINGS = {"tensor_parallel": "tensor_parallel_size", "eager": "enforce_eager"}


def arguments(setup: Setup) -> dict[str, Any]:
    """Returns the keyword arguments of `vllm.LLM`, and sets the variable through which older releases take one."""
    keywords: dict[str, Any] = {
        "model": setup.model,
        "tokenizer": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "max_model_len": spec_settings.context_limit(setup),
    }
    if setup.device == "cuda" and longrope_length(model_config(setup.model)):
        # vLLM chooses between LongRoPE's factors by this length, so it stays what a user gets.
        del keywords["max_model_len"]
    if setup.adapters:
        keywords.update(_lora_arguments(setup))
    return {**keywords, **arguments_beside_a_command(setup)}


def arguments_beside_a_command(setup: Setup) -> dict[str, Any]:
    """Returns what this machine needs and what the spec sets. Only these are added to a command of the user's."""
    keywords: dict[str, Any] = {}
    if setup.free_share:
        keywords["gpu_memory_utilization"] = round(setup.free_share - SPARE_SHARE, 2)
    if setup.dtype != "auto":
        keywords["dtype"] = setup.dtype
    if setup.device == "cpu":
        length = spec_settings.context_limit(setup)
        # The start-up trial runs a full batch, which takes minutes at the default size.
        keywords.update(max_model_len=length, enforce_eager=True, max_num_seqs=16)
        keywords["max_num_batched_tokens"] = max(16, length)
    if setup.interpreted and not setup.adapters and at_least("vllm", "0.27"):
        # With adapters it takes this one by itself.
        keywords["moe_backend"] = "triton"
    return {**keywords, **_setting_arguments(setup), **_config_arguments(setup), **setup.options}


def server_flags(keywords: dict[str, Any]) -> list[str]:
    """Returns keyword arguments as the flags of this release's server."""
    negatable = ["enable_prefix_caching"] if at_least("vllm", "0.6.5") else []
    return flags(keywords, negatable)


def flags_for_settings(setup: Setup) -> list[str]:
    """Returns the flags that give a server the spec's `settings`."""
    return server_flags({**_setting_arguments(setup), **_config_arguments(setup)})


def expert_layout(setup: Setup, folder: str) -> dict[str, bool]:
    """Returns the keyword which says that an adapter has the experts' weights in one tensor, if it needs that.

    A request must say so when the option `enable_mixed_moe_lora_format` is on.
    """
    if not setup.options.get("enable_mixed_moe_lora_format"):
        return {}
    is_fused = any(".experts.lora_" in key or ".experts.base_layer." in key for key in tensor_shapes(folder))
    return {"is_3d_lora_weight": True} if is_fused else {}


def _lora_arguments(setup: Setup) -> dict[str, Any]:
    if setup.device == "cuda" and setup.dtype == "float32":
        raise Refusal("vLLM's LoRA kernels for the GPU take float16 or bfloat16, not float32")
    rank = _max_lora_rank(setup.adapters)
    keywords = {"enable_lora": True, "max_lora_rank": rank, "max_loras": spec_settings.ADAPTER_SLOTS}
    # LoRA on lm_head would forbid prompt logprobs with this on, so it is only for the input embeddings.
    adapts_embeddings = any("embed_tokens" in str(config_of(folder).get("target_modules")) for folder in setup.adapters)
    if at_least("vllm", "0.35") and adapts_embeddings:
        keywords["enable_lora_embedding_modules"] = True
    return keywords


def _max_lora_rank(adapters: list[str]) -> int:
    """Returns the lowest of this release's ranks that fits all adapters, or else its highest.

    An adapter with a higher rank than that is refused alone, when it is loaded.
    """
    offered = [rank for rank, first_release in RANKS.items() if at_least("vllm", first_release)]
    needed = spec_settings.highest_rank(adapters)
    return next((rank for rank in offered if rank >= needed), offered[-1])


def _attention_names(device: str) -> dict[str, str]:
    """Returns vLLM's name for each attention backend that this release has on the device."""
    names = {}
    for backend, names_by_release in ATTENTIONS.items():
        names_so_far = [name for release, name in names_by_release.items() if at_least("vllm", release)]
        current_name = names_so_far[-1] if names_so_far else None
        if current_name:
            names[backend] = current_name
    if device != "cpu":
        # TORCH_SDPA was never for a GPU.
        names.pop("sdpa", None)
    return names


def _setting_arguments(setup: Setup) -> dict[str, Any]:
    """Returns the arguments for the spec's settings, except those that change the model's config."""
    settings = spec_settings.checked_settings(setup, SUPPORTED_SETTINGS, "vLLM")
    keywords = {keyword: settings[name] for name, keyword in RENAMED_SETTINGS.items() if name in settings}
    if "attention" in settings:
        require("vllm", "0.4.1", "choosing an attention backend")
        backend = spec_settings.attention_name(settings["attention"], _attention_names(setup.device), "vLLM")
        if at_least("vllm", "0.13"):
            keywords["attention_backend"] = backend
        else:
            os.environ[ATTENTION_VARIABLE] = backend
    if settings.get("prefix_caching"):
        require("vllm", "0.4.0", "prefix caching")
    if "prefix_caching" in settings and at_least("vllm", "0.4"):
        keywords["enable_prefix_caching"] = settings["prefix_caching"]
    if settings.get("tokenizer_mode") == "slow":
        keywords["tokenizer_mode"] = "slow"
    quantization = spec_settings.quantization_method(setup)
    if quantization:
        keywords["quantization"] = quantization
    if quantization == "bitsandbytes":
        require("vllm", "0.5.0", "bitsandbytes")
        keywords["load_format"] = "bitsandbytes"
    return keywords


def _config_arguments(setup: Setup) -> dict[str, Any]:
    """Returns the arguments that change the model's sliding window and RoPE scaling."""
    rope_key = "rope_parameters" if at_least("vllm", "0.11.1") else "rope_scaling"
    has_overrides = at_least("vllm", "0.6.4")
    type_keys = ["rope_type"] if has_overrides else ["rope_type", "type"]
    changes = spec_settings.config_changes(setup, rope_key, type_keys)

    keywords: dict[str, Any] = {}
    if "sliding_window" in changes and changes["sliding_window"] is None:
        require("vllm", "0.4.3", "turning the sliding window off")
        keywords["disable_sliding_window"] = True
        del changes["sliding_window"]
    if not has_overrides and changes.get(rope_key):
        require("vllm", "0.4.3", "RoPE scaling")
        keywords[rope_key] = changes.pop(rope_key)
    if changes:
        require("vllm", "0.6.4", f"changing the model's {' and '.join(changes)}")
        keywords["hf_overrides"] = changes
    return keywords
