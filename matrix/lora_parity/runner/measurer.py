"""Carries out a cell, a run or a whole plan. The reference writes the script, and every other run replays it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lora_parity.analysis.script import RecordRequest, Replay, Script
from lora_parity.core.cache import digest
from lora_parity.core.checks import CHECKS, NEXT_TOKENS, greedy_settings, needs_weights, records_for, stressed
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.threads import side_by_side
from lora_parity.envs.runtimes.ledger import torch_layer
from lora_parity.runner.interpreter import TOO_SLOW, left_out
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.scheduler import ResourceRequest
from lora_parity.runner.store import Measured, Recorder, Store, run_key
from lora_parity.runner.worker import Executor, Worker, WorkerForEachAdapter
from lora_parity.spec.cases import Case, long_text, varied_texts
from lora_parity_harness.protocol import Record, Request

#: A cell's measurements, under the names that the ladder gives them.
Records = dict[str, Measured]


def _ids(record: Record) -> list[list[int]]:
    return [item["ids"] for item in record.items]


class CellRecorder:
    def __init__(self, plan: Plan, run: Run, recorder: Recorder, adapter: str | None) -> None:
        self._plan = plan
        self._run = run
        self._recorder = recorder
        self._adapter = adapter
        self._greedy = greedy_settings(plan.runs[0].generation)
        self.records: Records = {}
        #: The same, without their keys.
        self._plain: dict[str, Record] = {}

    def go_on_with(self, recorder: Recorder) -> None:
        """That of a merged checkpoint, which is asked for no adapter."""
        self._recorder, self._adapter = recorder, None

    def _take(self, wanted: RecordRequest) -> Record:
        if wanted.name not in self.records:
            self.records[wanted.name] = self._measure(wanted)
            self._plain[wanted.name] = self.records[wanted.name].record
        return self._plain[wanted.name]

    def _measure(self, wanted: RecordRequest) -> Measured:
        inputs, scores = wanted.inputs, self.records.get("adapter_scores")
        if wanted.from_cases:
            tokens = self._aside("ids of the task", [case.prompt for case in wanted.from_cases])
            if not tokens.record.ok:
                return tokens
            self._check_lengths(wanted.from_cases, tokens.record)
            inputs = _ids(tokens.record)
        if wanted.with_adapter and scores and not (scores.record.ok or scores.record.lacking):
            # Scoring asks nothing but the adapter of an engine, so all else would fail alike.
            return scores
        adapter = self._adapter if wanted.with_adapter else None
        what = wanted.name.replace("_", " ").replace("/", ", ") + (f" ({adapter})" if adapter else "")
        return self._recorder.measure(Request(wanted.measurement, inputs, adapter, wanted.generation), what)

    def _aside(self, what: str, texts: list[Any]) -> Measured:
        """Token ids that are only a means to another measurement."""
        return self._recorder.measure(Request("tokenize", texts), what)

    def _tokenize(self, name: str, cases: Sequence[Case]) -> Record:
        return self._take(RecordRequest(name, "tokenize", [case.prompt for case in cases]))

    def write_script(self) -> Script | Record:
        """The script; or the record that says why there can be none."""
        tokens = self._tokenize("prompt_ids", self._plan.spec.cases)
        if not tokens.ok:
            return tokens
        prompts = _ids(tokens)
        stress_ids = self._stress_script(tokens.loaded.get("positions"))
        if not needs_weights(self._plan.spec.checks):
            return Script(prompts, stress=stress_ids)
        self._check_lengths(self._plan.spec.cases, tokens)
        greedy = self._take(RecordRequest("greedy", "generate", prompts, generation=self._greedy))
        if not greedy.ok and self._adapter:
            # What the engines do with an adapter that the reference can't load is still worth knowing.
            request = Request("generate", prompts, generation=self._greedy)
            greedy = self._recorder.measure(request, "greedy without the adapter").record
        if not greedy.ok:
            return self._plain["greedy"]
        varied = _ids(self._aside("ids of the varied texts", varied_texts()).record) if self._plan.coarse else []
        return Script(prompts, greedy.items, varied, stress_ids)

    def _check_lengths(self, cases: Sequence[Case], tokens: Record) -> None:
        """An engine would cut such a case, refuse it or answer nonsense. Scaled RoPE moves the limit."""
        limit, new = tokens.loaded.get("positions"), self._greedy["max_new_tokens"]
        if not limit or self._run is not self._plan.runs[0] or "rope_scaling" in self._run.settings | self._run.options:
            return
        lengths = ((case.id, len(ids)) for case, ids in zip(cases, _ids(tokens), strict=True))
        if long := [f"{name} ({length:,} tokens)" for name, length in lengths if length + new > limit]:
            named = ", ".join(long[:5]) + (f" and {len(long) - 5} more" if long[5:] else "")
            cause = f"too long for the model's {limit:,} positions, with {new} new tokens: {named}."
            raise self._plan.spec.document.error(("cases",), f"{cause} Shorten or remove them: no case is cut.")

    def _stress_script(self, positions: int | None) -> dict[str, list[int]]:
        stress = self._plan.spec.stress
        found = {
            case.id: ids
            for case in stress.cases
            for ids in _ids(self._tokenize(stressed(case.id, "prompt_ids"), [case]))
        }
        fitting = {name: length for name, length in stress.long.items() if positions is None or length < positions}
        for ids in (
            _ids(self._aside("ids of the long text", [long_text(max(fitting.values(), default=0))]).record)
            if fitting
            else []
        ):
            found |= {name: ids[:length] for name, length in fitting.items()}
        return found

    def replay(self, script: Script, checks: Sequence[str]) -> None:
        """Each check whose own record is needed says what to measure, and each request has its turn."""
        run, spec = self._run, self._plan.spec
        if run.most_cases:
            script, spec = script.first(run.most_cases), dataclasses.replace(spec, cases=spec.cases[: run.most_cases])
        for check in left_out(run, spec, checks):
            record = Record("unsupported", reason=TOO_SLOW, lacking=True)
            self.records |= dict.fromkeys(CHECKS[check].records, Measured(digest(TOO_SLOW), record))
        needed = records_for(checks) - self.records.keys() if run.most_cases else records_for(checks)
        calibrates = run.rerun or run is self._plan.runs[0]
        replay = Replay(spec, script, self._plain, run.generation, self._greedy, run.device, run.coarse, calibrates)
        modules = (row.load() for row in CHECKS.values() if row.records[-1] in needed)
        requests = [module.requests(replay) for module in modules if hasattr(module, "requests")]
        for wanted in heapq.merge(*requests, key=lambda request: request.turn):
            self._take(wanted)


#: For each adapter, the reference's script, or the record that says why it has none.
Scripts = dict[str | None, Script | Record]


@dataclass(frozen=True)
class Scope:
    """What to measure."""

    adapters: tuple[str | None, ...]
    #: In ladder order.
    checks: tuple[str, ...]

    @classmethod
    def whole(cls, plan: Plan) -> Scope:
        return cls(tuple(plan.adapters), tuple(plan.spec.checks))


@dataclass
class RunOutcome:
    run: Run
    scope: Scope
    failure: RunFailure | None = None
    cells: dict[str | None, Records] = field(default_factory=dict)
    #: Whether the store lacked any of its records.
    executed: bool = False
    log: Path | None = None


def require_scripts(reference: RunOutcome, scripts: Scripts, who: str) -> None:
    """Ends the job if the reference wrote no script at all."""
    failed = [script for script in scripts.values() if isinstance(script, Record)]
    if reference.failure or len(failed) == len(scripts):
        status, reason = (
            (reference.failure.status, reference.failure)
            if reference.failure
            else (failed[0].outcome, failed[0].reason)
        )
        log = f"\nIts log is {reference.log}" if reference.log and reference.log.exists() else ""
        raise JobError(f"{who}, {reference.run.label}, can't run ({status}): {reason}{log}")


@dataclass(frozen=True)
class Measurer:
    """With `dry`, its methods only look in the store, and what that lacks is `skipped`."""

    plan: Plan
    executor: Executor
    listener: Listener
    #: The reference's first run fills it.
    scripts: Scripts = field(default_factory=dict)
    #: It is given the reference's outcome and another run's, while that run's engine can still be asked.
    before_ending: Callable[[RunOutcome, RunOutcome, Recorder], None] | None = None

    @contextlib.contextmanager
    def recording(
        self, run: Run, *, repeat: int = 0, dry: bool = False, purpose: str = ""
    ) -> Iterator[tuple[Recorder, Path]]:
        """A run's recorder and log. The engine starts only if the store lacks something, and ends with the block."""
        plan = self.plan
        assert run.lock
        key, store = run_key(plan, run, run.lock), Store(plan.cache)
        name = "-".join(filter(None, [run.variant.family, key, str(repeat or ""), purpose]))
        log = plan.cache.root / "logs" / f"{name}.log"
        if dry:
            yield Recorder(run, key, store, lambda _request, _what: Record("skipped"), repeat, lambda: None), log
            return

        def worker_for(own: Run) -> Worker:
            process, needed = self.executor.process(plan, own, log), ResourceRequest.of(plan, own)
            return Worker(own.label, process, self.executor.scheduler, needed, self.listener, own.interpreted)

        apart = len(run.adapters) > 1 and any(rule.one_adapter for rule in run.rules)
        worker = WorkerForEachAdapter(run, worker_for) if apart else worker_for(run)
        with contextlib.ExitStack() as held, contextlib.closing(worker):

            def claim() -> None:
                if not held.enter_context(plan.cache.if_free(name)):
                    with self.listener.step(f"{run.label}: waiting for the same run elsewhere"):
                        held.enter_context(plan.cache.exclusive(name))

            yield Recorder(run, key, store, worker.ask, repeat, claim), log

    def carry_out(
        self, run: Run, scope: Scope, *, repeat: int = 0, dry: bool = False, against: RunOutcome | None = None
    ) -> RunOutcome:
        """Each repeat has records of its own, from an engine of its own."""
        if run.failure or run.lock is None:
            return RunOutcome(run, scope, run.failure)
        with self.recording(run, repeat=repeat, dry=dry, purpose="noise" if run.rerun else "") as (recorder, log):
            outcome, waiting = RunOutcome(run, scope, log=log), []
            try:
                for adapter in scope.adapters:
                    cell = CellRecorder(self.plan, run, recorder, adapter)
                    outcome.cells[adapter] = cell.records
                    if run is self.plan.runs[0] and adapter not in self.scripts:
                        self.scripts[adapter] = cell.write_script()
                    if isinstance(script := self.scripts.get(adapter), Script) and adapter in run.merged:
                        cell.replay(script, ["base"] if "base_scores" in records_for(scope.checks) else [])
                        waiting.append((run.of_merged(str(adapter)), cell, script))
                    elif isinstance(script, Script):
                        cell.replay(script, scope.checks)
                        if run is self.plan.runs[0]:
                            scores = {
                                name: cell.records[name].record.items for name in NEXT_TOKENS.keys() & cell.records
                            }
                            self.scripts[adapter] = dataclasses.replace(script, scores={**script.scores, **scores})
                if against and self.before_ending and recorder.asked:
                    self.before_ending(against, outcome, recorder)
            except RunFailure as failure:
                outcome.failure = failure
        outcome.executed = recorder.asked
        for merged, cell, script in [] if outcome.failure else waiting:
            self._with_merged(merged, cell, script, outcome, repeat=repeat, dry=dry)
        return outcome

    def _with_merged(
        self, run: Run, cell: CellRecorder, script: Script, outcome: RunOutcome, *, repeat: int, dry: bool
    ) -> None:
        """The base model's scores are there already. All else is the merged checkpoint's, in an engine of its own."""
        with self.recording(run, repeat=repeat, dry=dry) as (recorder, outcome.log):
            cell.go_on_with(recorder)
            try:
                cell.replay(script, outcome.scope.checks)
            except RunFailure as failure:
                outcome.failure = failure
        outcome.executed |= recorder.asked


def in_order(runs: list[Run]) -> list[Run]:
    """Those that share a torch layer, and then an environment, stay together, so that each is made once."""
    first: dict[str | None, int] = {}

    def rank(at: int, run: Run) -> tuple[int, ...]:
        keys = (torch_layer(run.lock), run.lock.digest) if run.lock else (None,)
        return tuple(first.setdefault(key, at) for key in keys)

    ranks = {run: rank(at, run) for at, run in enumerate(runs)}
    return sorted(runs, key=ranks.__getitem__)


def shard_of(plan: Plan, number: int, count: int) -> Plan:
    """The reference, with one of `count` equal blocks of the other runs. `number` counts from 1."""
    reference, *others = in_order(plan.runs)
    block = {reference, *others[len(others) * (number - 1) // count : len(others) * number // count]}
    return dataclasses.replace(plan, runs=[run for run in plan.runs if run in block])


def execute(measurer: Measurer) -> list[RunOutcome]:
    """In the plan's order."""
    plan, executor, scope = measurer.plan, measurer.executor, Scope.whole(measurer.plan)
    first, *others = in_order(plan.runs)
    looking = dataclasses.replace(measurer, scripts={})
    reference = looking.carry_out(first, scope, dry=True)
    executor.make_ready(plan, functools.cache(lambda: in_order(pending(measurer))), ahead=reference.executed)

    def carry_out(run: Run) -> RunOutcome:
        began = time.monotonic()
        outcome = measurer.carry_out(run, scope, against=None if run is first else reference)
        measurer.listener.note(f"{run.label}: {_ending(outcome, time.monotonic() - began)}")
        return outcome

    if reference.executed:
        reference = carry_out(first)
    else:
        measurer.scripts.update(looking.scripts)
        measurer.listener.note(f"{first.label}: {_ending(reference, 0)}")
    require_scripts(reference, measurer.scripts, f"{plan.spec.document.where(('reference',))}: the reference")
    # One more than can run, so that the next environment is built meanwhile.
    done = side_by_side(carry_out, others, executor.scheduler.width + 1)
    outcomes = {outcome.run: outcome for outcome in (reference, *done)}
    return [outcomes[run] for run in plan.runs]


def _ending(outcome: RunOutcome, seconds: float) -> str:
    """Whether it agrees is not known until all runs are judged."""
    ended = {found.record.outcome for cell in outcome.cells.values() for found in cell.values()} & {
        "crashed",
        "timeout",
    }
    how = f"measured in {seconds:.0f} s" if outcome.executed else "cached"
    how = outcome.failure.status if outcome.failure else min(ended, default=how)
    has_log = (ended or outcome.failure) and outcome.log and outcome.log.exists()
    return f"{how}; its log is {outcome.log}" if has_log else how


def pending(measurer: Measurer) -> list[Run]:
    """The runs that can be made, and for which the store lacks something. Nothing is built or started."""
    looking, scope = dataclasses.replace(measurer, scripts={}), Scope.whole(measurer.plan)
    runs = [run for run in measurer.plan.runs if not run.failure]
    lacking = [run for run in runs if looking.carry_out(run, scope, dry=True).executed]
    # Without the reference's records, nobody knows what the others will be asked.
    scripts = looking.scripts.values()
    known = scripts and not any(isinstance(script, Record) and script.outcome == "skipped" for script in scripts)
    return lacking if known else runs
