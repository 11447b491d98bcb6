"""Finds the earlier run whose lock a new one should stay close to."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Hashable

from lora_parity.environments.lock import Lock
from lora_parity.spec.variants import Variant


class Neighbours:
    """Two variants are neighbours if they ask for the same things, but for one package's version."""

    def __init__(self) -> None:
        self._adding = threading.Lock()
        self._variants: list[Variant] = []
        self._lines: dict[Hashable, list[int]] = defaultdict(list)
        #: For each variant's id: its number, and each line that it is on with how many came before it there.
        self._places: dict[int, tuple[int, list[tuple[list[int], int]]]] = {}
        self._depths: list[int] = []
        self._locks: dict[int, Lock] = {}

    def add(self, variant: Variant) -> int:
        """Returns its depth, which is greater than that of every earlier neighbour."""
        pins, kind = variant.pins, (variant.axes.get("cuda"), *variant.side.entry.engine)
        keys = [(kind, name, frozenset(pins.items() - {(name, pins.get(name))})) for name in pins or [""]]
        with self._adding:
            number, lines = len(self._variants), [self._lines[key] for key in keys]
            self._variants.append(variant)
            self._places[id(variant)] = number, [(line, len(line)) for line in lines]
            self._depths.append(1 + max((self._depths[line[-1]] for line in lines if line), default=0))
            for line in lines:
                line.append(number)
            return self._depths[number]

    def resolved(self, variant: Variant, lock: Lock) -> None:
        self._locks[self._places[id(variant)][0]] = lock

    def lock_near(self, variant: Variant) -> Lock | None:
        """That of the latest earlier neighbour which has one."""
        latest = (
            next((line[at] for at in reversed(range(before)) if line[at] in self._locks), -1)
            for line, before in self._places[id(variant)][1]
        )
        return self._locks.get(max(latest))
