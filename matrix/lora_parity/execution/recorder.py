"""Gets a run's records: from the store where they are there, and from its engine where they are not."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone

from lora_parity.cache import digest
from lora_parity.environments.lock import Lock
from lora_parity.execution.stored import left_in
from lora_parity.plan import Plan, Run
from lora_parity.resources import harness_digest
from lora_parity.store import Store
from lora_parity_harness.protocol import Record, Request

#: Inputs to a stored record. An interruption loses at most one shard.
SHARD = 32

#: Makes a record that the store lacks. The text says what it is, for the progress display.
Ask = Callable[[Request, str], Record]


@dataclass(frozen=True)
class Measured:
    """A whole measurement, put together from its shards."""

    key: str
    record: Record


def run_key(plan: Plan, run: Run, lock: Lock) -> str:
    """All that can change what a started engine answers: no name, path or tolerance."""
    return digest(
        lock.digest,
        plan.runtime.base(lock.target.python),
        plan.runtime.machine.hardware(plan.device),
        harness_digest(),
        [
            "script" if run.script else run.variant.engine,
            run.device,
            run.dtype,
            plan.context,
            run.weights,
            bool(run.adapters),
        ],
        [run.options, run.env, run.shims, plan.spec.file.trust_remote_code],
        [run.model.digest, run.tokenizer.digest],
        [run.settings, run.variant.axes.get("cuda"), run.url, run.variant.side.entry.served_as],
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in (*run.files.values(), *run.code)],
    )


class Recorder:
    """`claim` is called before the engine is first asked, and waits for anyone else who is making the same records."""

    def __init__(self, run: Run, key: str, store: Store, ask: Ask, repeat: int, claim: Callable[[], object]) -> None:
        self._claim = claim
        self._claimed = False
        self._run = run
        self._key = digest(key, repeat)
        self._store = store
        self._ask = ask
        self._unstored: dict[str, Record] = {}
        #: Whether the store lacked anything.
        self.asked = False

    def measure(self, request: Request, what: str) -> Measured:
        keys, shards = [], []
        total = len(request.inputs)
        for start in range(0, total, SHARD):
            part = dataclasses.replace(request, inputs=request.inputs[start : start + SHARD])
            adapter = part.adapter and self._run.adapters[part.adapter].digest
            name = part.adapter if self._run.url else None
            key = digest(self._key, adapter, name, part.measurement, part.generation, part.changes, part.inputs)
            title = what if total <= SHARD else f"{what}, from case {start + 1} of {total}"
            record = self._store.get(key) or self._unstored.get(key) or self._make(key, part, title)
            if not record.ok:
                return Measured(key, record)
            keys.append(key)
            shards.append(record)
        items = [item for shard in shards for item in shard.items]
        whole = dataclasses.replace(
            shards[-1],
            items=items if self._run.url else left_in(self._store, keys, items),
            warnings=list(dict.fromkeys(warning for shard in shards for warning in shard.warnings)),
            pieces={token: text for shard in shards for token, text in shard.pieces.items()},
        )
        return Measured(digest(keys), whole)

    def _make(self, key: str, request: Request, what: str) -> Record:
        if not self._claimed:
            self._claim()
            self._claimed = True
            if found := self._store.get(key):
                return found
        self.asked = True
        record = self._ask(request, what)
        record = dataclasses.replace(record, date=datetime.now(timezone.utc).isoformat(timespec="seconds"))
        # What a running server answers can change at any time.
        if not self._run.url:
            self._store.put(key, record)
        if not record.ok or self._run.url:
            self._unstored[key] = record
        return record
