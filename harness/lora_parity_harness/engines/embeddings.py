"""Makes room in a transformers model for the tokens that were added while an adapter was trained."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

from lora_parity_harness.model_files import token_count
from lora_parity_harness.variations import WEIGHTS


def _shapes(adapter: str) -> dict[str, Any]:
    if not Path(adapter, WEIGHTS).exists():
        import torch

        tensors = torch.load(Path(adapter, "adapter_model.bin"), map_location="cpu", weights_only=True)
        return {name: tensor.shape for name, tensor in tensors.items()}
    with Path(adapter, WEIGHTS).open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 1 << 27)))
    return {name: tensor["shape"] for name, tensor in header.items() if name != "__metadata__"}


def tokens_in(adapter: str) -> int | None:
    """None if it has no embeddings; or if its file can't be read, which peft will say better."""
    try:
        return token_count(_shapes(adapter))
    except Exception:
        return None


def rows_of(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


def resize(model: Any, rows: int, why: str) -> None:
    """New rows are the mean of the old ones. transformers draws them at random, and each release in its own way."""
    import inspect

    import torch

    before = rows_of(model)
    takes = inspect.signature(model.resize_token_embeddings).parameters
    model.resize_token_embeddings(rows, **({"mean_resizing": False} if "mean_resizing" in takes else {}))
    with torch.no_grad():
        for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
            layer.weight[before:] = layer.weight[:before].float().mean(0)
    warnings.warn(f"lora-parity resized the embeddings from {before} to {rows} tokens, {why}", stacklevel=1)
