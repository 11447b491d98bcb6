"""`batch`: however a prompt reaches an engine, it must be continued as it is alone. Each side is held to itself."""

from __future__ import annotations

import dataclasses

from lora_parity.checks.comparison import Comparison
from lora_parity.checks.flips import Flips
from lora_parity.checks.greedy import UNSURE
from lora_parity.checks.logprobs import Distance
from lora_parity.checks.sides import Side
from lora_parity.checks.statistics import rounded
from lora_parity.results.values import Finding

#: From the simplest on, so the first that fails says the most.
WAYS = {
    "repeated": "sent a second time",
    "together": "in one batch",
    "crowded": "among many other requests",
    "mixed": "among requests for other adapters",
    "cached": "from a cached prefix",
    "reloaded": "after the adapter's name was loaded with other weights first",
}


def variation(side: Side) -> Distance:
    first, second = side.items("scored_twice")
    return Distance.between([first], [second])


def check(comparison: Comparison) -> Finding:
    side = comparison.right
    tolerance = comparison.calibration.tolerance("adapter_scores", [side.precision] * 2)
    (item,) = side.items("batch")
    flips = {
        way: Flips.of([(str(at), alone, sent) for at, (alone, sent) in enumerate(item[way])], tolerance.max_abs)
        for way in WAYS
        if way in item
    }
    distances = {way: found.distance(rivals=True) for way, found in flips.items()}
    distances["repeated"] = max(distances["repeated"], variation(side), key=lambda d: (d.exceeds(tolerance), d.max_abs))
    flipped = [way for way, found in flips.items() if found.faults]
    unsure = [way for way in flipped if flips[way].hidden and side.precision != "float32"]
    failed = [way for way in flips if distances[way].exceeds(tolerance) or (way in flipped and way not in unsure)]
    figures = {
        "ways": list(flips),
        "failed_ways": failed,
        "max_abs": rounded(max(distance.max_abs for distance in distances.values())),
        "tolerance": {"max_abs": rounded(tolerance.max_abs), "source": tolerance.source},
    }
    for way in (failed or unsure)[:1]:
        found = flips[way]
        what = f"{len(found.faults)} of {len(found.paired)} answers change"
        what = what if found.faults else distances[way].finding(tolerance, "logprobs").reason
        reason = f"{WAYS[way]}, {what}"
        return (
            Finding("differs", reason, figures) if failed else Finding("inconclusive", f"{reason}, {UNSURE}", figures)
        )
    return Finding("agree", figures=figures)


def compare(comparison: Comparison) -> Finding:
    """Two sides differ if one fails in a way that the other has and doesn't."""
    right = check(comparison)
    left = check(dataclasses.replace(comparison, right=comparison.left))
    for one, other in ((right, left), (left, right)):
        if set(one.figures["failed_ways"]) & set(other.figures["ways"]) - set(other.figures["failed_ways"]):
            return one
    return Finding("agree", figures=right.figures)
