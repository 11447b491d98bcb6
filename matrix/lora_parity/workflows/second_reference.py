"""Judges cells against a second reference where the first is quantised and they are not: the same, unquantised."""

import contextlib
import dataclasses
from collections import defaultdict

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.verdicts import both_bases
from lora_parity.analysis.verdicts.judge import Verdict
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.models.base_models import has_other_plain_weights
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.plan import Run
from lora_parity.runner.quantised import quantised_to, trained_format, unquantised_run
from lora_parity.workflows.judged_cells import ComparedCell, verdicts_on, with_faults_located
from lora_parity.workflows.judging import Judging

JudgedCell = tuple[ComparedCell, Verdict]


def judged_on_both_bases(
    judging: Judging, compared_cells: list[ComparedCell], *, with_places: bool
) -> list[JudgedCell]:
    """Returns each cell with its verdict, in the cells' order. The first cell is the reference's.

    `with_places` also looks for the place in the model where each fault lies.
    """
    numbers_by_model: dict[str, list[int]] = defaultdict(list)
    for number, compared in enumerate(compared_cells):
        if model_run := _run_with_original_model(judging, compared):
            numbers_by_model[model_run.model.key].append(number)

    cells = dict(enumerate(compared_cells))
    verdicts: dict[int, Verdict] = {}
    for numbers in numbers_by_model.values():
        model_run = _run_with_original_model(judging, cells[numbers[0]])
        assert model_run
        with contextlib.closing(SecondReference(judging, compared_cells[0].outcome, model_run)) as second:
            for number in numbers:
                if verdict := second.verdict_on(cells[number], with_places=with_places):
                    verdicts[number] = verdict
                else:
                    cells[number] = second.suited_to_first(cells[number])

    others = [number for number in cells if number not in verdicts]
    other_verdicts = _verdicts(judging, [cells[number] for number in others], with_places=with_places)
    trained = trained_format(judging.plan)
    for number, verdict in zip(others, other_verdicts, strict=True):
        verdicts[number] = verdict
        if _differs_at_base(verdict):
            served = quantised_to(cells[number].outcome.run)
            if served and served != quantised_to(judging.plan.runs[0]):
                verdicts[number] = both_bases.with_other_quantisation(verdict, trained, served)
    return [(compared, verdicts[number]) for number, compared in cells.items()]


def _differs_at_base(verdict: Verdict) -> bool:
    base = verdict.findings.get("base")
    return base is not None and (base.status, base.code) == ("differs", "logprobs")


def _verdicts(judging: Judging, compared_cells: list[ComparedCell], *, with_places: bool) -> list[Verdict]:
    verdicts = verdicts_on(judging, compared_cells)
    return with_faults_located(judging, compared_cells, verdicts) if with_places else verdicts


def _run_with_original_model(judging: Judging, compared: ComparedCell) -> Run | None:
    """Returns the run that has the unquantised model to judge this cell on, or None if one reference is enough."""
    reference = judging.plan.runs[0]
    run = compared.outcome.run
    if not trained_format(judging.plan) or not reference.loads_weights or compared.outcome.failure or quantised_to(run):
        return None
    findings = climb(compared.comparison, compared.outcome.scope.checks)
    if all(finding.status == "agree" for finding in findings.values()) and not _lacks_its_quantisation(run):
        return None
    if "quantization_config" not in reference.model.config():
        return reference
    # The trainer's checkpoint is stored quantised, so only the cell can have the original.
    if "quantization_config" in run.model.config():
        return None
    return None if has_other_plain_weights(reference.model.folder(), run.model.folder()) else run


def _lacks_its_quantisation(run: Run) -> bool:
    """Returns whether the run's command has bitsandbytes quantise the model, and was started without that flag."""
    if not run.deployment or not run.command or run.deployment.command.value("quantization") != "bitsandbytes":
        return False
    return all(flag.name != "quantization" for flag in run.command.flags)


class SecondReference:
    """The reference on the model of `model_run`, unquantised. It replays the first one's scripts. Close it."""

    def __init__(self, first: Judging, first_outcome: RunOutcome, model_run: Run) -> None:
        first.close()
        self._first = first
        self._format_name = str(trained_format(first.plan)).upper()
        reference, *other_runs = first.plan.runs
        run = unquantised_run(reference, model_run.variant.loaded_entry.subject.model, model_run.model)
        plan = dataclasses.replace(first.plan, runs=[run, *other_runs, reference])
        measurer = dataclasses.replace(first.measurer, plan=plan, scripts=dict(first.scripts))
        self._outcome = measurer.carry_out(run, first_outcome.scope)
        self._judging = Judging(measurer)

    def close(self) -> None:
        """Ends its engine, and counts what it had to run as part of the first reference's work."""
        self._judging.close()
        executed = self._first.further_runs.executed
        executed.update(self._judging.further_runs.executed)
        if self._outcome.executed:
            executed.add(self._first.plan.runs[0])

    def verdict_on(self, compared: ComparedCell, *, with_places: bool) -> Verdict | None:
        """Returns the verdict against both references, or None if the cell is not on the original weights."""
        original = self._side(compared)
        as_trained = compared.comparison
        is_on_original = both_bases.is_nearer_to_original(as_trained.right, as_trained.left, original)
        if is_on_original is None:
            is_on_original = self._has_same_model(compared) and as_trained.right.applies_adapter
        if not is_on_original:
            return None
        if problem := self._problem(original, as_trained.left):
            (verdict,) = _verdicts(self._first, [compared], with_places=False)
            return both_bases.without_second_reference(verdict, self._format_name, problem)

        side = self._judging.side(compared.outcome, compared.adapter)
        comparison = self._judging.comparison(original, side, compared.adapter)
        against_original = dataclasses.replace(compared, comparison=comparison)
        (verdict,) = _verdicts(self._judging, [against_original], with_places=with_places)
        if _lacks_its_quantisation(compared.outcome.run):
            return both_bases.without_servers_quantisation(verdict, self._format_name)
        return both_bases.joined_verdict(as_trained, original, verdict, self._format_name)

    def suited_to_first(self, compared: ComparedCell) -> ComparedCell:
        """Returns a cell that has the trainer's weights, as it is to be held against the first reference.

        If those weights hold the adapter already, its scores without the adapter are the original model's.
        """
        comparison = compared.comparison
        if comparison.right.applies_adapter or not self._has_same_model(compared):
            return compared
        left = both_bases.with_base_scores_of(self._side(compared), comparison.left)
        return dataclasses.replace(compared, comparison=dataclasses.replace(comparison, left=left))

    def _side(self, compared: ComparedCell) -> Side:
        return self._judging.side(self._outcome, compared.adapter)

    def _has_same_model(self, compared: ComparedCell) -> bool:
        return compared.outcome.run.model.key == self._outcome.run.model.key

    def _problem(self, original: Side, as_trained: Side) -> str | None:
        """Returns why it lacks an answer that the first reference has, if it does."""
        if self._outcome.failure:
            return self._outcome.failure.reason
        failure = original.first_failure(name for name in as_trained.case_records if as_trained.has(name))
        return (failure.reason or failure.outcome) if failure else None
