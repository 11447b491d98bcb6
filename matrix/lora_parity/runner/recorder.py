"""Gets a run's records: from the store, by the key of their content, or else from the run's engine."""

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone

from lora_parity.analysis.records.questions import Question
from lora_parity.core.cache import digest
from lora_parity.core.resources import KERNEL_BUILDER, SERVER, harness_digest
from lora_parity.envs.lock import Lock
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.store import SMALL, Store, StoredItems, _parsed, _split
from lora_parity.runner.subject import Substitute
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest

#: Inputs to a stored record. An interruption loses at most one shard.
SHARD = 32

#: Makes a record that the store lacks. The text says what it is, for the progress display.
Ask = Callable[[AnyRequest, str], Record]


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
        [run.model.key, run.tokenizer.key],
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
        self._failed_scores: dict[str, Measured] = {}
        #: Whether the store lacked anything.
        self.asked = False

    def answer(self, question: Question) -> Measured:
        """Returns the whole measurement that analysis asks for. Raises RunFailure if there can be no engine."""
        request, adapter = question.request, question.request.adapter
        if adapter in self._failed_scores:
            # Scoring asks nothing but the adapter of an engine, so all else would fail alike.
            return self._failed_scores[adapter]
        title = question.name.replace("_", " ").replace("/", ", ")
        if isinstance(self._run.subject, Substitute):
            request = dataclasses.replace(request, adapter=None)
        elif adapter:
            title += f" ({adapter})"
        measured = self._measure(request, title)
        failed = not (measured.record.ok or measured.record.lacking)
        if adapter and question.name == "adapter_scores" and failed:
            self._failed_scores[adapter] = measured
        return measured

    def _measure(self, request: AnyRequest, what: str) -> Measured:
        keys, shards, texts = [], [], []
        total = len(request.inputs)
        for start in range(0, total, SHARD):
            part = dataclasses.replace(request, inputs=request.inputs[start : start + SHARD])
            adapter = part.adapter and self._run.adapters[part.adapter].key
            name = part.adapter if self._run.url else None
            key = digest(self._key, adapter, dataclasses.replace(part, adapter=name).to_text())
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

    def _make(self, key: str, request: AnyRequest, what: str) -> Record:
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
