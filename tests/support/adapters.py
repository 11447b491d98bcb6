"""Variations of the embedded adapter, as trainers leave them."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from lora_parity.core.resources import SPECS
from lora_parity.models.tensors import tensors_in

SOURCE = SPECS / "embedded/adapter"
WEIGHTS = "adapter_model.safetensors"


def _write(folder, tensors, **config):
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    (folder / "adapter_config.json").write_text(
        json.dumps(json.loads((SOURCE / "adapter_config.json").read_text()) | config)
    )


def saved_after_compile(folder):
    """torch.compile puts `_orig_mod.` into every key."""
    tensors = load_file(SOURCE / WEIGHTS)
    _write(folder, {name.replace("base_model.model.", "base_model.model._orig_mod."): t for name, t in tensors.items()})


def with_dora(folder):
    tensors = load_file(SOURCE / WEIGHTS)
    magnitudes = {
        name.replace("lora_B.weight", "lora_magnitude_vector"): np.full(len(tensor), 4, np.float32)
        for name, tensor in tensors.items()
        if "lora_B" in name
    }
    _write(folder, tensors | magnitudes, use_dora=True)


def with_an_added_token(folder, model=SPECS / "embedded/model"):
    """As a trainer leaves it: in a checkpoint, with its tokenizer and the grown embeddings."""
    folder.mkdir()
    checkpoint, tokenizer = folder / "checkpoint-20", json.loads((model / "tokenizer.json").read_text("utf-8"))
    rows = tensors_in([model / "model.safetensors"])["model.embed_tokens.weight"].read()
    grown = np.concatenate([rows, rows[500:501]])
    saved = {f"base_model.model.{name}.weight": grown for name in ("model.embed_tokens", "lm_head")}
    _write(checkpoint, load_file(SOURCE / WEIGHTS) | saved)
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": len(rows), "content": "<ticket>"})
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copy(model / "tokenizer_config.json", checkpoint)
