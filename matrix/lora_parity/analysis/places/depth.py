"""Finds the block of the model at which two sides part, from traces of each block's output on one case."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

from lora_parity.analysis.scores.logprobs import Distance, Tolerance
from lora_parity.results.shapes import BlockKeys, DepthKeys
from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import Prompt, TracedPrompt, TraceRequest

#: A trace holds the outputs at no more than this many positions of its case.
POSITIONS = 16
#: A block's output may be this many times as far from float32 as the reference's own is in that dtype.
NOISE_FACTOR = 4
#: The least relative error that is ever too much. Other libraries round in places where the reference doesn't.
LEAST_LIMIT = {"float32": 1e-4, "float16": 2**-9, "bfloat16": 2**-6}
#: An output that is off by more, while the next one is right, means something else in that engine. With several GPUs,
#: for one, it can be a partial sum.
OTHER_MEANING = 0.5
#: Stands for the error of an output that is not finite.
MOST_ERROR = 1000.0


class TracedBlock(NamedTuple):
    """Names a block of the model whose output a trace can hold."""

    layer: int | None
    #: Such as `attention` or `mlp`.
    kind: str
    norm_name: str = ""


EMBEDDING = TracedBlock(None, "embedding")
#: The last block. Its output is the logprobs themselves.
HEAD = TracedBlock(None, "head")

#: A number for each block, in the order in which the blocks run.
ByBlock = dict[TracedBlock, float]


class DepthFigures(TypedDict, total=False):
    """Holds the figures of a finding that say how deep in the model the difference lies."""

    #: Each block's error, and the limit that it is held to.
    depth: list[DepthKeys]
    #: The first block that is off. It is given only where that is sure.
    first_divergence: BlockKeys


def trace_request(adapter: str | None, ids: list[int], worst: int) -> TraceRequest:
    """Returns the request for a trace at positions that are spread over the case, and at the position `worst`."""
    last_scored = len(ids) - 2
    positions = {round(step * last_scored / (POSITIONS - 2)) for step in range(POSITIONS - 1)}
    positions.add(worst)
    return TraceRequest([TracedPrompt(Prompt(ids), sorted(positions))], adapter)


def depth_figures(reference: Item, cell: Item, rounded: Item | None, dtype: str, tolerance: Tolerance) -> DepthFigures:
    """Returns where the cell's trace leaves the reference's. It returns no figures if the traces don't show the fault.

    `rounded` is the reference's trace once more, in half precision. It shows how much error is only rounding.
    """
    distance = Distance.between([reference], [cell])
    errors = _errors(reference, cell)
    if not distance.exceeds(tolerance) or EMBEDDING not in errors:
        return {}
    noise = _errors(reference, rounded) if rounded else {}
    limits = {block: max(NOISE_FACTOR * noise.get(block, 0), LEAST_LIMIT[dtype]) for block in errors}
    errors = _comparable(errors, limits)

    depth = [_depth_entry(block, error, limits[block]) for block, error in errors.items()]
    head_error = MOST_ERROR if distance.broken else distance.mean_abs
    depth.append(_depth_entry(HEAD, head_error, tolerance.mean_abs))
    figures: DepthFigures = {"depth": depth}

    first = _first_divergence(list(_outputs(reference)), errors, limits)
    if first is not None:
        figures["first_divergence"] = {"layer": first.layer, "module": first.kind}
    return figures


def _outputs(trace: Item) -> dict[TracedBlock, list[list[float | None]]]:
    """Returns each block's output at each traced position."""
    return {TracedBlock(layer, kind, norm_name): rows for layer, kind, norm_name, rows in trace["points"]}


def _errors(expected: Item, actual: Item) -> ByBlock:
    """Returns the mean relative error of each block that is in both traces."""
    actual_outputs = _outputs(actual)
    errors = {}
    for block, expected_rows in _outputs(expected).items():
        if block in actual_outputs:
            by_position = map(_relative_error, expected_rows, actual_outputs[block])
            errors[block] = min(MOST_ERROR, fmean(by_position))
    return errors


def _relative_error(expected: Sequence[float | None], actual: Sequence[float | None]) -> float:
    """Returns the distance between two vectors over the expected one's length. None is a value that isn't finite."""
    finite_expected = [value for value in expected if value is not None]
    finite_actual = [value for value in actual if value is not None]
    if len(finite_expected) < len(expected) or len(finite_actual) < len(actual):
        return MOST_ERROR
    return math.dist(finite_expected, finite_actual) / (math.hypot(*finite_expected) or 1)


def _comparable(errors: ByBlock, limits: ByBlock) -> ByBlock:
    """Returns the errors without those of blocks whose output means something else in the cell's engine."""
    blocks = list(errors)
    # The last block has none after it, and so is held to its own limit.
    next_blocks = [*blocks[1:], blocks[-1]]
    comparable = {}
    for block, next_block in zip(blocks, next_blocks, strict=True):
        if errors[block] < OTHER_MEANING or errors[next_block] > limits[next_block]:
            comparable[block] = errors[block]
    return comparable


def _first_divergence(all_blocks: list[TracedBlock], errors: ByBlock, limits: ByBlock) -> TracedBlock | None:
    """Returns the first block whose error passes its limit, or else the head. It returns None where that isn't sure."""
    first = next((block for block, error in errors.items() if error > limits[block]), HEAD)
    index = [*all_blocks, HEAD].index(first)
    if index == 0:
        return first
    previous = all_blocks[index - 1]
    if previous not in errors:
        # A block that was not traced may be the first.
        return None
    if first == HEAD and errors[previous] > limits[previous] / 2:
        # Many small errors can add up in the head.
        return None
    return first


def _depth_entry(block: TracedBlock, error: float, limit: float) -> DepthKeys:
    return {"layer": block.layer, "module": block.kind, "error": float(f"{error:.3g}"), "limit": float(f"{limit:.3g}")}
