"""Gets a run's records: from the store, by the key of their content, or else from the run's engine."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from lora_parity.analysis.records.questions import Question
from lora_parity.core.cache import digest
from lora_parity.core.files import file_digest
from lora_parity.core.resources import KERNEL_BUILDER, SERVER, harness_digest
from lora_parity.envs.lock import Lock
from lora_parity.runner.images import planned_image_options
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.server_settings import server_settings
from lora_parity.runner.store import Store, UnparsedRecord, parse_items
from lora_parity.runner.subject import Substitute
from lora_parity_harness.protocol import Item, Record
from lora_parity_harness.requests import AnyRequest

#: A request is split into shards of this many inputs, and each is stored alone. An interruption loses at most one.
SHARD_SIZE = 32

#: Makes a record that the store lacks. The text is its title in the progress display.
Ask = Callable[[AnyRequest, str], Record]


@dataclass(frozen=True)
class Measured:
    """A whole measurement, put together from its shards."""

    key: str
    record: Record


def run_key(plan: Plan, run: Run, lock: Lock) -> str:
    """Returns a digest of all that can change what a started engine answers. No name, path or tolerance is in it."""
    variant = run.variant
    harness_modules = [SERVER, plan.module_of(run)]
    if run.needs_kernels:
        harness_modules.append(KERNEL_BUILDER)
    if plan.spec.has_images:
        # An engine imports some of the harness's modules by itself, where an option names them.
        harness_modules = []
    engine = "script" if run.script else variant.engine
    users_files = [*run.files.values(), *run.command_files.values(), *run.code]
    return digest(
        lock.digest,
        plan.runtime_of(lock).base(lock.target.python),
        plan.runtime.machine.hardware(plan.device),
        harness_digest(*harness_modules),
        [engine, run.device, run.dtype, plan.context, run.loads_weights, bool(run.adapters)],
        [planned_image_options(run) | run.options, run.env, run.shims, plan.spec.file.trust_remote_code],
        [run.model.key, run.tokenizer.key],
        [run.settings, variant.axes.get("cuda"), run.url, variant.loaded_entry.entry.served_as],
        server_settings(run).key(plan, run),
        [file_digest(file) for file in users_files],
    )


class Recorder:
    """Answers the questions of analysis for one run, and asks its engine only for what the store lacks.

    `claim` is called before the engine is first asked, and waits for anyone else who is making the same records.
    """

    def __init__(self, run: Run, key: str, store: Store, ask: Ask, repeat: int, claim: Callable[[], object]) -> None:
        self._run = run
        self._key = digest(key, repeat)
        self._store = store
        self._ask = ask
        self._claim = claim
        self._claimed = False
        #: Failures and a running server's answers, by key, so that the engine is not asked for them twice.
        self._unstored: dict[str, Record] = {}
        #: The failure of each adapter that could not even be scored.
        self._failed_scores: dict[str, Measured] = {}
        #: Whether the store lacked anything.
        self.asked = False

    def answer(self, question: Question) -> Measured:
        """Returns the whole measurement that analysis asks for. Raises RunFailure if there can be no engine."""
        request = question.request
        adapter = request.adapter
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

    def _measure(self, request: AnyRequest, title: str) -> Measured:
        """Returns the request's shards joined into one measurement, or else the first shard that failed."""
        keys: list[str] = []
        shards: list[UnparsedRecord] = []
        total = len(request.inputs)
        for start in range(0, total, SHARD_SIZE):
            shard_request = dataclasses.replace(request, inputs=request.inputs[start : start + SHARD_SIZE])
            shard_title = title if total <= SHARD_SIZE else f"{title}, from case {start + 1} of {total}"
            key = self._shard_key(shard_request)
            shard = self._shard(key, shard_request, shard_title)
            if not shard.without_items.ok:
                return Measured(key, shard.without_items)
            keys.append(key)
            shards.append(shard)

        items: Sequence[Item]
        if self._run.url:
            # A running server's answers are not in the store, so they can't be left there.
            items = parse_items(shard.items_json for shard in shards)
        else:
            items = self._store.items_of(keys, shards, total)
        return Measured(digest(keys), _joined(shards, items))

    def _shard_key(self, request: AnyRequest) -> str:
        """Returns the key of a shard. An adapter counts by its content, and for a running server by its name too."""
        adapter_key = request.adapter and self._run.adapters[request.adapter].key
        if not self._run.url:
            request = dataclasses.replace(request, adapter=None)
        return digest(self._key, adapter_key, request.to_text())

    def _shard(self, key: str, request: AnyRequest, title: str) -> UnparsedRecord:
        """Returns one shard: from the store, from an earlier question, or else from the engine."""
        if stored := self._store.get_unparsed(key):
            return stored
        record = self._unstored.get(key) or self._ask_engine(key, request, title)
        return UnparsedRecord.of(record)

    def _ask_engine(self, key: str, request: AnyRequest, title: str) -> Record:
        """Has the engine make a record, and keeps it."""
        if not self._claimed:
            self._claim()
            self._claimed = True
            # Whoever had the claim before may have made it meanwhile.
            if stored := self._store.get(key):
                return stored

        self.asked = True
        record = self._ask(request, title)
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        record = dataclasses.replace(record, date=now)
        # What a running server answers can change at any time.
        if not self._run.url:
            self._store.put(key, record)
        if not record.ok or self._run.url:
            self._unstored[key] = record
        return record


def _joined(shards: Sequence[UnparsedRecord], items: Sequence[Item]) -> Record:
    """Returns the last shard's record with these items, and with the warnings and token texts of all the shards."""
    warnings: list[str] = []
    pieces: dict[str, str] = {}
    for shard in shards:
        warnings += shard.without_items.warnings
        pieces |= shard.without_items.pieces
    distinct_warnings = list(dict.fromkeys(warnings))
    return dataclasses.replace(shards[-1].without_items, items=items, warnings=distinct_warnings, pieces=pieces)
