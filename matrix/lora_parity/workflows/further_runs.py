"""Answers the questions that judging asks once the matrix's own runs have ended."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from lora_parity.analysis.records.questions import CellRun, Question, ReferenceRun
from lora_parity.core.errors import RunFailure
from lora_parity.runner.measurer import Measurer, RunOutcome
from lora_parity.runner.plan import Run
from lora_parity.runner.recorder import Recorder
from lora_parity_harness.protocol import ROUNDED_TO_BITS, Record


@dataclass(frozen=True)
class _Target:
    """One engine start that questions can be put to."""

    #: The planned run that it is like, and how it differs from that.
    planned: Run
    as_reference: ReferenceRun | None = None
    substitute_for: str | None = None
    uncompiled: bool = False

    @property
    def repeat(self) -> int:
        """Returns the number that keeps the records of a second start apart from those of the first."""
        return 1 if self.as_reference and self.as_reference.new_start else 0

    def run(self) -> Run:
        """Returns the planned run, changed in the ways that the questions need."""
        run = self.planned
        wanted = self.as_reference
        if wanted:
            run = dataclasses.replace(run, dtype=wanted.dtype, label=f"the reference in {wanted.dtype}")
            if wanted.eager_attention:
                run = run.with_setting("attention", "eager")
                run = dataclasses.replace(run, label=f"{run.label} with eager attention")
            if wanted.bits:
                run = run.with_setting(ROUNDED_TO_BITS, wanted.bits)
                run = dataclasses.replace(run, label=f"the reference rounded to {wanted.bits} bits")
        if self.substitute_for:
            run = run.on_substitute(self.substitute_for)
        if self.uncompiled:
            run = run.with_setting("eager", True)
        return run


class FurtherRuns:
    """Looks for each record in the store, and starts an engine only for what that lacks.

    Two engines might not fit side by side, so one stays open until another is needed. Close this to end the last.
    """

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._stored: dict[_Target, Recorder] = {}
        self._failures: dict[_Target, Record] = {}
        self._engine = contextlib.ExitStack()
        self._open: tuple[_Target, Recorder] | None = None
        #: The planned runs for which an engine had to be started.
        self.executed: set[Run] = set()
        #: How many questions it has been asked.
        self.questions = 0

    def close(self) -> None:
        """Ends the engine that is open, if there is one."""
        self._open = None
        self._engine.close()

    def answer(self, question: Question, cells: Sequence[RunOutcome] = ()) -> Record:
        """Returns the record, which is `skipped` if there can be no engine. A `CellRun` is one of `cells`."""
        self.questions += 1
        target = self._target(question, cells)
        record = self._from_store(target).answer(question).record
        if record.outcome != "skipped":
            return record
        if target not in self._failures:
            self.executed.add(target.planned)
            try:
                return self._from_engine(target).answer(question).record
            except RunFailure as failure:
                self.close()
                self._failures[target] = Record("skipped", reason=failure.reason)
        return self._failures[target]

    def _target(self, question: Question, cells: Sequence[RunOutcome]) -> _Target:
        if not isinstance(question.run, CellRun):
            return _Target(self._measurer.plan.runs[0], as_reference=question.run)
        run = cells[question.run.number].run
        adapter = question.request.adapter
        substitute_for = adapter if adapter in run.subject.substitutes else None
        return _Target(run, substitute_for=substitute_for, uncompiled=question.run.uncompiled)

    def _from_store(self, target: _Target) -> Recorder:
        """Returns a recorder that starts no engine, and answers `skipped` for what the store lacks."""
        if target not in self._stored:
            with self._measurer.recording(target.run(), repeat=target.repeat, dry=True) as (recorder, _):
                self._stored[target] = recorder
        return self._stored[target]

    def _from_engine(self, target: _Target) -> Recorder:
        """Returns a recorder with the target's engine, after ending that of any other target."""
        if self._open is None or self._open[0] != target:
            self.close()
            recording = self._measurer.recording(target.run(), repeat=target.repeat, purpose="further")
            recorder, _ = self._engine.enter_context(recording)
            self._open = target, recorder
        return self._open[1]
