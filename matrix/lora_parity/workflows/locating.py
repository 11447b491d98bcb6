"""Gets the records that say where the cells that differ go wrong, with as few engine starts as it can."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Generator, Sequence

from lora_parity.analysis.judge import Wanted
from lora_parity.analysis.locating import Question, likely_requests
from lora_parity.core.errors import RunFailure
from lora_parity.results.model import Finding
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.store import Recorder
from lora_parity.spec.variants import Variant
from lora_parity.workflows.inspecting import side_of
from lora_parity.workflows.judging import Judging
from lora_parity_harness.protocol import Record, Request

Locating = Generator[list[Question], list[Record], dict[str, Finding]]


def _measure(recorder: Recorder, request: Request) -> Record:
    what = "each block's output" if request.measurement == "trace" else f"a part of adapter {request.adapter}"
    try:
        return recorder.measure(request, what).record
    except RunFailure as failure:
        return Record("skipped", reason=failure.reason)


def _is_compiled(run: Run) -> bool:
    """Then its blocks are not called one by one, and can't be traced."""
    return run.device == "cuda" and run.variant.kind.serving and not run.settings.get("eager")


def ask_ahead(plan: Plan, reference: RunOutcome, outcome: RunOutcome, recorder: Recorder) -> None:
    """While a run's engine is still there. The answers stay in the store."""
    run = outcome.run
    for adapter in (name for name in outcome.cells if name not in run.merged and not run.url):
        left, right = (side_of(plan, own, adapter) for own in (reference, outcome))
        for request in likely_requests(left, right, adapter):
            if not (request.measurement == "trace" and _is_compiled(run)):
                _measure(recorder, request)


def located(judging: Judging, cells: Sequence[tuple[RunOutcome, str | None, Locating]]) -> list[dict[str, Finding]]:
    """Each cell's findings. All cells take each step together, so that one start of an engine serves them all."""
    found: dict[int, dict[str, Finding]] = {}
    answers: dict[int, list[Record]] = {}
    while len(found) < len(cells):
        questions = {}
        for at, (_, _, locating) in enumerate(cells):
            try:
                if at not in found:
                    questions[at] = locating.send(answers[at]) if at in answers else next(locating)
            except StopIteration as end:
                found[at] = end.value
        answers = _answers(judging, cells, questions)
    return [found[at] for at in range(len(cells))]


def _answers(
    judging: Judging, cells: Sequence[tuple[RunOutcome, str | None, Locating]], questions: dict[int, list[Question]]
) -> dict[int, list[Record]]:
    answers = {at: [Record("skipped")] * len(asked) for at, asked in questions.items()}
    of_reference: dict[Wanted, list[tuple[int, int]]] = defaultdict(list)
    of_cells: dict[tuple[Run, str | None, bool], list[tuple[int, int]]] = defaultdict(list)
    for at, asked in questions.items():
        outcome, adapter, _ = cells[at]
        for number, question in enumerate(asked):
            if question.reference:
                of_reference[dataclasses.replace(question.reference, adapter=None)].append((at, number))
            else:
                merged = adapter if question.request.adapter in outcome.run.merged else None
                eager = question.request.measurement == "trace" and _is_compiled(outcome.run)
                of_cells[outcome.run, merged, eager].append((at, number))
    for wanted, places in of_reference.items():
        for at, number in places:
            answers[at][number] = _measure(judging.reference_runs.recorder(wanted), questions[at][number].request)
    for key, places in of_cells.items():
        records, started = _from_cell(judging, *key, [questions[at][number].request for at, number in places])
        cells[places[0][0]][0].executed |= started
        for (at, number), record in zip(places, records, strict=True):
            answers[at][number] = record
    return answers


def _from_cell(
    judging: Judging, run: Run, merged: str | None, eager: bool, requests: list[Request]
) -> tuple[list[Record], bool]:
    """Also whether its engine had to be started."""
    if merged:
        run, requests = run.of_merged(merged), [dataclasses.replace(request, adapter=None) for request in requests]
    if eager:
        variant = Variant(run.variant.side, run.variant.engine, run.variant.axes | {"settings.eager": True})
        run = dataclasses.replace(run, variant=variant)
    with contextlib.ExitStack() as held:
        recorder, _ = held.enter_context(judging.measurer.recording(run, dry=True))
        records = [_measure(recorder, request) for request in requests]
        if not recorder.asked:
            return records, False
        # Two engines might not fit side by side.
        judging.reference_runs.close()
        recorder, _ = held.enter_context(judging.measurer.recording(run, purpose="places"))
        return [_measure(recorder, request) for request in requests], True
