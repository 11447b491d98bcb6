"""Reads what a model's own files say, whichever engine is to load them."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

_EMBEDDING = r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embed_out|lm_head)\."
#: For each pattern of keys in an adapter, the dimension of such a tensor that counts the vocabulary's tokens.
TOKEN_DIMENSIONS = {
    rf"{_EMBEDDING}(base_layer\.|modules_to_save\.|lora_B\.)?weight$": 0,
    rf"{_EMBEDDING}lora_embedding_A$": 1,
}
#: The keys under which models' configs count their experts.
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


class ModelFileFacts(TypedDict):
    """Holds what a record notes of a model's files, beside what the engine says that it has loaded."""

    #: The longest sequence that the model takes, if its config says.
    positions: int | None
    #: The settings in its generation_config.json.
    generation_defaults: dict[str, Any]


#: With these values of the setting `quantization`, bitsandbytes holds the model.
BITSANDBYTES = ("bitsandbytes", "nf4", "fp4", "int8")
#: The keys of bitsandbytes' config that a spec's `options` may set start so.
BITSANDBYTES_KEYS = ("bnb_4bit_", "llm_int8_")


def json_in(folder: str, name: str) -> dict[str, Any]:
    """Returns the JSON object in a file of a folder. It is empty if the file can't be read or holds no object."""
    try:
        # A constant such as NaN has no place in a record, so it is read as text.
        content = json.loads(Path(folder, name).read_bytes(), parse_constant=str)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def stored_config(model: str) -> dict[str, Any]:
    """Returns the config.json in a model's folder, as it is written."""
    return json_in(model, "config.json")


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a config in which the keys of a wrapper's language model are at the top level."""
    text_config = config.get("text_config") or {}
    return {**config, **text_config}


def model_config(model: str) -> dict[str, Any]:
    """Returns the config in a model's folder, with the keys of its language model at the top level."""
    return flattened(stored_config(model))


def positions(model: str) -> int | None:
    """Returns the length of the longest sequence that a model takes, if its config says."""
    config = model_config(model)
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    return int(limit) if limit else None


def token_count(shapes: dict[str, Any]) -> int | None:
    """Returns the size of the vocabulary by the shapes of an adapter's tensors, or None if none is an embedding's."""
    counts = []
    for key, shape in shapes.items():
        if len(shape) != 2:
            continue
        for pattern, dimension in TOKEN_DIMENSIONS.items():
            if re.search(pattern, key) and shape[dimension]:
                counts.append(shape[dimension])
    return max(counts, default=None)


def model_facts(model: str) -> ModelFileFacts:
    """Returns the longest sequence and the settings for generating that the files in a model's folder give."""
    generation_defaults = {}
    for name, value in json_in(model, "generation_config.json").items():
        if not name.startswith("_") and name != "transformers_version":
            generation_defaults[name] = value
    return {"positions": positions(model), "generation_defaults": generation_defaults}


@functools.cache
def _file_tokenizer(folder: str) -> Any:
    """Returns the tokenizer in a folder's tokenizer.json, or None if that can't be read."""
    try:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    except Exception:  # A missing file, and one too new for this release, both raise a plain Exception.
        return None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def file_ids(folder: str, prompt: Any) -> list[int] | None:
    """Returns a prompt's token ids by tokenizer.json alone, as a second opinion beside the engine's.

    It returns None for chat messages, and if the file can't be read.
    """
    tokenizer = _file_tokenizer(folder)
    if tokenizer is None or not isinstance(prompt, str):
        return None
    return list(tokenizer.encode(prompt).ids)


def longrope_length(config: dict[str, Any]) -> int | None:
    """Returns the length from which a model with LongRoPE takes its long factors, and None for any other model."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        return None
    rope_type = rope.get("rope_type", rope.get("type"))
    if rope_type not in ("longrope", "su"):
        return None
    # The length may stand in either place, and the top level wins.
    settings = {**rope, **config}
    return settings.get("original_max_position_embeddings")


def bitsandbytes_format(config: Mapping[str, Any]) -> str | None:
    """Returns `nf4`, `fp4` or `int8` for the config of a checkpoint that bitsandbytes has stored, and else None."""
    stored = config.get("quantization_config")
    if not isinstance(stored, dict) or stored.get("quant_method") != "bitsandbytes":
        return None
    if stored.get("load_in_8bit"):
        return "int8"
    return str(stored.get("bnb_4bit_quant_type", "fp4"))
