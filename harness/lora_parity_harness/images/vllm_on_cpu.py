"""Lets an image's tokens attend to each other in vLLM on a CPU, as Gemma's do.

vLLM's attention for the CPU can't, and its Triton kernel takes minutes for one image in the interpreter. So torch
stands in for that one kernel. vLLM still says which tokens may attend to each other, and fills the cache itself.
It imports this module in each worker, as the home of its `worker_extension_cls`.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.attention.backends import triton_attn

_KERNEL = triton_attn.unified_attention
#: With any of these, the kernel does more than the stand-in, and so is run itself.
_ONLY_IN_THE_KERNEL = ("alibi_slopes", "sinks", "output_scale", "rswa_prefix_lens", "k_scale_cache")


class WorkerExtension:
    """Adds nothing to a worker. It is named only to have this module imported."""


def attention(**arguments: Any) -> None:
    """Does what vLLM's `unified_attention` does, for a causal model whose keys and values are in a paged cache."""
    is_plain = arguments["causal"] is True and arguments.get("chunk_lookback", -1) < 0 and not arguments["softcap"]
    if not is_plain or any(arguments.get(name) is not None for name in _ONLY_IN_THE_KERNEL):
        _KERNEL(**arguments)
        return
    starts = arguments["cu_seqlens_q"].tolist()
    for sequence, length in enumerate(arguments["seqused_k"].tolist()):
        rows = slice(starts[sequence], starts[sequence + 1])
        queries = arguments["q"][rows]
        block_size = arguments["k"].shape[1]
        blocks = arguments["block_table"][sequence, : -(-length // block_size)].long()
        keys, values = (arguments[name][blocks].flatten(0, 1)[:length] for name in ("k", "v"))
        by_head = [tensor.transpose(0, 1).float() for tensor in (queries, keys, values)]
        mask = _mask(arguments, sequence, len(queries), length)
        output = torch.nn.functional.scaled_dot_product_attention(
            *by_head, attn_mask=mask, scale=arguments["softmax_scale"], enable_gqa=True
        )
        arguments["out"][rows] = output.transpose(0, 1)


def _mask(arguments: dict[str, Any], sequence: int, query_count: int, length: int) -> Any:
    """Returns for each of a sequence's last tokens which of all its tokens it attends to."""
    key_at = torch.arange(length)[None, :]
    query_at = torch.arange(length - query_count, length)[:, None]
    earlier_tokens = arguments["window_size"][0]
    in_window = query_at - key_at <= (earlier_tokens if earlier_tokens >= 0 else length)
    mask = (key_at <= query_at) & in_window
    images = arguments["mm_prefix_range"]
    for first, last in images[sequence].tolist() if images is not None else ():
        if first < last:
            in_image = (first <= query_at) & (query_at <= last) & (first <= key_at) & (key_at <= last)
            mask |= in_image & in_window if arguments.get("mm_prefix_clamp_sliding_window") else in_image
    return mask


triton_attn.unified_attention = attention
