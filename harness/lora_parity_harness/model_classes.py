"""Which of transformers' classes a model is loaded with.

It imports nothing of its package, so that a copy works alone.
"""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import transformers


def whole_class(config: Any) -> Any:
    """For a vision-language model, the wrapper with all of its parts."""
    wrappers = getattr(transformers, "AutoModelForImageTextToText", None)
    wrapped = wrappers and getattr(config, "vision_config", None) and type(config) in wrappers._model_mapping
    return wrappers if wrapped else transformers.AutoModelForCausalLM


def as_trained(model: Any, keys: Collection[str]) -> Any:
    """The model; or the text-only class inside a wrapper, with the same weights, if an adapter's keys are for that."""
    import torch

    inner, classes = getattr(model.base_model, "language_model", None), transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if inner is None or any("language_model" in key for key in keys):
        return model
    if not any(key.startswith(("base_model.model.model.layers.", "base_model.model.model.embed_")) for key in keys):
        return model
    if inner.get_output_embeddings() is not None:
        return inner
    causal = classes.get(type(inner.config), None) or classes.get(type(model.config), None)
    if causal in (None, type(model)):
        return model
    with torch.device("meta"):
        text = causal._from_config(copy.deepcopy(inner.config))
    setattr(text, text.base_model_prefix, inner)
    text.lm_head, text.generation_config = model.lm_head, model.generation_config
    return text.eval()
