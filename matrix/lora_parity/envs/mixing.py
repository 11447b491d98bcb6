"""Two lists of pins as two locks, and the environments between them."""

import dataclasses
import re
from collections.abc import Iterable

from packaging.requirements import Requirement

from lora_parity.core.cache import digest
from lora_parity.core.engines import families
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Lock, Target, commit_time, in_layer
from lora_parity.envs.quirks import quirks
from lora_parity.envs.resolve import LockRequest, Resolver


def _named(reason: str, names: Iterable[str], before: str = "") -> list[str]:
    """Those of `names` that a resolver's message mentions, in its order."""
    words = re.findall(rf"{before}(?<![\w-])([a-z0-9][a-z0-9-]*)(?=[=<>!~\[`]| has )", reason)
    return list(dict.fromkeys(word for word in words if word in names))


class MixedLocks:
    """`base` holds the entry's own pins, which apply where a list has none. Making one may raise JobError."""

    def __init__(
        self,
        resolver: Resolver,
        index: Index,
        base: LockRequest,
        target: Target,
        good: dict[str, str],
        bad: dict[str, str],
    ) -> None:
        self._resolver = resolver
        self._index = index
        self._base = base
        self._target = target
        needs, self._left_out = base.needs()
        self._essential = {Requirement(line).name for line in needs}
        #: What could not be taken as listed.
        self.notes: list[str] = []
        self._good_request, self.good = self._end("good", good, base)
        self._bad_request, self.bad = self._end("bad", bad, resolver.holding(base, self.good, self._good_request))
        self.listed = {*self._good_request.pins, *self._bad_request.pins}
        self.changes = [name for name in sorted(self.listed) if name in self.good.moved(self.bad)]
        self._locks = {frozenset(self.changes): self.bad, frozenset[str](): self.good}

    def _end(self, side: str, listed: dict[str, str], base: LockRequest) -> tuple[LockRequest, Lock]:
        """Keeps as much of the list as can be installed here."""
        pins, force = self._installable(side, base.pins | listed), list(base.force)
        while True:
            request = dataclasses.replace(base, pins=dict(pins), force=tuple(force))
            try:
                return request, self._resolver.lock(request, [self._target], f"the {side} end")
            except RunFailure as failure:
                # pip lets an environment contradict its packages' requirements, and the list says what was there.
                overridden = [name for name in _named(failure.reason, pins, "depends on ") if name not in force]
                spare = [name for name in _named(failure.reason, pins) if name not in self._essential]
                if failure.status == "unresolvable" and overridden:
                    force.append(overridden[0])
                    self.notes.append(f"The {side} end keeps {force[-1]} {pins[force[-1]]}, although: {failure}")
                elif spare and (failure.status == "unresolvable" or "Failed to build" in failure.reason):
                    self.notes.append(f"The {side} end goes without its pin of {spare[0]}: {failure}")
                    del pins[spare[0]]
                else:
                    raise JobError(f"The {side} end can't be installed: {failure}") from failure

    def _installable(self, side: str, pins: dict[str, str]) -> dict[str, str]:
        engines = {families()[name].package: None for name in self._base.engines}
        rules = quirks().applying(engines | pins, self._base.device)
        needless = {name for rule in rules for name in rule.exclude} | self._left_out
        needless |= set(in_layer("torch", pins)) if self._left_out else set()
        unknown = {
            name
            for name, pin in pins.items()
            if name not in self._essential | needless and not commit_time(pin) and not self._index.release(name, pin)
        }
        for names, why in ((needless, "these checks on this device don't use"), (unknown, "the index doesn't have")):
            if dropped := [f"{name} {pin}" for name, pin in pins.items() if name in names]:
                self.notes.append(f"The {side} end goes without what {why}: {', '.join(dropped)}.")
        return {name: pin for name, pin in pins.items() if name not in needless | unknown}

    def lock(self, point: frozenset[str]) -> Lock:
        """For a set of changes that `close` returned."""
        return self._locks[point]

    def close(self, changes: frozenset[str]) -> frozenset[str] | None:
        """Adds the changes that these only resolve with. None if they don't resolve at all."""
        while changes not in self._locks:
            others = [name for name in self.changes if name not in changes]
            try:
                lock = self._resolver.lock(self.request(changes), [self._target], self.label(changes))
            except RunFailure as failure:
                if not (more := _named(failure.reason, others)):
                    return None
            else:
                if not (more := [name for name in others if name in self.good.moved(lock)]):
                    self._locks[changes] = lock
            changes |= frozenset(more)
        return changes

    def request(self, changes: frozenset[str]) -> LockRequest:
        """The changes that are not made are only preferred, so that the resolver shows which of them must be."""
        good, bad = self._good_request, self._bad_request
        force = {*good.force, *bad.force}
        kept = {name: pin for name, pin in good.pins.items() if name not in changes}
        loose = [name for name in self.changes if name in kept and name not in force and not commit_time(kept[name])]
        pins = {name: pin for name, pin in kept.items() if name not in loose}
        pins |= {name: pin for name, pin in bad.pins.items() if name in changes}
        held = self.bad.pins | self.good.pins | {name: self.bad.pins[name] for name in changes & self.bad.pins.keys()}
        since = max(filter(None, map(self._resolver.date_of, (good, bad))), default=None)
        return dataclasses.replace(
            good, pins=pins, force=tuple(sorted(force)), also=tuple(loose), held=held, since=since
        )

    def label(self, changes: frozenset[str]) -> str:
        if not changes or len(changes) == len(self.changes):
            return f"the {'bad' if changes else 'good'} end"
        left = [name for name in self.changes if name not in changes]
        names, text = (left, "bad with good") if len(left) < len(changes) else (sorted(changes), "good with bad")
        more = f" and {len(names) - 3} more ({digest(names)[:4]})" if names[3:] else ""
        return f"{text} {', '.join(names[:3])}{more}"
