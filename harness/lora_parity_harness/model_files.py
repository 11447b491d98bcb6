"""What a model's own files say, whichever engine reads them."""

from __future__ import annotations

import functools
import json
import re
from pathlib import Path
from typing import Any

_LAYER = r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embed_out|lm_head)\."
#: Which dimension of an adapter's tensor counts the tokens.
TOKENS_ALONG = {rf"{_LAYER}(base_layer\.|modules_to_save\.|lora_B\.)?weight$": 0, rf"{_LAYER}lora_embedding_A$": 1}
#: The keys under which models' configs count their experts.
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def json_in(folder: str, name: str) -> dict[str, Any]:
    try:
        # A constant such as NaN has no place in a record.
        content = json.loads(Path(folder, name).read_bytes(), parse_constant=str)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def stored_config(model: str) -> dict[str, Any]:
    return json_in(model, "config.json")


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """With the keys of a wrapper's language model at the top."""
    return {**config, **(config.get("text_config") or {})}


def model_config(model: str) -> dict[str, Any]:
    return flattened(stored_config(model))


def positions(model: str) -> int | None:
    """The longest sequence that the model takes, if its config says."""
    config = model_config(model)
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    return int(limit) if limit else None


def token_count(shapes: dict[str, Any]) -> int | None:
    """By the shapes of an adapter's tensors; None if none of them is an embedding's."""
    matrices = ((name, shape) for name, shape in shapes.items() if len(shape) == 2)
    counts = (shape[at] for name, shape in matrices for key, at in TOKENS_ALONG.items() if re.search(key, name))
    return max(filter(None, counts), default=None)


def model_facts(model: str) -> dict[str, Any]:
    defaults = json_in(model, "generation_config.json")
    return {
        "positions": positions(model),
        "generation_defaults": {
            name: value for name, value in defaults.items() if name[:1] != "_" and name != "transformers_version"
        },
    }


@functools.cache
def _load(folder: str) -> Any:
    try:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    except Exception:  # A missing file, and one too new for this release, both raise a plain Exception.
        return None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def file_ids(folder: str, prompt: Any) -> list[int] | None:
    """A second opinion on a prompt's ids, from tokenizer.json alone. None for chat messages, or if it can't be read."""
    tokenizer = _load(folder)
    return list(tokenizer.encode(prompt).ids) if tokenizer is not None and isinstance(prompt, str) else None


def longrope_length(config: dict[str, Any]) -> int | None:
    """For a model with LongRoPE, the length from which it takes its long factors."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    is_long = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("longrope", "su")
    return {**rope, **config}.get("original_max_position_embeddings") if is_long else None
