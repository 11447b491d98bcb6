"""These functions stand in, in torch, for the CUDA operators around the engines' mixture-of-experts kernels.

They route tokens, activate and add up. Every product with weights stays in the engine's own kernels. Each public
function takes the same arguments as its operator, and like it writes its results into tensors that it is given.

A *route* is one token's choice of one expert. Routes are numbered by their place in the flattened `topk_ids`.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

Tensor = Any

#: The expert of a route that is not computed here.
NO_EXPERT = -1


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
    e_score_correction_bias: Tensor = None,
    is_padding: Tensor = None,
) -> None:
    """Chooses the experts with the highest scores for each token, and fills the first three arguments.

    The bias takes part in the choice, but not in the weights. A row of padding goes to no expert.
    """
    import torch

    scores = gating_output.float().softmax(-1)
    token_count, experts_per_token = topk_ids.shape

    biased_scores = scores
    if e_score_correction_bias is not None:
        biased_scores = scores + e_score_correction_bias
    ranking = biased_scores.sort(descending=True, stable=True).indices
    experts = ranking[:, :experts_per_token]

    weights = scores.gather(1, experts)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    topk_weights.copy_(weights)

    if is_padding is not None:
        experts = experts.masked_fill(is_padding[:, None], NO_EXPERT)
    topk_ids.copy_(experts)

    indices = torch.arange(token_count * experts_per_token)
    token_expert_indices.copy_(indices.view(experts_per_token, token_count).T)


def _local_experts(topk_ids: Tensor, expert_map: Tensor) -> Tensor:
    """Returns the expert of each route, by the number that it has on this device."""
    experts = topk_ids.flatten().long()
    if expert_map is None:
        return experts
    return expert_map[experts].masked_fill(experts < 0, NO_EXPERT)


def _sort_into_blocks(
    route_experts: Tensor, expert_count: int, block_size: int, sorted_routes: Tensor, block_experts: Tensor
) -> int:
    """Lists each expert's routes in `sorted_routes`, padded to whole blocks, and returns the length that they take.

    The padding is the number after the last route. `block_experts` gets the expert of each block.
    """
    sorted_routes.fill_(len(route_experts))
    block_experts.fill_(NO_EXPERT)
    used_blocks = 0
    for expert in range(expert_count):
        routes = (route_experts == expert).nonzero()[:, 0]
        start = used_blocks * block_size
        needed_blocks = (len(routes) + block_size - 1) // block_size
        sorted_routes[start : start + len(routes)] = routes
        block_experts[used_blocks : used_blocks + needed_blocks] = expert
        used_blocks += needed_blocks
    return used_blocks * block_size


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
    """Sorts the routes into blocks that each belong to one expert."""
    if scatter_idx is not None:
        raise NotImplementedError("scatter_idx")
    route_experts = _local_experts(topk_ids, expert_map)
    length = _sort_into_blocks(route_experts, num_experts, block_size, sorted_token_ids, experts_ids)
    num_tokens_post_pad.fill_(length)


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
    """Sorts the routes of each adapter in use into blocks, in that adapter's row of each output."""
    token_count, experts_per_token = topk_ids.shape
    route_experts = _local_experts(topk_ids, expert_map)
    route_adapters = token_lora_mapping[:token_count].repeat_interleave(experts_per_token)
    sorted_routes = sorted_token_ids.view(-1, max_num_tokens_padded)
    block_experts = experts_ids.view(-1, max_num_m_blocks)
    for adapter in lora_ids.tolist():
        if 0 <= adapter < max_loras and adapter_enabled[adapter]:
            experts = route_experts.masked_fill(route_adapters != adapter, NO_EXPERT)
            length = _sort_into_blocks(experts, num_experts, block_size, sorted_routes[adapter], block_experts[adapter])
            num_tokens_post_pad[adapter] = length


def moe_sum(input: Tensor, output: Tensor, topk_ids: Tensor = None, expert_map: Tensor = None) -> None:
    """Adds up the outputs of each token's experts, leaving out those that are not on this device."""
    if topk_ids is not None:
        experts = _local_experts(topk_ids, expert_map).view(*topk_ids.shape, 1)
        input = input.masked_fill(experts < 0, 0)
    output.copy_(input.float().sum(1))


def swigluoai_and_mul(output: Tensor, input: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    """Computes gpt-oss's activation, in whose input gates and values alternate."""
    gate = input[..., ::2].float().clamp(max=limit)
    up = input[..., 1::2].float().clamp(-limit, limit)
    output.copy_((up + 1) * gate * (alpha * gate).sigmoid())


def sglang_align(topk_ids: Tensor, buckets: int, block_size: int, *outputs: Any) -> None:
    """Does `moe_align_block_size` with SGLang's arguments.

    SGLang counts one more bucket than there are experts, for those that are on another GPU. Here none is.
    """
    moe_align_block_size(topk_ids, buckets - 1, block_size, *outputs[:3])


def sglang_lora_align(topk_ids: Tensor, seg_indptr: Tensor, req_to_lora: Tensor, *rest: Any, **_buffers: Any) -> None:
    """Does `moe_lora_align_block_size` with SGLang's arguments.

    SGLang gives each request's adapter and where its tokens start, and not each token's adapter.
    """
    request_lengths = seg_indptr.diff().long()
    request_adapters = req_to_lora[: len(request_lengths)]
    token_adapters = request_adapters.repeat_interleave(request_lengths)
    moe_lora_align_block_size(topk_ids, token_adapters, *rest)


class OperatorStandIn(NamedTuple):
    """Says which of an engine's CUDA operators a function replaces."""

    #: The engine's module that calls the operator.
    module: str
    #: The operator's name in that module.
    name: str
    function: Callable[..., None]


#: The stand-ins, each under the name of the shim that puts it in place.
STAND_INS = {
    "vllm_topk_softmax": OperatorStandIn("vllm._custom_ops", "topk_softmax", topk_softmax),
    "vllm_moe_align": OperatorStandIn("vllm._custom_ops", "moe_align_block_size", moe_align_block_size),
    "vllm_moe_lora_align": OperatorStandIn("vllm._custom_ops", "moe_lora_align_block_size", moe_lora_align_block_size),
    "vllm_moe_sum": OperatorStandIn("vllm._custom_ops", "moe_sum", moe_sum),
    "sglang_moe_align": OperatorStandIn(
        "sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size",
        "sgl_moe_align_block_size",
        sglang_align,
    ),
    "sglang_moe_lora_align": OperatorStandIn(
        "sglang.srt.lora.lora_moe_runners",
        "moe_lora_align_block_size",
        sglang_lora_align,
    ),
}
