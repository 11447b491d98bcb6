"""Rounds a model of transformers as a GGUF file's quantisation would, to show how far that alone moves its scores."""

from __future__ import annotations

from typing import Any

#: So many values share one scale, as in llama.cpp's simplest types.
BLOCK = 32
#: llama.cpp multiplies quantised weights with inputs that it has rounded to this many bits.
INPUT_BITS = 8


def round_to_bits(model: Any, bits: int) -> None:
    """Rounds each matrix of weights in place, and from now on the inputs of each linear layer."""
    import torch

    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1 and weight.is_floating_point():
                weight.copy_(_rounded(weight, bits))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _module, inputs: (_rounded(inputs[0], INPUT_BITS), *inputs[1:]))


def _rounded(values: Any, bits: int) -> Any:
    """Returns the values on a grid of equal steps, whose ends in each block are that block's largest value."""
    if values.shape[-1] % BLOCK:
        return values
    blocks = values.float().reshape(-1, BLOCK)
    step = blocks.abs().amax(dim=1, keepdim=True).clamp_min(1e-30) / (2 ** (bits - 1) - 0.5)
    highest = 2 ** (bits - 1)
    on_grid = (blocks / step).round().clamp(-highest, highest - 1) * step
    return on_grid.reshape(values.shape).to(values.dtype)
