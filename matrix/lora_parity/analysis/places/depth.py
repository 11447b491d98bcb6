"""Where in the model two sides part, from traces of each block's output on one case."""

import math
from statistics import fmean
from typing import Any

from lora_parity.analysis.scores.logprobs import Distance, Tolerance
from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import (
    Prompt,
    TracedPrompt,
    TraceRequest,
)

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

#: A layer, a kind of block, and a norm's name.
Point = tuple[int | None, str, str]


def trace_request(adapter: str | None, ids: list[int], worst: int) -> TraceRequest:
    """At positions spread over the case, and at the `worst`."""
    spread = {round(step * (len(ids) - 2) / (POSITIONS - 2)) for step in range(POSITIONS - 1)}
    return TraceRequest([TracedPrompt(Prompt(ids), sorted({*spread, worst}))], adapter)


def _errors(expected: Item, actual: Item) -> dict[Point, float | None]:
    """Relative ones, for each of the expected trace's points. None where the other lacks it."""

    def error(left: list[Any], right: list[Any]) -> float:
        return MOST_ERROR if None in left + right else math.dist(left, right) / (math.hypot(*left) or 1)

    others = {tuple(point): rows for *point, rows in actual["points"]}
    return {
        (layer, block, name): min(MOST_ERROR, fmean(map(error, rows, others[layer, block, name])))
        if (layer, block, name) in others
        else None
        for layer, block, name, rows in expected["points"]
    }


def depth_figures(
    reference: Item, cell: Item, rounded: Item | None, dtype: str, tolerance: Tolerance
) -> dict[str, Any]:
    """`depth`, and `first_divergence` where that is sure. `rounded` is the reference once more, in half precision."""
    distance, errors = Distance.between([reference], [cell]), _errors(reference, cell)
    if not distance.exceeds(tolerance) or errors.get((None, "embedding", "")) is None:
        return {}
    noise = _errors(reference, rounded) if rounded else {}
    limits = {point: max(NOISE_FACTOR * (noise.get(point) or 0), LEAST_LIMIT[dtype]) for point in errors}
    measured = [(point, error) for point, error in errors.items() if error is not None]
    kept = {
        point: error
        for (point, error), (after, next_error) in zip(measured, [*measured[1:], measured[-1]], strict=True)
        if error < OTHER_MEANING or next_error > limits[after]
    }
    depth = [_entry(point, error, limits[point]) for point, error in kept.items()]
    head: Point = (None, "head", "")
    depth.append(_entry(head, MOST_ERROR if distance.broken else distance.mean_abs, tolerance.mean_abs))
    first = next((point for point, error in kept.items() if error > limits[point]), head)
    before = [None, *errors][[*errors, head].index(first)]
    # A block that was not traced may be the first. And many small errors can add up in the head.
    sure = before is None or (before in kept and (first != head or kept[before] <= limits[before] / 2))
    return {"depth": depth, **({"first_divergence": {"layer": first[0], "module": first[1]}} if sure else {})}


def _entry(point: Point, error: float, limit: float) -> dict[str, Any]:
    return {"layer": point[0], "module": point[1], "error": float(f"{error:.3g}"), "limit": float(f"{limit:.3g}")}
