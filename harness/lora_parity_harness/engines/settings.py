"""What the engines share in translating the spec's `settings`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.model_files import model_config
from lora_parity_harness.protocol import Setup

#: Backends that have one name in a spec, whatever each engine calls them. Any other name is passed on as it is.
ATTENTIONS = ("eager", "sdpa", "flash_attention", "flashinfer", "triton", "xformers")
#: The value of each setting at which an engine that lacks it has nothing to do.
IDLE = {
    "merged": False,
    "autocast": False,
    "padding_side": "left",
    "prefix_caching": False,
    "eager": True,
    "tensor_parallel": 1,
}


def only(setup: Setup, known: Collection[str], engine: str) -> Mapping[str, Any]:
    """The settings, if the engine has them all. The harness applies `batch_size` itself."""
    for name, value in setup.settings.items():
        if name not in (*known, "batch_size") and (name not in IDLE or IDLE[name] != value):
            raise Refusal(f"{engine} has no equivalent of {name}: {value}")
    return setup.settings


def attention(name: str, names: Mapping[str, str], engine: str) -> str:
    if name in ATTENTIONS and name not in names:
        raise Refusal(f"{engine} has no {name} attention")
    return names.get(name, name)


def check_tokenizer(setup: Setup, tokenizer: Any) -> None:
    """The libraries silently take the other kind where they lack the one that is asked for."""
    mode = setup.settings.get("tokenizer_mode")
    if mode and bool(getattr(tokenizer, "is_fast", False)) != (mode == "fast"):
        raise Refusal(f"this release has no {mode} tokenizer for the model")


def quantization(setup: Setup) -> str | None:
    """bitsandbytes quantises as it loads. The others need a checkpoint that was made with them."""
    asked = setup.settings.get("quantization")
    stored = (model_config(setup.model).get("quantization_config") or {}).get("quant_method")
    if asked is None or asked == (stored or "none") or (asked == "bitsandbytes" and not stored):
        return None if asked == "none" else asked
    has = f"is quantised with {stored}" if stored else "is not quantised"
    raise Refusal(f"quantization is {asked}, but the checkpoint {has}; give this entry a `model` that fits")


def config_changes(setup: Setup, rope_key: str, type_keys: Collection[str]) -> dict[str, Any]:
    """RoPE scaling and the window, as keys of the model's config. The names of RoPE's keys change with releases."""
    changes: dict[str, Any] = {}
    window, scaling = setup.settings.get("sliding_window", True), setup.settings.get("rope_scaling", "model")
    if window is not True:
        changes["sliding_window"] = window or None
    if scaling == "model":
        return changes
    rope = dict(scaling) if isinstance(scaling, dict) else {}
    kinds = rope.pop("rope_type", None), rope.pop("type", None)
    rope.update(dict.fromkeys(type_keys, kinds[0] or kinds[1] or "default"))
    if rope_key == "rope_scaling":
        return {**changes, rope_key: rope if scaling != "none" else None}
    config = model_config(setup.model)
    theta = (config.get("rope_parameters") or config).get("rope_theta", 10000.0)
    return {**changes, rope_key: {"rope_theta": theta, **rope}}
