"""Joins the judge, which only asks for records, with the runs that can supply them."""

import functools
from collections.abc import Sequence
from typing import TypeVar

from lora_parity.analysis.causes.lent_head import HEAD
from lora_parity.analysis.places.locating import ask_ahead
from lora_parity.analysis.records.questions import Asking, Question, answered
from lora_parity.analysis.records.script import Script
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.judge import Judge, Reference
from lora_parity.core.errors import RunFailure
from lora_parity.runner.devices import float32_fits
from lora_parity.runner.measurer import Measurer, RunOutcome
from lora_parity.runner.plan import Plan
from lora_parity.runner.recorder import Recorder
from lora_parity.workflows.further_runs import FurtherRuns
from lora_parity.workflows.inspecting import adapter_modules, side_of
from lora_parity_harness.protocol import Record

T = TypeVar("T")


class Judging:
    """Holds a `Judge` and the runs that supply it. The reference must have run first. Close it to end their engine."""

    def __init__(self, measurer: Measurer) -> None:
        self.measurer = measurer
        self.plan = measurer.plan
        self.scripts = measurer.scripts
        self.further_runs = FurtherRuns(measurer)

    @functools.cached_property
    def judge(self) -> Judge:
        """Returns the judge, which knows the reference and the tokens that it chose for each adapter."""
        run = self.plan.runs[0]
        adapters = [adapter for adapter, script in self.scripts.items() if isinstance(script, Script)]
        replays = {adapter: self.measurer.replay_of(run, adapter) for adapter in adapters}
        on_head = [adapter for adapter in adapters if adapter and HEAD in adapter_modules(self.plan, run, adapter)]
        reference = Reference(run.variant.engine_row, run.dtype, self.has_float32(), replays, on_head)
        return Judge(self.plan.spec, reference)

    def has_float32(self) -> bool:
        """Returns whether the reference can be run in float32 on this machine."""
        run = self.plan.runs[0]
        fits = float32_fits(run.variant.engine, run.model.parameters, self.plan.runtime.machine, run.device)
        return fits and all("float32" in rule.dtypes for rule in run.rules if rule.dtypes)

    def close(self) -> None:
        """Ends the engine that was last started for the judge, if there is one."""
        self.further_runs.close()

    def side(self, outcome: RunOutcome, adapter: str | None) -> Side:
        """Returns a run's records for one adapter, as one side of a comparison."""
        return side_of(self.plan, outcome, adapter)

    def answered(self, asking: Asking[T], cells: Sequence[RunOutcome] = ()) -> T:
        """Gets the records that a piece of analysis asks for, and returns its result. It may ask `cells` too."""
        return answered(asking, functools.partial(self.further_runs.answer, cells=cells))

    def comparison(self, left: Side, right: Side, adapter: str | None) -> Comparison:
        """Returns the comparison of two sides. Measuring its tolerances may start an engine."""
        questions_before = self.further_runs.questions
        try:
            return self.answered(self.judge.comparison(left, right, adapter))
        finally:
            # An engine that measured noise must not keep the place that a search's next probe needs. Nor may trials
            # go to it, since it refuses an adapter with which a stress case has crashed it.
            if self.further_runs.questions != questions_before:
                self.further_runs.close()


def locate_ahead(plan: Plan, reference: RunOutcome, outcome: RunOutcome, recorder: Recorder) -> None:
    """Asks a run what locating its faults will need, while its engine is still there. The store keeps the answers."""

    def answer(question: Question) -> Record:
        try:
            return recorder.answer(question).record
        except RunFailure as failure:
            return Record("skipped", reason=failure.reason)

    # A running server's answers are never stored.
    if outcome.run.url:
        return
    for adapter in outcome.cells:
        if adapter in outcome.run.subject.substitutes:
            continue
        reference_side = side_of(plan, reference, adapter)
        side = side_of(plan, outcome, adapter)
        answered(ask_ahead(reference_side, side, adapter), answer)
