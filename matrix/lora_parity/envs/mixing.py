"""Makes locks of a good and a bad list of pins, and of the mixtures between them that `isolate` tries.

A change is a listed package whose version differs between the two ends. A mixture is the good end with some of the
changes made.
"""

import dataclasses
import re
from collections.abc import Collection

from packaging.requirements import Requirement

from lora_parity.core.cache import digest
from lora_parity.core.engines import families
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Lock, Target, commit_time, in_layer, without
from lora_parity.envs.quirks import quirks
from lora_parity.envs.resolve import LockRequest, Resolver

#: Matches a package's name in uv's messages, where a specifier, an extra, a backtick or "has" comes after it.
PACKAGE_IN_MESSAGE = r"(?<![\w-])([a-z0-9][a-z0-9-]*)(?=[=<>!~\[`]| has )"
NAMES_IN_LABEL = 3


def _mentioned(message: str, packages: Collection[str], after: str = "") -> list[str]:
    """Returns the packages that uv's message mentions, in its order. With `after`, only those after these words."""
    names = re.findall(after + PACKAGE_IN_MESSAGE, message)
    return [name for name in dict.fromkeys(names) if name in packages]


class MixedLocks:
    """The locks of the two ends, and of each mixture that has been resolved so far."""

    def __init__(
        self,
        resolver: Resolver,
        index: Index,
        base: LockRequest,
        target: Target,
        good: dict[str, str],
        bad: dict[str, str],
    ) -> None:
        """Resolves both ends, or raises JobError. The entry's own pins, in `base`, apply where a list has none."""
        self._resolver = resolver
        self._index = index
        self._base = base
        self._target = target
        required, self._left_out = base.needs()
        #: The packages that the engines themselves require, whose pins are never dropped.
        self._essential = {Requirement(line).name for line in required}
        #: Sentences for the user about what could not be taken as listed.
        self.notes: list[str] = []
        self._good_request, self.good = self._resolve_end("good", good, base)
        near_good = resolver.holding(base, self.good, self._good_request)
        self._bad_request, self.bad = self._resolve_end("bad", bad, near_good)
        #: The packages that either end pins.
        self.listed = {*self._good_request.pins, *self._bad_request.pins}
        self.changes = sorted(self.listed & self.good.moved(self.bad))
        self._locks: dict[frozenset[str], Lock] = {frozenset(self.changes): self.bad, frozenset(): self.good}

    def lock(self, point: frozenset[str]) -> Lock:
        """Returns the lock for a set of changes that `close` has returned."""
        return self._locks[point]

    def close(self, changes: frozenset[str]) -> frozenset[str] | None:
        """Returns these changes with all others that they only resolve with, or None if they don't resolve at all."""
        while changes not in self._locks:
            unmade = self._unmade(changes)
            try:
                lock = self._resolver.lock(self.request(changes), [self._target], self.label(changes))
            except RunFailure as failure:
                also_needed = _mentioned(failure.reason, unmade)
                if not also_needed:
                    return None
            else:
                moved = self.good.moved(lock)
                also_needed = [name for name in unmade if name in moved]
                if not also_needed:
                    self._locks[changes] = lock
            changes = changes.union(also_needed)
        return changes

    def request(self, changes: frozenset[str]) -> LockRequest:
        """Returns the request for the good end with these changes made.

        For the other changes, the good version is only preferred, so that the resolver shows which must be made too.
        """
        good = self._good_request
        bad = self._bad_request
        forced = {*good.force, *bad.force}
        good_pins = without(good.pins, changes)
        only_preferred = []
        for name in self.changes:
            if name in good_pins and name not in forced and not commit_time(good_pins[name]):
                only_preferred.append(name)
        pins = without(good_pins, only_preferred)
        pins |= {name: pin for name, pin in bad.pins.items() if name in changes}
        held = self.bad.pins | self.good.pins
        held |= {name: pin for name, pin in self.bad.pins.items() if name in changes}
        dates = [self._resolver.date_of(good), self._resolver.date_of(bad)]
        return dataclasses.replace(
            good,
            pins=pins,
            force=tuple(sorted(forced)),
            also=tuple(only_preferred),
            held=held,
            since=max(filter(None, dates), default=None),
        )

    def label(self, changes: frozenset[str]) -> str:
        """Returns a short name for a mixture, which tells how it differs from the nearer end."""
        if not changes:
            return "the good end"
        if len(changes) == len(self.changes):
            return "the bad end"
        unmade = self._unmade(changes)
        if len(unmade) < len(changes):
            return f"bad with good {_shortened(unmade)}"
        return f"good with bad {_shortened(sorted(changes))}"

    def _unmade(self, changes: frozenset[str]) -> list[str]:
        return [name for name in self.changes if name not in changes]

    def _resolve_end(self, side: str, listed: dict[str, str], base: LockRequest) -> tuple[LockRequest, Lock]:
        """Returns the request and the lock for one end, which keep as much of its list as can be installed here."""
        pins = self._installable(side, base.pins | listed)
        forced = list(base.force)
        while True:
            request = dataclasses.replace(base, pins=dict(pins), force=tuple(forced))
            try:
                return request, self._resolver.lock(request, [self._target], f"the {side} end")
            except RunFailure as failure:
                if name := _pin_to_force(failure, pins, forced):
                    self.notes.append(f"The {side} end keeps {name} {pins[name]}, although: {failure}")
                    forced.append(name)
                elif name := _pin_to_drop(failure, pins, self._essential):
                    self.notes.append(f"The {side} end goes without its pin of {name}: {failure}")
                    del pins[name]
                else:
                    raise JobError(f"The {side} end can't be installed: {failure}") from failure

    def _installable(self, side: str, pins: dict[str, str]) -> dict[str, str]:
        """Returns the pins without those that are needless or that the index lacks, and notes which those were."""
        needless = self._needless(pins)
        unknown = set()
        for name, pin in without(pins, self._essential | needless).items():
            if not commit_time(pin) and not self._index.release(name, pin):
                if not self._index.answers_about(name):
                    raise JobError(f"The {side} end can't be installed: {self._index.not_released(name, pin)}")
                unknown.add(name)
        self._note_dropped(side, pins, needless, "these checks on this device don't use")
        self._note_dropped(side, pins, unknown, "the index doesn't have")
        return without(pins, needless | unknown)

    def _needless(self, pins: dict[str, str]) -> set[str]:
        """Returns the packages that these checks on this device don't use."""
        engine_packages = {families()[engine].package: None for engine in self._base.engines}
        needless = set(self._left_out)
        for rule in quirks().applying(engine_packages | pins, self._base.device):
            needless.update(rule.exclude)
        if self._left_out:
            # No weights are loaded, so torch's libraries go with torch.
            needless.update(in_layer("torch", pins))
        return needless

    def _note_dropped(self, side: str, pins: dict[str, str], names: set[str], why: str) -> None:
        dropped = [f"{name} {pin}" for name, pin in pins.items() if name in names]
        if dropped:
            self.notes.append(f"The {side} end goes without what {why}: {', '.join(dropped)}.")


def _pin_to_force(failure: RunFailure, pins: dict[str, str], forced: list[str]) -> str | None:
    """Returns a package whose pin contradicts what another one requires, and is not forced yet.

    pip lets an environment contradict its packages' requirements, and the list says what was really there.
    """
    if failure.status != "unresolvable":
        return None
    contradicted = _mentioned(failure.reason, pins, after="depends on ")
    return next((name for name in contradicted if name not in forced), None)


def _pin_to_drop(failure: RunFailure, pins: dict[str, str], essential: set[str]) -> str | None:
    """Returns a package that uv can't resolve or build as it is pinned, and whose pin can be done without."""
    if failure.status != "unresolvable" and "Failed to build" not in failure.reason:
        return None
    return next((name for name in _mentioned(failure.reason, pins) if name not in essential), None)


def _shortened(names: list[str]) -> str:
    """Returns the first few names. If there are more, a digest of them all keeps two such texts apart."""
    text = ", ".join(names[:NAMES_IN_LABEL])
    if len(names) > NAMES_IN_LABEL:
        text += f" and {len(names) - NAMES_IN_LABEL} more ({digest(names)[:4]})"
    return text
