"""Gets a run's records: from the store, by their content's key, or else from the run's engine."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import JobError
from lora_parity.core.files import write_text
from lora_parity.core.resources import KERNEL_BUILDER, SERVER, harness_digest
from lora_parity.envs.lock import Lock
from lora_parity.runner.plan import Plan, Run
from lora_parity_harness.protocol import RECORD_FORMAT, Item, Record, Request

#: A file is the record's JSON with this key first, which holds the hash of all that follows it.
HEAD = '{{"sha256": "{}", '
HEAD_LENGTH = len(HEAD.format(hashlib.sha256().hexdigest()))


def _sealed(rest: str) -> str:
    return HEAD.format(hashlib.sha256(rest.encode()).hexdigest()) + rest


@dataclass(frozen=True)
class Store:
    cache: Cache

    def _path(self, key: str) -> Path:
        return self.cache.root / "records" / f"{key}.json"

    def get(self, key: str) -> Record | None:
        """None also for one that is damaged, or from a later release, so that it is measured again."""
        try:
            text = self._path(key).read_text("utf-8")
            rest = text[HEAD_LENGTH:]
            record = Record(**json.loads("{" + rest)) if text == _sealed(rest) else None
        except (OSError, ValueError, TypeError):
            return None
        return record if record and record.format == RECORD_FORMAT else None

    def put(self, key: str, record: Record) -> None:
        """Keeps answers and refusals. A crash or a timeout may not happen again, so it is not kept."""
        if record.outcome in ("ok", "unsupported"):
            write_text(self._path(key), _sealed(json.dumps(vars(record))[1:]))


#: A measurement of no more tokens than this is not worth reading twice.
SMALL = 512
#: Measurements in memory at once: both kinds of scores, of two sides and of the reference in two more dtypes.
HELD = 8


class StoredItems(Sequence[Item]):
    """A large measurement's items stay on disk, so that a job holds only those that it is comparing."""

    def __init__(self, store: Store, shards: Sequence[str], length: int) -> None:
        self.store = store
        self.shards = shards
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> Any:
        return _read(self)[at]

    def __iter__(self) -> Iterator[Item]:
        return iter(_read(self))


@functools.lru_cache(maxsize=HELD)
def _read(stored: StoredItems) -> list[Item]:
    items: list[Item] = []
    for key in stored.shards:
        if (record := stored.store.get(key)) is None:
            where = stored.store.cache.root
            raise JobError(f"A record in {where} was removed or damaged during the job. Run it again to replace it.")
        items += record.items
    return items


def left_in(store: Store, shards: Sequence[str], items: list[Item]) -> Sequence[Item]:
    """The same items. `shards` are the keys of the stored records that hold them."""
    small = sum(len(item.get("ids", ())) for item in items) <= SMALL
    return items if small else StoredItems(store, shards, len(items))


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
        plan.runtime_of(lock).base(lock.target.python),
        plan.runtime.machine.hardware(plan.device),
        harness_digest(SERVER, run.variant.kind.module, *[KERNEL_BUILDER] * run.needs_kernels),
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
