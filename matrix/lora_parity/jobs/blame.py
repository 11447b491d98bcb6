"""Tests whether a boundary is its package's doing, or that of the packages that had to move with it.

The resolver can't separate them, or they would not have moved. So releases are swapped between the two locks by hand.
"""

from __future__ import annotations

import functools

from lora_parity.jobs.lab import Lab
from lora_parity.jobs.symptoms import Symptom, Trial
from lora_parity.plan import Run
from lora_parity.results.searches import Blame
from lora_parity.search.isolate import GOOD, Changes, Isolator
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import brief
from lora_parity.words import listed, some


def blame(lab: Lab, symptom: Symptom, package: str, near: Run, far: Run) -> Blame:
    """`near` is the side towards the good end."""
    assert near.lock and far.lock
    before, after = near.lock, far.lock
    moved = before.moved(after) - {package}
    if "torch" in moved | {package}:
        moved -= {*before.torch_packages, *after.torch_packages} - {"torch"}
    # A run that crashed can't say what it had imported.
    known = lab.imported(near) and lab.imported(far)
    suspects = sorted(moved & lab.imported(near, far) if known else moved)
    python = ["python"] if before.target != after.target else []
    if not suspects + python:
        return Blame("package", [], "The engine imported none of them." if moved else "")
    everything = frozenset([package, *suspects])
    old, new = (f"{package} {brief(lock.value(package))}" for lock in (before, after))

    @functools.cache
    def run_of(point: Changes) -> Run:
        if point in (GOOD, everything):
            return far if point else near
        if package in point:
            lock, label = before.swapped(after, point), f"{new} with the other side's packages"
        else:
            lock, label = (
                after.swapped(before, everything - point),
                f"{old} with the other side's {some(sorted(point), 3)}",
            )
        pinned = near.variant.pinning({name: lock.value(name) for name in everything if name in lock.pins})
        variant = Variant(pinned.side, pinned.engine, pinned.axes | {"swapped": sorted(point)})
        return lab.planner.add(variant, label, lambda: lock)

    jury = Trial(lab, symptom, run_of, GOOD).jury
    others, alone = frozenset(suspects), frozenset([package])
    if suspects and jury.differ(GOOD, others) is False:
        return Blame("package", [], f"That is not the cause: with those releases and {old}, nothing changes.")
    if suspects and jury.differ(others, everything) is False:
        fewest = (
            suspects + python
            if python
            else [*Isolator(suspects, (), lambda point: point, jury).shrink(others).culprits]
        )
        return Blame(
            "others", fewest, f"The cause is {listed(fewest)}, not {package}: the change shows with {old} too."
        )
    if suspects and jury.differ(alone, everything) is False:
        return Blame("package", [], f"That is not the cause: {new} alone brings the change.")
    if suspects and jury.differ(GOOD, alone) is False and jury.obstacle(others) is None:
        return Blame("together", suspects, f"It takes {package} and {listed(suspects)} together.")
    why = (
        jury.obstacle(others) or jury.obstacle(alone) or "each side's part changes the answers"
        if suspects
        else "Python moved"
    )
    return Blame(
        "unknown",
        suspects + python,
        f"Can't tell {package} from {listed(suspects + python)}: swapped, {why.rstrip('.')}.",
    )
