"""Stand-ins in torch for the CUDA operators around the engines' mixture-of-experts kernels, with the same arguments.

They route tokens, activate and add up. Every product with weights stays in the engine's own kernels.
"""

from __future__ import annotations

from typing import Any, Callable

Tensor = Any


def _top_experts(
    scores: Tensor, weights: Tensor, ids: Tensor, rows: Tensor, renormalize: bool, bias: Tensor, is_padding: Tensor
) -> None:
    """The bias takes part in the choice, but not in the weights. A row of padding goes to the expert -1."""
    import torch

    tokens, count = ids.shape
    chosen = (scores if bias is None else scores + bias).sort(descending=True, stable=True).indices[:, :count]
    taken = scores.gather(1, chosen)
    weights.copy_(taken / taken.sum(-1, keepdim=True) if renormalize else taken)
    ids.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))
    rows.copy_(torch.arange(tokens * count).view(count, tokens).T)


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor = None,
    is_padding: Tensor = None,
) -> None:
    scores = gating_output.float().softmax(-1)
    _top_experts(scores, topk_weights, topk_ids, token_expert_indices, renormalize, e_score_correction_bias, is_padding)


def _align(experts: Tensor, count: int, block_size: int, sorted_ids: Tensor, block_experts: Tensor) -> int:
    """Lists each expert's places in `experts`, filled up to whole blocks. Returns the length that takes."""
    sorted_ids.fill_(len(experts))
    block_experts.fill_(-1)
    blocks = 0
    for expert in range(count):
        places = (experts == expert).nonzero()[:, 0]
        start, own = blocks * block_size, -(-len(places) // block_size)
        sorted_ids[start : start + len(places)] = places
        block_experts[blocks : blocks + own] = expert
        blocks += own
    return blocks * block_size


def _local(topk_ids: Tensor, expert_map: Tensor) -> Tensor:
    experts = topk_ids.flatten().long()
    return experts if expert_map is None else expert_map[experts].masked_fill(experts < 0, -1)


def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    expert_map: Tensor = None,
    scatter_idx: Tensor = None,
) -> None:
    if scatter_idx is not None:
        raise NotImplementedError("scatter_idx")
    experts = _local(topk_ids, expert_map)
    num_tokens_post_pad.fill_(_align(experts, num_experts, block_size, sorted_token_ids, experts_ids))


def moe_lora_align_block_size(
    topk_ids: Tensor,
    token_lora_mapping: Tensor,
    num_experts: int,
    block_size: int,
    max_loras: int,
    max_num_tokens_padded: int,
    max_num_m_blocks: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
    adapter_enabled: Tensor,
    lora_ids: Tensor,
    expert_map: Tensor = None,
) -> None:
    """The same for each adapter in use, with only its own tokens, and in its own row of each output."""
    tokens, count = topk_ids.shape
    experts, adapters = _local(topk_ids, expert_map), token_lora_mapping[:tokens].repeat_interleave(count)
    places, blocks = sorted_token_ids.view(-1, max_num_tokens_padded), experts_ids.view(-1, max_num_m_blocks)
    for lora in lora_ids.tolist():
        if 0 <= lora < max_loras and adapter_enabled[lora]:
            own = experts.masked_fill(adapters != lora, -1)
            num_tokens_post_pad[lora] = _align(own, num_experts, block_size, places[lora], blocks[lora])


def moe_sum(input: Tensor, output: Tensor, topk_ids: Tensor = None, expert_map: Tensor = None) -> None:
    """Over each token's experts, but for those that are not here."""
    if topk_ids is not None:
        input = input.masked_fill(_local(topk_ids, expert_map).view(*topk_ids.shape, 1) < 0, 0)
    output.copy_(input.float().sum(1))


def swigluoai_and_mul(output: Tensor, input: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    """gpt-oss's activation, whose gates and values alternate."""
    gate, up = input[..., ::2].float().clamp(max=limit), input[..., 1::2].float().clamp(-limit, limit)
    output.copy_((up + 1) * gate * (alpha * gate).sigmoid())


def sglang_align(topk_ids: Tensor, buckets: int, block_size: int, *outputs: Any) -> None:
    """It counts one more bucket than there are experts, for those that are on another GPU. None is here."""
    moe_align_block_size(topk_ids, buckets - 1, block_size, *outputs[:3])


def sglang_lora_align(topk_ids: Tensor, seg_indptr: Tensor, req_to_lora: Tensor, *rest: Any, **_buffers: Any) -> None:
    """It is told each request's adapter and where its tokens start, and not each token's adapter."""
    lengths = seg_indptr.diff().long()
    moe_lora_align_block_size(topk_ids, req_to_lora[: len(lengths)].repeat_interleave(lengths), *rest)


#: By each shim's name: the module that calls the operator, its name there, and the stand-in.
STAND_INS: dict[str, tuple[str, str, Callable[..., None]]] = {
    "vllm_topk_softmax": ("vllm._custom_ops", "topk_softmax", topk_softmax),
    "vllm_moe_align": ("vllm._custom_ops", "moe_align_block_size", moe_align_block_size),
    "vllm_moe_lora_align": ("vllm._custom_ops", "moe_lora_align_block_size", moe_lora_align_block_size),
    "vllm_moe_sum": ("vllm._custom_ops", "moe_sum", moe_sum),
    "sglang_moe_align": (
        "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size",
        "sgl_moe_align_block_size",
        sglang_align,
    ),
    "sglang_moe_lora_align": ("sglang.srt.lora.lora_moe_runners", "moe_lora_align_block_size", sglang_lora_align),
}
