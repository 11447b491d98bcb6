"""Reads from files at which tokens an answer ends."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_parity.models.tokenizer_facts import TokenizerFacts
from lora_parity_harness.model_files import json_in, model_config

GENERATION_CONFIG = "generation_config.json"


def token_ids(value: object) -> frozenset[int]:
    """Returns the ids in a config's value, which is one, a list of them, or None."""
    values = value if isinstance(value, list) else [value]
    return frozenset(token for token in values if isinstance(token, int))


def stop_ids_in(model: Path) -> frozenset[int]:
    """Returns the ids that end generation, from the generation config or else from the model's config."""
    in_generation_config = token_ids(json_in(str(model), GENERATION_CONFIG).get("eos_token_id"))
    return in_generation_config or token_ids(model_config(str(model)).get("eos_token_id"))


def trainers_stop_ids(saved_generation: Mapping[str, Any], model: Path, tokenizer: TokenizerFacts) -> frozenset[int]:
    """Returns the trainer's: its tokenizer's EOS, and those of the generation config that it saved, or the model's."""
    in_config = token_ids(saved_generation.get("eos_token_id")) or stop_ids_in(model)
    return in_config | token_ids(tokenizer.eos_id)
