"""This shim computes the core of vLLM's gated delta net in torch, as its CPU kernels take only bfloat16 and AVX-512.

The core has no weights that an adapter can be on. The projections into it and out of it stay the engine's.
"""

from __future__ import annotations

import importlib
from typing import Any

from .interpreted import ShimError

Tensor = Any


def _unit_length(vectors: Tensor) -> Tensor:
    import torch

    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)


def delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """Returns the gated delta rule's output for each token, and brings `state` up to date in place.

    `state` has the shape [heads, value size, key size], and the other arguments [tokens, heads, ...].
    """
    import torch

    query = _unit_length(query)
    key = _unit_length(key)
    # Several heads of the values may share one head of the queries and keys.
    value_heads = value.shape[1]
    query = query.repeat_interleave(value_heads // query.shape[1], 1)
    key = key.repeat_interleave(value_heads // key.shape[1], 1)

    outputs = []
    for q, k, v, decay, step_size in zip(query, key, value, log_decay.exp(), beta):
        state *= decay[:, None, None]
        error = v - (state @ k[..., None])[..., 0]
        state += (step_size[:, None] * error)[..., None] * k[:, None]
        outputs.append((state @ q[..., None])[..., 0])
    return torch.stack(outputs) * query.shape[-1] ** -0.5


def _run_sequence(layer: Any, mixed: Tensor, b: Tensor, a: Tensor, slot: int, has_state: bool) -> Tensor:
    """Returns the core's output for the new tokens of one sequence, and updates its `slot` in the layer's caches.

    `mixed` holds the queries, keys and values side by side. As in vLLM, `b` gives each token's step size and `a` its
    decay. Unless `has_state`, the sequence starts here, and what the slot holds is dropped.
    """
    from torch import cat, nn

    weight = layer.conv1d.weight.float()
    channels = len(weight)
    earlier_inputs = layer.kv_cache[0][slot]
    cached_state = layer.kv_cache[1][slot]
    if len(earlier_inputs) != channels:
        # This cache has the channels last.
        earlier_inputs = earlier_inputs.T
    if not has_state:
        earlier_inputs.zero_()
        cached_state.zero_()

    inputs = cat([earlier_inputs, mixed.T], 1).float()
    state = cached_state.float()
    earlier_inputs.copy_(inputs[:, len(mixed) :])

    bias = None if layer.conv1d.bias is None else layer.conv1d.bias.float()
    convolved = nn.functional.conv1d(inputs, weight, bias, groups=channels)
    activated = nn.functional.silu(convolved).T
    # Each of the three comes as a batch of one.
    query, key, value = layer.rearrange_mixed_qkv(activated.contiguous())

    log_decay = -layer.A_log.float().exp() * nn.functional.softplus(a.float() + layer.dt_bias.float())
    beta = b.float().sigmoid()
    output = delta_rule(query[0], key[0], value[0], log_decay, beta, state)
    cached_state.copy_(state)
    return output


def _run_batch(layer: Any, batch: Any, mixed: Tensor, b: Tensor, a: Tensor, output: Tensor) -> None:
    """Fills `output` one sequence at a time. `batch` is vLLM's attention metadata for the layer."""
    starts = batch.non_spec_query_start_loc.tolist()
    slots = batch.non_spec_state_indices_tensor.tolist()
    for sequence in range(batch.num_decodes + batch.num_prefills):
        tokens = slice(starts[sequence], starts[sequence + 1])
        is_decoding = sequence < batch.num_decodes
        has_state = is_decoding or bool(batch.has_initial_state[sequence])
        output[tokens] = _run_sequence(layer, mixed[tokens], b[tokens], a[tokens], slots[sequence], has_state)


def vllm_delta_net(_kernels: str | None) -> None:
    """Puts the core in torch in the place of vLLM's operator `cpu_gdn_attention_core`."""
    import torch
    from vllm.forward_context import get_forward_context

    def core(mixed: Tensor, b: Tensor, a: Tensor, output: Tensor, name: Any) -> None:
        context = get_forward_context()
        if context.attn_metadata is None:
            return
        try:
            # The layer's name comes as text, or wrapped in an object.
            layer_name = getattr(name, "value", name)
            layer = context.no_compile_layers[layer_name]
            batch = context.attn_metadata[layer.prefix]
            _run_batch(layer, batch, mixed, b, a, output)
        except Exception as error:
            raise ShimError(f"the stand-in for the gated delta net failed: {error!r}") from error

    module = importlib.import_module("vllm.model_executor.layers.mamba.ops.cpu.gdn_attention")
    module.register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = core
    # Otherwise the convolution's weights are packed for a kernel that is not there.
    torch.cpu._is_avx512_bf16_supported = lambda: False
