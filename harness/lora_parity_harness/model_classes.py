"""Chooses the class of transformers that a model is loaded with.

It imports nothing of its package, so that a copy works alone.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import transformers

#: How the keys of an adapter begin that was trained on a text-only class.
TEXT_ONLY_PREFIXES = ("base_model.model.model.layers.", "base_model.model.model.embed_")


def whole_class(config: Any) -> Any:
    """Returns the auto class that loads all parts of a model. For a vision-language model, that is its wrapper's."""
    # Old releases of transformers lack this class.
    wrapper_class = getattr(transformers, "AutoModelForImageTextToText", None)
    if wrapper_class and getattr(config, "vision_config", None) and type(config) in wrapper_class._model_mapping:
        return wrapper_class
    return transformers.AutoModelForCausalLM


def _is_for_text_only_class(keys: Collection[str]) -> bool:
    if any("language_model" in key for key in keys):
        return False
    return any(key.startswith(TEXT_ONLY_PREFIXES) for key in keys)


def as_trained(model: Any, keys: Collection[str]) -> Any:
    """Returns the model in the class that an adapter with these keys was trained on.

    That is the model itself, unless it is a wrapper and the keys are for the text-only class inside it. Then it is a
    model of that class, which shares the wrapper's weights.
    """
    import torch

    language_model = getattr(model.base_model, "language_model", None)
    causal_classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if language_model is None or not _is_for_text_only_class(keys):
        return model
    if language_model.get_output_embeddings() is not None:
        return language_model

    # The wrapper holds the head, so a text-only model is put together from the two.
    text_class = causal_classes.get(type(language_model.config), None) or causal_classes.get(type(model.config), None)
    if text_class in (None, type(model)):
        return model
    with torch.device("meta"):
        text_model = text_class._from_config(copy.deepcopy(language_model.config))
    setattr(text_model, text_model.base_model_prefix, language_model)
    text_model.lm_head = model.lm_head
    text_model.generation_config = model.generation_config
    return text_model.eval()
