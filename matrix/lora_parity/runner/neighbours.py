"""Finds the earlier run whose lock a new run's lock should stay close to."""

import threading
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from lora_parity.envs.lock import Lock
from lora_parity.spec.variants import Variant


@dataclass(eq=False)
class _Neighbour:
    """A variant that was added. Holding it keeps its `id` from passing to another object."""

    variant: Variant
    #: How many variants were added before it.
    number: int
    depth: int
    #: Each group that it is in, with the number of members that the group had before it.
    places: list[tuple[list["_Neighbour"], int]]
    lock: Lock | None = None


class Neighbours:
    """Remembers variants and their locks, in the order in which they were added.

    Two variants are neighbours if they ask for the same things, but for one package's version. So each variant joins
    one group for each package that it pins, whose members differ at most in that package.
    """

    def __init__(self) -> None:
        self._adding = threading.Lock()
        self._count = 0
        self._groups: dict[Hashable, list[_Neighbour]] = defaultdict(list)
        # A variant can't be hashed, so it is known by its id.
        self._added: dict[int, _Neighbour] = {}

    def add(self, variant: Variant) -> int:
        """Adds a variant and returns its depth, which is greater than that of every earlier neighbour.

        Variants of one depth are therefore never neighbours, and can be resolved side by side.
        """
        keys = _group_keys(variant)
        with self._adding:
            groups = [self._groups[key] for key in keys]
            deepest = max((group[-1].depth for group in groups if group), default=0)
            places = [(group, len(group)) for group in groups]
            added = _Neighbour(variant, self._count, deepest + 1, places)
            self._count += 1
            self._added[id(variant)] = added
            for group in groups:
                group.append(added)
            return added.depth

    def resolved(self, variant: Variant, lock: Lock) -> None:
        """Notes the lock of a variant that was added."""
        self._added[id(variant)].lock = lock

    def lock_near(self, variant: Variant) -> Lock | None:
        """Returns the lock of the latest earlier neighbour that has one."""
        candidates = []
        for group, earlier_count in self._added[id(variant)].places:
            for position in reversed(range(earlier_count)):
                if group[position].lock is not None:
                    candidates.append(group[position])
                    break
        if not candidates:
            return None
        return max(candidates, key=lambda neighbour: neighbour.number).lock


def _group_keys(variant: Variant) -> list[Hashable]:
    """Returns a key for each package that the variant pins, which holds all that it asks for but that version."""
    cuda_and_engines = (variant.axes.get("cuda"), *variant.loaded_entry.entry.engine)
    pins = variant.pins
    if not pins:
        return [cuda_and_engines]
    keys: list[Hashable] = []
    for package in pins:
        other_pins = frozenset((name, pin) for name, pin in pins.items() if name != package)
        keys.append((cuda_and_engines, package, other_pins))
    return keys
