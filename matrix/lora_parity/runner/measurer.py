"""Carries out one run. The reference writes the script, and every other run replays it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.analysis.checks import ask_for_records
from lora_parity.analysis.records.questions import Question, answered
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.records.script_writer import ScriptWriter
from lora_parity.core.cache import digest
from lora_parity.core.checks import CHECKS, NEXT_TOKENS, greedy_settings, records_for
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.recorder import Measured, Recorder, run_key
from lora_parity.runner.scheduler import ResourceRequest
from lora_parity.runner.store import Store
from lora_parity.runner.worker import Executor, Worker, WorkerForEachAdapter
from lora_parity_harness.protocol import Record

#: A cell's measurements, under the names that the ladder gives them.
Records = dict[str, Measured]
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


def _answer_and_keep(recorder: Recorder, records: Records, question: Question) -> Record:
    """Returns the answer, and keeps it among a cell's records unless it is only a means to another."""
    measured = recorder.answer(question)
    if not question.aside:
        records[question.name] = measured
    return measured.record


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
            return Worker(own.label, process, self.executor.scheduler, needed, self.listener, own.kernels.slow)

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
        """Measures the scope. Each repeat has records of its own, from an engine of its own."""
        outcome = RunOutcome(run, scope, run.failure)
        if run.failure or run.lock is None:
            return outcome

        @contextlib.contextmanager
        def engine_of(measured_run: Run) -> Iterator[Recorder]:
            with self.recording(measured_run, repeat=repeat, dry=dry) as (recorder, outcome.log):
                try:
                    yield recorder
                except RunFailure as failure:
                    outcome.failure = failure
            outcome.executed |= recorder.asked

        with engine_of(run) as recorder:
            for adapter in scope.adapters:
                self._measure_cell(outcome, adapter, recorder)
            if against and self.before_ending and recorder.asked:
                self.before_ending(against, outcome, recorder)
        if outcome.failure:
            return outcome

        for adapter in scope.adapters:
            if adapter and adapter in run.subject.substitutes and isinstance(self.scripts.get(adapter), Script):
                with engine_of(run.on_substitute(adapter)) as recorder:
                    self._replay(outcome, adapter, scope.checks, recorder)
        return outcome

    def replay_of(self, run: Run, adapter: str | None) -> Replay:
        """Returns how that run goes through the adapter's script, which the reference must have written."""
        spec, script = self.plan.spec, self.scripts[adapter]
        assert isinstance(script, Script)
        if count := run.kernels.most_cases:
            spec = dataclasses.replace(spec, cases=spec.cases[:count])
            script = script.first(count)
        is_reference = run is self.plan.runs[0]
        writer = self._script_writer()
        return Replay(
            spec,
            script,
            adapter,
            run.generation,
            writer.greedy,
            run.device,
            coarse=run.coarse,
            calibrates=is_reference,
            check_lengths=writer.check_lengths if is_reference else None,
        )

    def _script_writer(self) -> ScriptWriter:
        reference = self.plan.runs[0]
        scales_rope = "rope_scaling" in reference.settings | reference.options
        return ScriptWriter(self.plan.spec, greedy_settings(reference.generation), self._coarse, scales_rope)

    @functools.cached_property
    def _coarse(self) -> bool:
        """Whether any run may be in half precision. The scripts are written before a search adds its probes."""
        return self.plan.coarse

    def _measure_cell(self, outcome: RunOutcome, adapter: str | None, recorder: Recorder) -> None:
        """Measures all of one cell that the run's own model can answer."""
        run, checks = outcome.run, outcome.scope.checks
        records = outcome.cells[adapter] = {}
        is_reference = run is self.plan.runs[0]
        if is_reference and adapter not in self.scripts:
            writing = self._script_writer().write(adapter)
            self.scripts[adapter] = answered(writing, functools.partial(_answer_and_keep, recorder, records))
        script = self.scripts.get(adapter)
        if not isinstance(script, Script):
            return

        if adapter in run.subject.substitutes:
            # Only the base model's scores are this engine's to give.
            checks = ("base",) if "base_scores" in records_for(checks) else ()
        self._replay(outcome, adapter, checks, recorder)
        if is_reference:
            scores = {name: records[name].record.items for name in NEXT_TOKENS if name in records}
            self.scripts[adapter] = dataclasses.replace(script, scores={**script.scores, **scores})

    def _replay(self, outcome: RunOutcome, adapter: str | None, checks: Sequence[str], recorder: Recorder) -> None:
        """Adds the records of these checks to one of the outcome's cells."""
        records = outcome.cells[adapter]
        left_out = outcome.run.kernels.checks_left_out(self.plan.spec, checks)
        for check, reason in left_out.items():
            lacking = Measured(digest(reason), Record("unsupported", reason=reason, lacking=True))
            records.update(dict.fromkeys(CHECKS[check].records, lacking))

        replay = self.replay_of(outcome.run, adapter)
        replay.records.update({name: measured.record for name, measured in records.items()})
        asking = ask_for_records(replay, [check for check in checks if check not in left_out])
        answered(asking, functools.partial(_answer_and_keep, recorder, records))
