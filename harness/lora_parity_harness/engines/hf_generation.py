"""Has a model of transformers generate as it did for the trainer of an adapter."""

from __future__ import annotations

from typing import Any

from lora_parity_harness.model_files import model_facts


def stop_ids(model: Any) -> list[int]:
    """Returns the ids at which a model's `generate` stops."""
    eos_ids = model.generation_config.eos_token_id
    if eos_ids is None:
        return []
    return list(eos_ids) if isinstance(eos_ids, list) else [eos_ids]


def generate_as_trained(model: Any, tokenizer: Any, model_folder: str, adapter_folder: str) -> dict[str, Any]:
    """Gives the model the generation config that was saved with the adapter, and has it stop at the tokenizer's EOS.

    A trainer ends each answer with that token. It returns the settings in which the model now differs from its files.
    """
    import transformers

    changed: dict[str, Any] = {}
    saved = model_facts(adapter_folder)["generation_defaults"]
    if saved:
        config = transformers.GenerationConfig.from_pretrained(adapter_folder)
        if config.eos_token_id is None:
            config.eos_token_id = model.generation_config.eos_token_id
        model.generation_config = config
        names = {**model_facts(model_folder)["generation_defaults"], **saved}
        changed = {name: getattr(config, name, None) for name in names}

    end = tokenizer.eos_token_id
    if end is not None and end not in stop_ids(model):
        changed["eos_token_id"] = [*stop_ids(model), end]
        model.generation_config.eos_token_id = changed["eos_token_id"]
    if changed:
        # Otherwise older releases make the generation config anew from config.json.
        model.generation_config._from_model_config = False
    return changed
