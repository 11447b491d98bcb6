"""The arguments with which each release of transformers loads a model."""

from __future__ import annotations

from typing import Any

from lora_parity_harness.engines.hf_quantisation import bitsandbytes_arguments
from lora_parity_harness.engines.releases import at_least, require
from lora_parity_harness.engines.spec_settings import attention_name, config_changes
from lora_parity_harness.model_files import model_config
from lora_parity_harness.protocol import Setup

#: transformers' name for each attention backend that a spec can name.
ATTENTIONS = {"eager": "eager", "sdpa": "sdpa", "flash_attention": "flash_attention_2"}


def arguments(setup: Setup) -> dict[str, Any]:
    """Returns the keyword arguments of `from_pretrained`, before the spec's `options` are added."""
    import torch

    keywords: dict[str, Any] = {"trust_remote_code": setup.trust_remote_code}
    if setup.dtype != "auto":
        dtype_key = "dtype" if at_least("transformers", "4.56") else "torch_dtype"
        keywords[dtype_key] = getattr(torch, setup.dtype)

    # Before 4.36, attention is eager without being asked.
    attention = setup.settings.get("attention")
    if attention and (attention != "eager" or at_least("transformers", "4.36")):
        require("transformers", "4.36.0", f"{attention} attention")
        keywords["attn_implementation"] = attention_name(attention, ATTENTIONS, "transformers")

    rope_key = "rope_parameters" if at_least("transformers", "5") else "rope_scaling"
    type_key = "rope_type" if at_least("transformers", "4.43") else "type"
    keywords.update(config_changes(setup, rope_key, [type_key]))

    keywords.update(bitsandbytes_arguments(setup))
    # A quantised model can't be moved. A run sees only the GPUs that it was given, and spreads its layers over them.
    is_quantised = "quantization_config" in keywords or "quantization_config" in model_config(setup.model)
    if setup.device == "cuda" and (is_quantised or torch.cuda.device_count() > 1):
        keywords["device_map"] = "auto"
    return keywords
