"""A stand-in in torch for the core of vLLM's gated delta net, whose CPU kernels take only bfloat16 and AVX-512.

The core has no weights that an adapter can be on. The projections into it and out of it stay the engine's.
"""

from __future__ import annotations

import importlib
from typing import Any

from .interpreted import ShimError

Tensor = Any


def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """Each is [tokens, heads, ...]. `state` is [heads, value size, key size], and is brought up to date."""
    import torch

    query, key = (part * torch.rsqrt(part.square().sum(-1, keepdim=True) + 1e-6) for part in (query, key))
    query, key = (part.repeat_interleave(value.shape[1] // part.shape[1], 1) for part in (query, key))
    outputs = []
    for q, k, v, decay, share in zip(query, key, value, log_decay.exp(), beta):
        state *= decay[:, None, None]
        error = v - (state @ k[..., None])[..., 0]
        state += (share[:, None] * error)[..., None] * k[:, None]
        outputs.append((state @ q[..., None])[..., 0])
    return torch.stack(outputs) * query.shape[-1] ** -0.5


def _one_sequence(layer: Any, mixed: Tensor, b: Tensor, a: Tensor, slot: int, goes_on: bool) -> Tensor:
    from torch import cat, nn

    weight = layer.conv1d.weight.float()
    earlier, kept = (cache[slot] for cache in layer.kv_cache[:2])
    earlier = earlier if len(earlier) == len(weight) else earlier.T
    if not goes_on:
        earlier.zero_(), kept.zero_()
    inputs, state = cat([earlier, mixed.T], 1).float(), kept.float()
    earlier.copy_(inputs[:, len(mixed) :])
    bias = None if layer.conv1d.bias is None else layer.conv1d.bias.float()
    mixed = nn.functional.silu(nn.functional.conv1d(inputs, weight, bias, groups=len(weight))).T
    query, key, value = (part[0] for part in layer.rearrange_mixed_qkv(mixed.contiguous()))
    log_decay = -layer.A_log.float().exp() * nn.functional.softplus(a.float() + layer.dt_bias.float())
    output = delta_rule(query, key, value, log_decay, b.float().sigmoid(), state)
    kept.copy_(state)
    return output


def vllm_delta_net(_kernels: str | None) -> None:
    import torch
    from vllm.forward_context import get_forward_context

    def core(mixed: Tensor, b: Tensor, a: Tensor, output: Tensor, name: Any) -> None:
        context = get_forward_context()
        if context.attn_metadata is None:
            return
        try:
            layer = context.no_compile_layers[getattr(name, "value", name)]
            batch = context.attn_metadata[layer.prefix]
            starts, slots = batch.non_spec_query_start_loc.tolist(), batch.non_spec_state_indices_tensor.tolist()
            for at in range(batch.num_decodes + batch.num_prefills):
                own, goes_on = slice(*starts[at : at + 2]), at < batch.num_decodes or bool(batch.has_initial_state[at])
                output[own] = _one_sequence(layer, mixed[own], b[own], a[own], slots[at], goes_on)
        except Exception as error:
            raise ShimError(f"the stand-in for the gated delta net failed: {error!r}") from error

    module = importlib.import_module("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention")
    module.register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = core
    # Otherwise the convolution's weights are packed for a kernel that is not there.
    torch.cpu._is_avx512_bf16_supported = lambda: False
