"""These rules turn a model's config.json into that of a miniature: a small model of the same architecture.

Layers and experts are only cut off at the end, never renumbered, so every name and pattern keeps its meaning.

The *stored* config is the file as it is written. The *resolved* config is the same with the defaults of its class.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lora_parity_harness.model_files import EXPERT_COUNTS

Config = dict[str, Any]

#: The names that transformers' configs have for each size.
HIDDEN = ("hidden_size", "n_embd", "d_model")
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads")
KEY_VALUE_HEADS = ("num_key_value_heads", "num_kv_heads")
MLP = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size_mlp")
ACTIVE_EXPERTS = ("num_experts_per_tok", "experts_per_token", "top_k_experts")
EXPERT_GROUPS = ("n_group", "topk_group")

#: A miniature's sizes. Its widths are unequal wherever the real ones are, so that a swapped or transposed tensor
#: doesn't fit by chance.
HEAD_SIZE = 32
HEAD_COUNT = 4
HIDDEN_SIZE = 160
FEWEST_EXPERTS = 4
MOST_EXPERT_GROUPS = 2
WIDTHS = {
    **dict.fromkeys(MLP, 352),
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 224,
    "q_lora_rank": 96,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
#: The sizes that go with the head size in latent and in linear attention.
HEAD_PARTS = {
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_head_dim": 32,
    "v_head_dim": 32,
    "kv_lora_rank": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
#: These sizes shrink in proportion to the head size.
LIKE_HEAD_SIZE = ("head_dim", "global_head_dim", "query_pre_attn_scalar", "rotary_dim")

#: The sizes of a vision or audio encoder. Its patches stay as they are, so the real model's processor fits it.
FEWEST_ENCODER_LAYERS = 2
ENCODER_SIZES = {**dict.fromkeys(HEADS, 2), **dict.fromkeys(MLP, 96), "head_dim": 32}
ENCODER_WIDTH = 64
#: These lists pick some of an encoder's layers, so they may name only layers that are left.
ENCODER_LAYER_LISTS = {"fullatt_block_indexes": [1], "deepstack_visual_indexes": [1]}


@dataclass(frozen=True)
class Needs:
    """Says what the adapters and the machine ask of a miniature."""

    layers: int = 2
    experts: int = FEWEST_EXPERTS
    #: Multiplies the widths and the number of heads.
    width: int = 1
    #: A GPU's attention kernels take only some head sizes, so there the heads stay as large as they are.
    real_head_size: bool = False
    encoder_layers: int = FEWEST_ENCODER_LAYERS


def size_of(config: Mapping[str, Any], names: tuple[str, ...]) -> int:
    """Returns the size that a config gives under the first of these names that has one, or 0 if none has."""
    for name in names:
        if _is_size(config.get(name)):
            size: int = config[name]
            return size
    return 0


def _is_size(value: object) -> bool:
    """Tells whether a value is a positive whole number. True is not one."""
    return type(value) is int and value > 0


def shrunk(stored: Config, resolved: Config, needs: Needs) -> Config:
    """Returns the miniature's config. It is spelt like the stored one, so that old releases can read it."""
    small = copy.deepcopy(stored)
    small.pop("quantization_config", None)

    stored_text = stored.get("text_config") or stored
    resolved_text = resolved.get("text_config") or resolved
    real_text = _with_defaults(stored_text, resolved_text)
    text_sizes = _text_sizes(real_text, needs)
    if "text_config" in small:
        _resize(small["text_config"], real_text, text_sizes)
        # A wrapper may repeat some of its language model's sizes at its top level.
        _resize(small, _with_defaults(stored, {}), text_sizes)
    else:
        _resize(small, real_text, text_sizes)

    for name in ("vision_config", "audio_config"):
        if isinstance(small.get(name), dict):
            _shrink_encoder(small[name], resolved.get(name) or {}, text_sizes["hidden_size"], needs.encoder_layers)
    return small


def _with_defaults(stored: Config, resolved: Config) -> Config:
    """Returns the values that hold for a model: the stored ones, and the resolved where those are missing or null."""
    given = {name: value for name, value in stored.items() if value is not None}
    return {**resolved, **given}


def _text_sizes(real: Config, needs: Needs) -> dict[str, int]:
    """Returns the sizes of the miniature's language model, under every name that a config might have for them."""
    real_width = size_of(real, HIDDEN)
    real_heads = size_of(real, HEADS)
    real_layers = size_of(real, LAYERS)
    if not (real_width and real_heads and real_layers):
        raise ValueError("its config has no known names for its width, its layers and its attention heads")
    real_head_size = _head_size_of(real)
    has_latent_attention = "qk_rope_head_dim" in real

    if needs.real_head_size:
        head_size = real_head_size
    elif has_latent_attention:
        head_size = HEAD_PARTS["qk_rope_head_dim"]
    else:
        head_size = HEAD_SIZE
    heads = HEAD_COUNT * needs.width
    # Many classes take the head size to be the width over the heads, where the real model allows that.
    if real_heads * real_head_size == real_width and not has_latent_attention:
        width = heads * head_size
    else:
        width = HIDDEN_SIZE * needs.width

    sizes = {name: size * needs.width for name, size in WIDTHS.items()}
    sizes |= dict.fromkeys(HIDDEN, width)
    sizes |= dict.fromkeys(HEADS, heads)
    sizes |= dict.fromkeys(KEY_VALUE_HEADS, _key_value_heads(real, heads))
    sizes |= dict.fromkeys(LAYERS, min(needs.layers, real_layers))
    if not needs.real_head_size:
        for name in LIKE_HEAD_SIZE:
            if real.get(name):
                sizes[name] = int(real[name] * head_size // real_head_size)
        sizes |= HEAD_PARTS
    sizes |= _expert_sizes(real, needs, width)
    return sizes


def _head_size_of(config: Config) -> int:
    """Returns the head size that a config states, or else its width over its number of heads."""
    return config.get("head_dim") or size_of(config, HIDDEN) // size_of(config, HEADS)


def _key_value_heads(real: Config, heads: int) -> int:
    """Returns how many key-value heads keep the real kind of attention: multi-head, multi-query or grouped-query."""
    real_key_value_heads = size_of(real, KEY_VALUE_HEADS)
    if real_key_value_heads == size_of(real, HEADS):
        return heads
    if real_key_value_heads == 1:
        return 1
    return heads // 2


def _expert_sizes(real: Config, needs: Needs, width: int) -> dict[str, int]:
    """Returns the sizes of the experts in a miniature of this width. A dense model has none."""
    real_experts = size_of(real, EXPERT_COUNTS)
    if not real_experts:
        return {}
    next_power_of_two = 1 << (needs.experts - 1).bit_length()
    experts = min(real_experts, next_power_of_two)
    real_groups = real.get("n_group") or 1

    sizes = dict.fromkeys(EXPERT_COUNTS, experts)
    # Every token goes to all of four experts. With a choice among them, rounding would decide near-ties.
    sizes |= dict.fromkeys(ACTIVE_EXPERTS, min(experts, FEWEST_EXPERTS))
    sizes |= dict.fromkeys(EXPERT_GROUPS, min(real_groups, MOST_EXPERT_GROUPS))

    # An adapter doesn't say which way round it takes a square matrix of the experts, so that stays square.
    mlp_name = "moe_intermediate_size" if real.get("moe_intermediate_size") else "intermediate_size"
    real_mlp_width = real.get(mlp_name, 0)
    real_width = size_of(real, HIDDEN)
    if real_width in (real_mlp_width, 2 * real_mlp_width):
        sizes[mlp_name] = width * real_mlp_width // real_width
    return sizes


def _shrink_encoder(section: Config, resolved: Config, text_width: int, layers: int) -> None:
    """Shrinks an encoder's section of a config in place, to go with a language model of this width."""
    real = _with_defaults(section, resolved)
    sizes = ENCODER_SIZES | dict.fromkeys(LAYERS, min(layers, size_of(real, LAYERS) or layers))
    sizes["embed_dim"] = ENCODER_WIDTH
    # Where there is an `embed_dim`, that is the encoder's own width, and `hidden_size` the one that it hands on.
    sizes["hidden_size"] = text_width if "embed_dim" in real else ENCODER_WIDTH
    sizes["out_hidden_size"] = text_width
    _resize(section, real, sizes)
    for name, chosen_layers in ENCODER_LAYER_LISTS.items():
        if real.get(name):
            section[name] = chosen_layers


def _resize(section: Config, real: Config, sizes: dict[str, int]) -> None:
    """Writes those `sizes` that the real model has into a section of a config, and fits the section's lists to them."""
    real_layers = size_of(real, LAYERS)
    for name, value in list(section.items()):
        if _is_per_layer_list(name, value, real_layers):
            section[name] = value[: sizes["num_hidden_layers"]]

    for name, size in sizes.items():
        if _is_size(real.get(name)):
            section[name] = size

    if size_of(real, HEADS):
        real_head_size = _head_size_of(real) or 1
        head_ratio = _head_size_of(section) / real_head_size
        for name in ("rope_scaling", "rope_parameters"):
            _resize_rope(section.get(name) or {}, head_ratio)


def _is_per_layer_list(name: str, value: object, layer_count: int) -> bool:
    # A list of tokens or of architectures can have that length only by chance.
    if "token" in name or name == "architectures":
        return False
    return isinstance(value, list) and len(value) == layer_count


def _resize_rope(rope: Config, head_ratio: float) -> None:
    """Fits the lists of a rotary embedding, in place, to heads that are `head_ratio` times as large as the real."""
    # These lists have one value for each frequency.
    for name in rope.keys() & {"short_factor", "long_factor"}:
        factors = rope[name]
        frequency_count = round(len(factors) * head_ratio)
        rope[name] = [factors[int(index / head_ratio)] for index in range(frequency_count)]

    # This list divides the frequencies into sections. The first takes those that rounding leaves over.
    sections = rope.get("mrope_section")
    if sections:
        later_sections = [max(1, int(count * head_ratio)) for count in sections[1:]]
        frequency_count = round(sum(sections) * head_ratio)
        rope["mrope_section"] = [frequency_count - sum(later_sections), *later_sections]


def changes(stored: Config, resolved: Config, small: Config, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yields the dotted path of each size that differs in the config `small`, with its real and its new value."""
    real = _with_defaults(stored, resolved)
    for name, value in small.items():
        if isinstance(value, dict) and name.endswith("_config"):
            stored_section = stored.get(name) or {}
            resolved_section = resolved.get(name) or {}
            yield from changes(stored_section, resolved_section, value, f"{path}{name}.")
        elif _is_size(value) and name in real and real[name] != value:
            yield path + name, [real[name], value]
