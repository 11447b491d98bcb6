"""Holds each stand-in to what its CUDA operator is documented to give. It needs torch, so it is a program."""

import torch

from lora_parity_harness.cpu.shims import delta_net, operators

#: The example in the docstring of vLLM's moe_align_block_size, with the experts counted from 0.
ROUTES = torch.tensor([[1, 2, 3], [0, 1, 3], [0, 2, 3], [0, 1, 2]])
SORTED = [3, 6, 9, 12, 0, 4, 10, 12, 1, 7, 11, 12, 2, 5, 8, 12]


def outputs(adapters=1):
    return [torch.full((adapters * size,), 99, dtype=torch.int32) for size in (24, 6, 1)]


def alignment():
    for align in (
        lambda *found: operators.moe_align_block_size(ROUTES, 4, 4, *found),
        lambda *found: operators.sglang_align(ROUTES, 5, 4, *found, None, True, False),
    ):
        align(*(found := outputs()))
        assert [part.tolist() for part in found] == [SORTED + [12] * 8, [0, 1, 2, 3, -1, -1], [16]]
    operators.moe_align_block_size(ROUTES, 4, 4, *(found := outputs()), torch.tensor([-1, -1, 0, 1]))
    assert [part.tolist() for part in found] == [SORTED[8:] + [12] * 16, [0, 1, -1, -1, -1, -1], [8]]


def alignment_by_adapter():
    """The first two tokens are adapter 1's, the third has none, and the last is that of one which is off."""
    enabled, ids = torch.tensor([0, 1]), torch.tensor([-1, 0, 1])
    for align, owners in (
        (operators.moe_lora_align_block_size, [torch.tensor([1, 1, -1, 0])]),
        (operators.sglang_lora_align, [torch.tensor([0, 2, 3, 4]), torch.tensor([1, -1, 0])]),
    ):
        align(ROUTES, *owners, 4, 4, 2, 24, 6, *(found := outputs(2)), enabled, ids)
        own = [3, 12, 12, 12, 0, 4, 12, 12, 1, 12, 12, 12, 2, 5, 12, 12] + [12] * 8
        assert [part.tolist() for part in found] == [[99] * 24 + own, [99] * 6 + [0, 1, 2, 3, -1, -1], [99, 16]]


def routing():
    shares = torch.tensor([[0.1, 0.2, 0.3, 0.4], [0.4, 0.4, 0.15, 0.05]])
    weights, ids, rows = torch.empty(2, 2), torch.empty(2, 2, dtype=torch.int32), torch.empty(2, 2, dtype=torch.int32)
    operators.topk_softmax(weights, ids, rows, shares.log())
    assert (ids.tolist(), rows.tolist()) == ([[3, 2], [0, 1]], [[0, 2], [1, 3]])
    torch.testing.assert_close(weights, torch.tensor([[0.4, 0.3], [0.4, 0.4]]))
    operators.topk_softmax(
        weights, ids, rows, shares.log(), True, torch.tensor([1, 0, 0, 0]), torch.tensor([False, True])
    )
    assert ids.tolist() == [[0, 3], [-1, -1]]
    torch.testing.assert_close(weights[0], torch.tensor([0.2, 0.8]))


def summing():
    parts, total = torch.tensor([[[1.0, 2.0], [10.0, 20.0]]]), torch.empty(1, 2)
    operators.moe_sum(parts, total)
    assert total.tolist() == [[11, 22]]
    operators.moe_sum(parts, total, torch.tensor([[0, 1]]), torch.tensor([0, -1]))
    assert total.tolist() == [[1, 2]]


def activation():
    operators.swigluoai_and_mul(found := torch.zeros(1, 2), torch.tensor([[1.0, 2.0, 9.0, -9.0]]))
    torch.testing.assert_close(found, torch.tensor([[3 * 0.845795, -6 * 6.999953]]))


def gated_delta_rule():
    """Against transformers' own, in two steps with the state carried over."""
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    torch.manual_seed(0)
    query, key, value = torch.randn(9, 2, 8), torch.randn(9, 2, 8), torch.randn(9, 4, 6)
    log_decay, beta, state = -torch.rand(9, 4), torch.rand(9, 4), torch.zeros(4, 6, 8)
    given = query, key, value, log_decay, beta
    found = [delta_net.delta_rule(*(part[own] for part in given), state) for own in (slice(5), slice(5, 9))]
    whole = [part[None] for part in (query.repeat_interleave(2, 1), key.repeat_interleave(2, 1), *given[2:])]
    expected, _ = torch_recurrent_gated_delta_rule(
        *whole, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=True
    )
    torch.testing.assert_close(torch.cat(found), expected[0])


for check in (alignment, alignment_by_adapter, routing, summing, activation, gated_delta_rule):
    check()
