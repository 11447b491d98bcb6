"""Loads a model with bitsandbytes as a QLoRA trainer does."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import Any

from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.engines.releases import require
from lora_parity_harness.engines.spec_settings import quantization_method
from lora_parity_harness.model_files import BITSANDBYTES, BITSANDBYTES_KEYS, bitsandbytes_format, model_config
from lora_parity_harness.protocol import Setup

#: transformers can load with bitsandbytes on the CPU from this release of it on.
FIRST_RELEASE_FOR_CPU = "0.48.0"


def model_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that `from_pretrained` takes itself."""
    return {name: value for name, value in options.items() if not name.startswith(BITSANDBYTES_KEYS)}


def bitsandbytes_arguments(setup: Setup) -> dict[str, Any]:
    """Returns the arguments of `from_pretrained` that bitsandbytes needs. There are none if it is not used."""
    method = quantization_method(setup, BITSANDBYTES)
    is_stored = bitsandbytes_format(model_config(setup.model)) is not None
    quantises = method in BITSANDBYTES and not is_stored
    options = {name: value for name, value in setup.options.items() if name.startswith(BITSANDBYTES_KEYS)}
    if options and not quantises:
        raise Refusal(f"{', '.join(options)} would have no effect, since the model is not quantised as it is loaded")
    if not quantises and not is_stored:
        return {}
    if method is None and importlib.util.find_spec("bitsandbytes") is None:
        raise Refusal("the checkpoint is quantised; give this entry `settings: {quantization: bitsandbytes}`")

    keywords: dict[str, Any] = {}
    if setup.device == "cpu":
        require("bitsandbytes", FIRST_RELEASE_FOR_CPU, "quantisation on the CPU")
        # transformers would otherwise take any GPU that it sees.
        keywords["device_map"] = {"": "cpu"}
    if quantises:
        keywords["quantization_config"] = _config(str(method), setup.dtype, options)
    return keywords


def _config(method: str, dtype: str, options: Mapping[str, Any]) -> Any:
    """Returns the config for a method. `bitsandbytes` means NF4, where transformers' own default would be FP4.

    Four bits come with double quantisation, as in the QLoRA paper, and as vLLM and SGLang quantise.
    """
    import torch
    import transformers

    if method == "int8":
        return transformers.BitsAndBytesConfig(**{"load_in_8bit": True, **options})
    keywords = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "fp4" if method == "fp4" else "nf4",
        "bnb_4bit_use_double_quant": True,
    }
    if dtype != "auto":
        keywords["bnb_4bit_compute_dtype"] = getattr(torch, dtype)
    return transformers.BitsAndBytesConfig(**{**keywords, **options})


def four_bit_layers(model: Any) -> dict[str, Any]:
    """Returns the model's layers that bitsandbytes holds in four bits, by their names."""
    layers = {}
    for name, layer in model.named_modules():
        if getattr(getattr(layer, "weight", None), "quant_state", None) is not None:
            layers[name] = layer
    return layers


def compute_in_dtype(model: Any, setup: Setup) -> None:
    """Makes a model that bitsandbytes holds compute in the run's dtype, unless the options name another for its layers.

    A stored checkpoint keeps its own dtype, and some processors get a kernel in bfloat16. With either, a run in
    float32 would round more coarsely than the tolerances that are measured on it assume.
    """
    import torch

    layers = four_bit_layers(model)
    if setup.dtype != "auto" and bitsandbytes_format(model_config(setup.model)):
        for parameter in model.parameters():
            # Packed weights can be stored as floats too.
            if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
                parameter.data = parameter.data.to(getattr(torch, setup.dtype))
    for layer in layers.values():
        layer.support_avx512bf16_for_cpu = False
        layer.weight.quant_state.dtype = model.dtype
        if "bnb_4bit_compute_dtype" not in setup.options:
            layer.compute_dtype = model.dtype
            layer.compute_type_is_set = True
