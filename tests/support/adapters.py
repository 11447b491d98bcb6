"""Variations of the ticket-router adapter, as trainers leave them."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file

from lora_parity.resources import SPECS

SOURCE = SPECS / "ticket-router/adapter"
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
