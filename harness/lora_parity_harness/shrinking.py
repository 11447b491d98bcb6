"""Rules that turn a model's config.json into that of a small model of the same architecture.

Layers and experts are only cut off at the end, never renumbered, so every name and pattern keeps its meaning.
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

#: Widths are unequal wherever the real ones are, so that a swapped or transposed tensor doesn't fit by chance.
HEAD_SIZE, HEAD_COUNT, HIDDEN_SIZE, FEWEST_EXPERTS = 32, 4, 160, 4
WIDTHS = {
    **dict.fromkeys(MLP, 352),
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 224,
    "q_lora_rank": 96,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
#: What goes with the head size in latent and in linear attention.
HEAD_PARTS = {
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "qk_head_dim": 32,
    "v_head_dim": 32,
    "kv_lora_rank": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
#: These shrink in proportion to the head size.
LIKE_HEAD_SIZE = ("head_dim", "global_head_dim", "query_pre_attn_scalar", "rotary_dim")
#: A vision or audio encoder. Only text is run, so it just has to load.
ENCODER = {**dict.fromkeys(LAYERS, 2), **dict.fromkeys(HEADS, 2), **dict.fromkeys(MLP, 96), "head_dim": 32}
ENCODER_WIDTH = 64
ENCODER_LAYERS = {"fullatt_block_indexes": [1], "deepstack_visual_indexes": [1]}


@dataclass(frozen=True)
class Needs:
    """What the adapters and the machine ask of a miniature."""

    layers: int = 2
    experts: int = FEWEST_EXPERTS
    #: Multiplies the widths and the number of heads.
    width: int = 1
    #: A GPU's attention kernels take only some head sizes, so there they stay as they are.
    real_head_size: bool = False


def size_of(config: Mapping[str, Any], names: tuple[str, ...]) -> int:
    return next((config[name] for name in names if _is_size(config.get(name))), 0)


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def shrunk(stored: Config, resolved: Config, needs: Needs) -> Config:
    """`resolved` is the same config with its class's defaults. The result is spelt like `stored`, for old releases."""
    small = copy.deepcopy(stored)
    small.pop("quantization_config", None)
    text = _known(stored.get("text_config") or stored, resolved.get("text_config") or resolved)
    sizes = _text_sizes(text, needs)
    if "text_config" in small:
        _resize(small["text_config"], text, sizes)
    _resize(small, _known(stored, {}) if "text_config" in small else text, sizes)
    for name in ("vision_config", "audio_config"):
        if isinstance(small.get(name), dict):
            known = _known(small[name], resolved.get(name) or {})
            _resize(small[name], known, _encoder_sizes(known, sizes["hidden_size"]))
            small[name].update({key: value for key, value in ENCODER_LAYERS.items() if known.get(key)})
    return small


def _known(stored: Config, resolved: Config) -> Config:
    return {**resolved, **{name: value for name, value in stored.items() if value is not None}}


def _text_sizes(real: Config, needs: Needs) -> dict[str, int]:
    hidden, heads = size_of(real, HIDDEN), size_of(real, HEADS)
    if not (hidden and heads and size_of(real, LAYERS)):
        raise ValueError("its config has no known names for its width, its layers and its attention heads")
    head = real.get("head_dim") or hidden // heads
    latent = "qk_rope_head_dim" in real
    new_head = head if needs.real_head_size else HEAD_PARTS["qk_rope_head_dim"] if latent else HEAD_SIZE
    count, shared = HEAD_COUNT * needs.width, size_of(real, KEY_VALUE_HEADS)
    # Many classes take the head size to be the width over the heads, where the real model allows that.
    width = count * new_head if heads * head == hidden and not latent else HIDDEN_SIZE * needs.width
    sizes = {name: size * needs.width for name, size in WIDTHS.items()}
    sizes.update(dict.fromkeys(HIDDEN, width), **dict.fromkeys(HEADS, count))
    sizes.update(dict.fromkeys(KEY_VALUE_HEADS, count if shared == heads else 1 if shared == 1 else count // 2))
    sizes.update(dict.fromkeys(LAYERS, min(needs.layers, size_of(real, LAYERS))))
    if not needs.real_head_size:
        sizes.update({name: int(real[name] * new_head // head) for name in LIKE_HEAD_SIZE if real.get(name)})
        sizes.update(HEAD_PARTS)
    if experts := size_of(real, EXPERT_COUNTS):
        kept = min(experts, 1 << (needs.experts - 1).bit_length())
        # Every token goes to all of four experts. With a choice among them, rounding would decide near-ties.
        sizes.update(dict.fromkeys(EXPERT_COUNTS, kept), **dict.fromkeys(ACTIVE_EXPERTS, min(kept, FEWEST_EXPERTS)))
        sizes.update(dict.fromkeys(("n_group", "topk_group"), min(real.get("n_group") or 1, 2)))
        own = "moe_intermediate_size" if real.get("moe_intermediate_size") else "intermediate_size"
        # An adapter doesn't say which way round it takes a square matrix of the experts, so that stays square.
        if hidden in (real.get(own), 2 * real.get(own, 0)):
            sizes[own] = width * real[own] // hidden
    return sizes


def _encoder_sizes(real: Config, text_width: int) -> dict[str, int]:
    # With `embed_dim`, that is the encoder's own width, and `hidden_size` the one that it hands on.
    own = {"embed_dim": ENCODER_WIDTH, "hidden_size": text_width if "embed_dim" in real else ENCODER_WIDTH}
    return {**ENCODER, **own, "out_hidden_size": text_width}


def _resize(section: Config, real: Config, sizes: dict[str, int]) -> None:
    layers = size_of(real, LAYERS)
    for name, value in list(section.items()):
        if isinstance(value, list) and len(value) == layers and "token" not in name and name != "architectures":
            section[name] = value[: sizes[LAYERS[0]]]
    section.update({name: size for name, size in sizes.items() if _is_size(real.get(name))})
    if heads := size_of(real, HEADS):
        head = real.get("head_dim") or size_of(real, HIDDEN) // heads
        share = (section.get("head_dim") or size_of(section, HIDDEN) // size_of(section, HEADS)) / (head or 1)
        for name in ("rope_scaling", "rope_parameters"):
            _resize_rope(section.get(name) or {}, share)


def _resize_rope(rope: Config, share: float) -> None:
    """These lists have one value for each frequency, or count the frequencies."""
    for name in rope.keys() & {"short_factor", "long_factor"}:
        rope[name] = [rope[name][int(at / share)] for at in range(round(len(rope[name]) * share))]
    if sections := rope.get("mrope_section"):
        later = [max(1, int(count * share)) for count in sections[1:]]
        rope["mrope_section"] = [round(sum(sections) * share) - sum(later), *later]


def changes(stored: Config, resolved: Config, small: Config, path: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each size that differs, by its path, with the real and the new value."""
    real = _known(stored, resolved)
    for name, value in small.items():
        if isinstance(value, dict) and name.endswith("_config"):
            yield from changes(stored.get(name) or {}, resolved.get(name) or {}, value, f"{path}{name}.")
        elif _is_size(value) and real.get(name, value) != value:
            yield path + name, [real[name], value]
