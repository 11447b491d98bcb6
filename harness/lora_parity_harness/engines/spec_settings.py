"""The steps that the engines share as they turn a setup, and the spec's `settings` in it, into their arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.model_files import BITSANDBYTES, bitsandbytes_format, model_config, positions
from lora_parity_harness.protocol import Setup
from lora_parity_harness.variations import config_of

#: A serving engine holds this many adapters at once, unless the spec says otherwise. With one, no batch would mix two.
ADAPTER_SLOTS = 2
#: These backends have one name in a spec, whatever each engine calls them. Any other name is passed on as it is.
COMMON_ATTENTIONS = ("eager", "sdpa", "flash_attention", "flashinfer", "triton", "xformers")
#: The value of each setting at which an engine that lacks it has nothing to do.
IDLE_VALUES = {
    "kernels": "native",
    "merged": False,
    "autocast": False,
    "padding_side": "left",
    "prefix_caching": False,
    "eager": True,
    "tensor_parallel": 1,
}


def context_limit(setup: Setup) -> int:
    """Returns the number of tokens to make room for, which is never more than the model takes."""
    return min(setup.context, positions(setup.model) or setup.context)


def highest_rank(adapters: Iterable[str]) -> int:
    """Returns the highest rank that any of the adapters' configs names."""
    ranks: list[object] = [1]
    for folder in adapters:
        config = config_of(folder)
        rank_pattern = config.get("rank_pattern") or {}
        ranks += [config.get("r"), *rank_pattern.values()]
    return max(rank for rank in ranks if isinstance(rank, int))


def numbered_names(adapters: Iterable[str]) -> dict[str, str]:
    """Returns a name for each adapter's folder, for an engine that takes its adapters when it starts."""
    return {folder: f"adapter-{number}" for number, folder in enumerate(adapters, 1)}


def checked_settings(setup: Setup, supported: Collection[str], engine: str) -> Mapping[str, Any]:
    """Returns the spec's settings, or refuses one that the engine lacks. The harness applies `batch_size` itself."""
    for name, value in setup.settings.items():
        if name in supported or name == "batch_size":
            continue
        if name not in IDLE_VALUES or IDLE_VALUES[name] != value:
            raise Refusal(f"{engine} has no equivalent of {name}: {value}")
    return setup.settings


def attention_name(name: str, engine_names: Mapping[str, str], engine: str) -> str:
    """Returns an engine's name for the attention backend that a spec names."""
    if name in COMMON_ATTENTIONS and name not in engine_names:
        raise Refusal(f"{engine} has no {name} attention")
    return engine_names.get(name, name)


def check_tokenizer(setup: Setup, tokenizer: Any) -> None:
    """Refuses a tokenizer that is not of the kind asked for. The libraries silently take the other if they lack it."""
    mode = setup.settings.get("tokenizer_mode")
    if not mode:
        return
    is_fast = bool(getattr(tokenizer, "is_fast", False))
    if is_fast != (mode == "fast"):
        raise Refusal(f"this release has no {mode} tokenizer for the model")


def quantization_method(setup: Setup, while_loading: Collection[str] = ("bitsandbytes",)) -> str | None:
    """Returns the quantisation to tell the engine of, if any.

    The engine can apply the methods in `while_loading` itself. The others need a checkpoint that was made with them.
    """
    asked: str | None = setup.settings.get("quantization")
    if asked is None:
        return None
    stored_config = model_config(setup.model).get("quantization_config") or {}
    stored = stored_config.get("quant_method")
    stored_format = bitsandbytes_format(model_config(setup.model))
    if asked in BITSANDBYTES and asked not in while_loading:
        raise Refusal(f"this engine doesn't take {asked}; give it `bitsandbytes`, which is NF4 or what is stored")
    if stored and asked in (stored, stored_format):
        return str(stored)
    if not stored and asked in ("none", *while_loading):
        return None if asked == "none" else asked
    state = f"is quantised with {stored}" if stored else "is not quantised"
    if stored_format:
        state += f", to {stored_format}"
    raise Refusal(f"quantization is {asked}, but the checkpoint {state}; give this entry a `model` that fits")


def config_changes(setup: Setup, rope_key: str, type_keys: Collection[str]) -> dict[str, Any]:
    """Returns the keys of the model's config that the settings `sliding_window` and `rope_scaling` change.

    The names of RoPE's keys change with releases. `rope_key` holds its parameters, and `type_keys` name its type.
    """
    changes: dict[str, Any] = {}
    window = setup.settings.get("sliding_window", True)
    if window is not True:
        changes["sliding_window"] = window or None
    scaling = setup.settings.get("rope_scaling", "model")
    if scaling == "model":
        return changes

    parameters = _rope_parameters(scaling, type_keys)
    if rope_key == "rope_scaling":
        changes[rope_key] = None if scaling == "none" else parameters
    else:
        # The newer key holds the base frequency too, which must not be lost.
        config = model_config(setup.model)
        stored_parameters = config.get("rope_parameters") or config
        changes[rope_key] = {"rope_theta": stored_parameters.get("rope_theta", 10000.0), **parameters}
    return changes


def _rope_parameters(scaling: object, type_keys: Collection[str]) -> dict[str, Any]:
    """Returns the spec's RoPE scaling with its type under each of the `type_keys`, however the spec named it."""
    parameters = dict(scaling) if isinstance(scaling, dict) else {}
    under_new_name = parameters.pop("rope_type", None)
    under_old_name = parameters.pop("type", None)
    for key in type_keys:
        parameters[key] = under_new_name or under_old_name or "default"
    return parameters
