"""vLLM's engine arguments in each release, for the offline class and the server alike."""

from __future__ import annotations

import os
from typing import Any

from lora_parity_harness.engines import settings
from lora_parity_harness.engines.base import SLOTS, Refusal, context_limit, highest_rank, release, require
from lora_parity_harness.protocol import Setup
from lora_parity_harness.variations import config_of

#: The ranks that LoRA can be set up for, each with the first release that takes it.
RANKS = {8: (0,), 16: (0,), 32: (0,), 64: (0,), 128: (0, 5, 5), 256: (0, 5, 5), 320: (0, 8), 512: (0, 8)}
ATTENTIONS = {
    "flash_attention": "FLASH_ATTN",
    "flashinfer": "FLASHINFER",
    "sdpa": "TORCH_SDPA",
    "triton": "TRITON_ATTN",
    "xformers": "XFORMERS",
}
SETTINGS = (
    "attention",
    "tensor_parallel",
    "quantization",
    "rope_scaling",
    "sliding_window",
    "prefix_caching",
    "eager",
    "tokenizer_mode",
)


def arguments(setup: Setup) -> dict[str, Any]:
    """Also sets the variables through which older releases take some of them."""
    chosen: dict[str, Any] = {
        "model": setup.model,
        "tokenizer": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "max_model_len": context_limit(setup),
    }
    if setup.dtype != "auto":
        chosen["dtype"] = setup.dtype
    if setup.adapters:
        chosen.update(_lora(setup))
    if setup.device == "cpu":
        # The start-up trial runs a full batch, which takes minutes at the default size.
        chosen.update(enforce_eager=True, max_num_seqs=16, max_num_batched_tokens=max(16, chosen["max_model_len"]))
    return {**chosen, **_settings(setup), **_config(setup), **setup.options}


def _lora(setup: Setup) -> dict[str, Any]:
    if setup.device == "cuda" and setup.dtype == "float32":
        raise Refusal("vLLM's LoRA kernels for the GPU take float16 or bfloat16, not float32")
    # An adapter with a higher rank than the release takes is refused alone, when it is loaded.
    ranks = [rank for rank, since in RANKS.items() if release("vllm") >= since]
    rank = next((rank for rank in ranks if rank >= highest_rank(setup.adapters)), ranks[-1])
    chosen = {"enable_lora": True, "max_lora_rank": rank, "max_loras": SLOTS}
    # LoRA on lm_head would forbid prompt logprobs with this on, so it is only for the input embeddings.
    targets = [str(config_of(folder).get("target_modules")) for folder in setup.adapters]
    if release("vllm") >= (0, 35) and any("embed_tokens" in found for found in targets):
        chosen["enable_lora_embedding_modules"] = True
    return chosen


def _settings(setup: Setup) -> dict[str, Any]:
    given = settings.only(setup, SETTINGS, "vLLM")
    names = {"tensor_parallel": "tensor_parallel_size", "eager": "enforce_eager"}
    chosen = {own: given[name] for name, own in names.items() if name in given}
    if "attention" in given:
        require("vllm", (0, 4, 1), "choosing an attention backend")
        backend = settings.attention(given["attention"], ATTENTIONS, "vLLM")
        if release("vllm") >= (0, 13):
            chosen["attention_backend"] = backend
        else:
            os.environ["VLLM_ATTENTION_BACKEND"] = backend
    if given.get("prefix_caching"):
        require("vllm", (0, 4, 0), "prefix caching")
    if "prefix_caching" in given and release("vllm") >= (0, 4):
        chosen["enable_prefix_caching"] = given["prefix_caching"]
    if given.get("tokenizer_mode") == "slow":
        chosen["tokenizer_mode"] = "slow"
    if quantization := settings.quantization(setup):
        chosen["quantization"] = quantization
    if quantization == "bitsandbytes":
        require("vllm", (0, 5, 0), "bitsandbytes")
        chosen["load_format"] = "bitsandbytes"
    return chosen


def _config(setup: Setup) -> dict[str, Any]:
    version = release("vllm")
    key = "rope_parameters" if version >= (0, 11, 1) else "rope_scaling"
    changes = settings.config_changes(setup, key, ["rope_type"] if version >= (0, 6, 4) else ["rope_type", "type"])
    chosen: dict[str, Any] = {}
    if changes.get("sliding_window", 1) is None:
        require("vllm", (0, 4, 3), "turning the sliding window off")
        chosen["disable_sliding_window"] = True
        del changes["sliding_window"]
    if version < (0, 6, 4) and changes.get(key):
        require("vllm", (0, 4, 3), "RoPE scaling")
        chosen[key] = changes.pop(key)
    if changes:
        require("vllm", (0, 6, 4), f"changing the model's {' and '.join(changes)}")
        chosen["hf_overrides"] = changes
    return chosen


def generation_names() -> dict[str, str]:
    names = {
        "max_new_tokens": "max_tokens",
        "repetition_penalty": "repetition_penalty",
        "eos_token_id": "stop_token_ids",
        "stop_strings": "stop",
    }
    return {**names, "min_new_tokens": "min_tokens"} if release("vllm") >= (0, 4) else names
