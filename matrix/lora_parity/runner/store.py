"""Gets a run's records: from the store, by their content's key, or else from the run's engine."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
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


#: The items end the record, on a line of their own, so that the rest can be read without them. JSON has no other use
#: for a line break.
ITEMS = ',\n"items": '


def _json(record: Record, items: Iterable[str]) -> str:
    """`items` has the JSON of each part of its items."""
    rest = {name: value for name, value in vars(record).items() if name != "items"}
    return f"{json.dumps(rest)[:-1]}{ITEMS}[{', '.join(part[1:-1] for part in items)}]}}"


def as_json(record: Record) -> str:
    items = record.items
    return _json(record, items.texts() if isinstance(items, StoredItems) else [json.dumps(items)])


@dataclass(frozen=True)
class Store:
    cache: Cache

    def _path(self, key: str) -> Path:
        return self.cache.root / "records" / f"{key}.json"

    def read(self, key: str) -> tuple[Record, str] | None:
        """A record without its items, and their JSON.

        None also for one that is damaged, or from a later release, so that it is measured again.
        """
        try:
            text = self._path(key).read_text("utf-8")
            rest, _, items = text[HEAD_LENGTH:-1].partition(ITEMS)
            record = Record(**json.loads(f"{{{rest}}}")) if text == _sealed(text[HEAD_LENGTH:]) else None
        except (OSError, ValueError, TypeError):
            return None
        if record is None or record.format != RECORD_FORMAT:
            return None
        # The first release wrote all on one line.
        return (record, items) if items else _split(record)

    def get(self, key: str) -> Record | None:
        found = self.read(key)
        return found and dataclasses.replace(found[0], items=json.loads(found[1]))

    def put(self, key: str, record: Record) -> None:
        """Keeps answers and refusals. A crash or a timeout may not happen again, so it is not kept."""
        if record.outcome in ("ok", "unsupported"):
            write_text(self._path(key), _sealed(as_json(record)[1:]))


def _split(record: Record) -> tuple[Record, str]:
    return dataclasses.replace(record, items=[]), json.dumps(record.items)


#: A measurement whose JSON has no more characters than this is not worth reading twice.
SMALL = 10_000
#: Measurements in memory at once: the reference's, which each cell is held against, and as many of that cell's.
HELD = 10


@dataclass(frozen=True)
class StoredItems(Sequence[Item]):
    """A large measurement's items stay on disk, so that a job holds only those that it is comparing."""

    store: Store
    #: The keys of the stored records that hold them.
    shards: tuple[str, ...]
    length: int
    #: Of their text, since records that were removed come back under the same keys.
    text_hash: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, at: Any) -> Any:
        return json.loads(next(self.texts()))[0] if at == 0 else _read(self)[at]

    def __iter__(self) -> Iterator[Item]:
        return iter(_read(self))

    def texts(self) -> Iterator[str]:
        for key in self.shards:
            if (found := self.store.read(key)) is None:
                where = self.store.cache.root
                raise JobError(
                    f"A record in {where} was removed or damaged during the job. Run it again to replace it."
                )
            yield found[1]


def _parsed(texts: Iterable[str]) -> list[Item]:
    return [item for text in texts for item in json.loads(text)]


@functools.lru_cache(maxsize=HELD)
def _read(stored: StoredItems) -> list[Item]:
    return _parsed(stored.texts())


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
        keys, shards, texts = [], [], []
        total = len(request.inputs)
        for start in range(0, total, SHARD):
            part = dataclasses.replace(request, inputs=request.inputs[start : start + SHARD])
            adapter = part.adapter and self._run.adapters[part.adapter].digest
            name = part.adapter if self._run.url else None
            key = digest(self._key, adapter, name, part.measurement, part.generation, part.changes, part.inputs)
            title = what if total <= SHARD else f"{what}, from case {start + 1} of {total}"
            record, text = self._store.read(key) or _split(self._unstored.get(key) or self._make(key, part, title))
            if not record.ok:
                return Measured(key, record)
            keys.append(key)
            shards.append(record)
            texts.append(text)
        held = self._run.url or sum(map(len, texts)) <= SMALL
        whole = dataclasses.replace(
            shards[-1],
            items=_parsed(texts) if held else StoredItems(self._store, tuple(keys), total, hash(tuple(texts))),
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
