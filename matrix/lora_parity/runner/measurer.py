"""Carries out one run.

The reference writes a script for each adapter: the tokens that all engines are to score. Every other run replays it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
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
from lora_parity.runner.early_start import EarlyStart
from lora_parity.runner.idle_engine import IdleEngine
from lora_parity.runner.images import adapters_with_tower_switch
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.recorder import Measured, Recorder, run_key
from lora_parity.runner.scheduler import ResourceRequest
from lora_parity.runner.store import Store
from lora_parity.runner.worker import Executor, Worker, WorkerForEachGroup
from lora_parity.spec.serving.template_options import without_template_options
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest

#: A cell's measurements, by the names under which the checks ask for them.
Records = dict[str, Measured]
#: For each adapter, the reference's script, or the record that says why it has none.
Scripts = dict[str | None, Script | Record]


@dataclass(frozen=True)
class Scope:
    """The adapters and the checks to measure. An adapter of None stands for the base model alone."""

    adapters: tuple[str | None, ...]
    #: They are in the order of `CHECKS`.
    checks: tuple[str, ...]

    @classmethod
    def whole(cls, plan: Plan) -> Scope:
        """Returns all that the plan's spec asks for."""
        return cls(tuple(plan.adapters), tuple(plan.spec.checks))


@dataclass
class RunOutcome:
    """What one run measured for each adapter, or why it could not."""

    run: Run
    scope: Scope
    failure: RunFailure | None = None
    cells: dict[str | None, Records] = field(default_factory=dict)
    #: The reference's scripts, which it has followed.
    scripts: Scripts = field(default_factory=dict)
    #: Whether the store lacked any of its records.
    executed: bool = False
    log: Path | None = None


class ReferenceFailed(JobError):
    """The reference can't be run, so there is nothing to compare with."""


def require_scripts(reference: RunOutcome, scripts: Scripts, who: str) -> None:
    """Raises ReferenceFailed if the reference failed or wrote no script at all. The message starts with `who`."""
    failed = [script for script in scripts.values() if isinstance(script, Record)]
    if reference.failure:
        problem = f"({reference.failure.status}): {reference.failure}"
    elif len(failed) == len(scripts):
        problem = f"({failed[0].outcome}): {failed[0].reason}"
    else:
        return
    message = f"{who}, {reference.run.label}, can't run {problem}"
    if reference.log and reference.log.exists():
        message += f"\nIts log is {reference.log}"
    raise ReferenceFailed(message)


def _run_name(run: Run, key: str) -> str:
    """Returns the name of a run's log and of its file lock."""
    return f"{run.variant.family}-{key}"


def _skip(_request: AnyRequest, _title: str) -> Record:
    """Stands in for the engine where only the store is to be asked."""
    return Record("skipped")


def _answer_and_keep(recorder: Recorder, records: Records, question: Question) -> Record:
    """Returns the answer, and keeps it among a cell's records unless it is only a means to another."""
    measured = recorder.answer(question)
    if not question.aside:
        records[question.name] = measured
    return measured.record


@dataclass(frozen=True)
class Measurer:
    """Measures the runs of one plan.

    With `dry`, its methods only look in the store, and what that lacks is `skipped`.
    """

    plan: Plan
    executor: Executor
    listener: Listener
    #: The reference's first run fills it.
    scripts: Scripts = field(default_factory=dict)
    #: It is called with the reference's outcome and another run's, while that run's engine can still be asked.
    before_ending: Callable[[RunOutcome, RunOutcome, Recorder], None] | None = None
    #: With this, the reference's engine stays alive after its run.
    idle_reference: IdleEngine | None = None
    #: The engines that were started ahead of their runs, and have not been asked yet.
    early_starts: dict[Run, EarlyStart] = field(default_factory=dict)

    @contextlib.contextmanager
    def recording(
        self, run: Run, *, repeat: int = 0, dry: bool = False, purpose: str = ""
    ) -> Iterator[tuple[Recorder, Path]]:
        """Yields a run's recorder and the path of its log.

        The engine starts only if the store lacks something. It ends with the block, unless it is kept idle.
        """
        assert run.lock
        key = run_key(self.plan, run, run.lock)
        store = Store(self.plan.cache)
        name = _run_name(run, key)
        if repeat:
            name += f"-{repeat}"
        if purpose:
            name += f"-{purpose}"
        log = self._log(name)
        if dry:
            yield Recorder(run, key, store, _skip, repeat, claim=lambda: None), log
            return

        with contextlib.ExitStack() as file_locks, self._engine(run, key, repeat, log) as worker:
            claim = functools.partial(self._claim, run, name, file_locks)
            yield Recorder(run, key, store, worker.ask, repeat, claim), log

    def _log(self, name: str) -> Path:
        return self.plan.cache.root / "logs" / f"{name}.log"

    def has_run_before(self, run: Run) -> bool:
        """Returns whether an engine was ever started for this run, with whatever cases and adapters."""
        return self._log(self._name_of(run)).exists()

    def _name_of(self, run: Run) -> str:
        assert run.lock
        return _run_name(run, run_key(self.plan, run, run.lock))

    def start_early(self, run: Run) -> None:
        """Begins to start the run's engine, if one engine will answer for all of the run."""
        if run.subject.substitutes or self._groups_to_keep_apart(run):
            return
        name = self._name_of(run)
        # A run that has only other adapters than the reference shares its log and its file lock, so it must wait.
        if name != self._name_of(self.plan.runs[0]):
            self.early_starts[run] = EarlyStart(self._worker(run, self._log(name)), self.plan.cache.if_free(name))

    def end_early_starts(self) -> None:
        """Ends the engines that were started early and have not been asked yet, which frees their file locks."""
        for run in list(self.early_starts):
            if early_start := self.early_starts.pop(run, None):
                early_start.close()

    def _engine(
        self, run: Run, key: str, repeat: int, log: Path
    ) -> AbstractContextManager[Worker | WorkerForEachGroup]:
        """Returns the run's worker, for a `with` block."""
        if groups := self._groups_to_keep_apart(run):
            return contextlib.closing(WorkerForEachGroup(run, groups, functools.partial(self._worker, log=log)))
        if early_start := self.early_starts.pop(run, None):
            return contextlib.closing(early_start.take())
        make_worker = functools.partial(self._worker, run, log)
        if self.idle_reference and not repeat and self.idle_reference.answers_for(run, key):
            return self.idle_reference.borrowed(make_worker)
        return contextlib.closing(make_worker())

    def _groups_to_keep_apart(self, run: Run) -> Sequence[Sequence[str | None]]:
        """Returns the groups of adapters for each of which the engine is started anew, or none if it takes them all."""
        if len(run.adapters) < 2:
            return []
        if any(rule.one_adapter for rule in run.rules):
            return [[adapter] for adapter in (None, *run.adapters)]
        # An engine's LoRA for the tower can fail with any adapter, so those that don't need it are measured without.
        with_switch = adapters_with_tower_switch(self.plan, run)
        others = [adapter for adapter in run.adapters if adapter not in with_switch]
        return [others, with_switch] if others and with_switch else []

    def _worker(self, run: Run, log: Path) -> Worker:
        process = self.executor.process(self.plan, run, log)
        needed = ResourceRequest.of(self.plan, run)
        return Worker(run.label, process, self.executor.scheduler, needed, self.listener, slow=run.kernels.slow)

    def _claim(self, run: Run, name: str, file_locks: contextlib.ExitStack) -> None:
        """Takes the cache's file lock of that name, and says so if it has to wait for another invocation."""
        cache = self.plan.cache
        was_free = file_locks.enter_context(cache.if_free(name))
        if not was_free:
            # Whoever has this lock may be one of those engines, or be waiting for the lock of one.
            self.end_early_starts()
            with self.listener.step(f"{run.label}: waiting for the same run elsewhere"):
                file_locks.enter_context(cache.exclusive(name))

    def carry_out(
        self, run: Run, scope: Scope, *, repeat: int = 0, dry: bool = False, against: RunOutcome | None = None
    ) -> RunOutcome:
        """Measures the scope on one run. Each repeat has records of its own, from an engine of its own.

        `against` is the reference's outcome, which is passed to `before_ending`.
        """
        outcome = RunOutcome(run, scope, run.failure, scripts=self.scripts)
        if run.failure or run.lock is None:
            return outcome

        @contextlib.contextmanager
        def engine_of(measured_run: Run) -> Iterator[Recorder]:
            """Yields a recorder, and notes in the outcome its log, its failure and whether its engine was asked."""
            with self.recording(measured_run, repeat=repeat, dry=dry) as (recorder, log):
                outcome.log = log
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
            has_script = isinstance(self.scripts.get(adapter), Script)
            if adapter and adapter in run.subject.substitutes and has_script:
                with engine_of(run.on_substitute(adapter)) as recorder:
                    self._replay(outcome, adapter, scope.checks, recorder)
        return outcome

    def replay_of(self, run: Run, adapter: str | None) -> Replay:
        """Returns how that run goes through the adapter's script, which the reference must have written."""
        spec = self.plan.spec
        script = self.scripts[adapter]
        assert isinstance(script, Script)
        if count := run.kernels.most_cases:
            spec = dataclasses.replace(spec, cases=spec.cases[:count])
            script = script.first(count)
        loaded_entry = run.variant.loaded_entry
        if loaded_entry.is_users_server and not loaded_entry.entry.send_template_options:
            task = spec.task and dataclasses.replace(spec.task, cases=without_template_options(spec.task.cases))
            spec = dataclasses.replace(spec, cases=without_template_options(spec.cases), task=task)
        is_reference = run is self.plan.runs[0]
        writer = self._script_writer()
        return Replay(
            spec,
            script,
            adapter,
            run.generation,
            writer.greedy,
            run.device,
            # With a request for each token, the varied texts would take too long.
            coarse=run.coarse and not run.variant.engine_row.scores_by_token,
            with_chats=loaded_entry.is_users_server and not is_reference,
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
        run = outcome.run
        records: Records = {}
        outcome.cells[adapter] = records
        is_reference = run is self.plan.runs[0]
        if is_reference and adapter not in self.scripts:
            writing = self._script_writer().write(adapter)
            self.scripts[adapter] = answered(writing, functools.partial(_answer_and_keep, recorder, records))
        script = self.scripts.get(adapter)
        if not isinstance(script, Script):
            return

        checks = outcome.scope.checks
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
        left_out |= {check: reason for check, reason in outcome.run.needless_checks.items() if check in checks}
        for check, reason in left_out.items():
            lacking = Measured(digest(reason), Record("unsupported", reason=reason, lacking=True))
            records.update(dict.fromkeys(CHECKS[check].records, lacking))

        replay = self.replay_of(outcome.run, adapter)
        replay.records.update({name: measured.record for name, measured in records.items()})
        checks_to_make = [check for check in checks if check not in left_out]
        asking = ask_for_records(replay, checks_to_make)
        answered(asking, functools.partial(_answer_and_keep, recorder, records))
