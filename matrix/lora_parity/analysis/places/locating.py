"""Says where a cell that differs goes wrong: in which of the adapter's modules, and at which depth.

That takes further records of both sides, which `locate` asks for.
"""

import dataclasses
import enum
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lora_parity.analysis.causes.evidence import effect_size, reference_drops
from lora_parity.analysis.places import parts
from lora_parity.analysis.places.depth import DepthFigures, depth_figures, trace_request
from lora_parity.analysis.records.questions import Asking, CellRun, Question, ReferenceRun
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import DEFAULTS, Distance
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.core.checks import CHECKS
from lora_parity.results.findings import NO_EFFECT, Diagnosis, Finding
from lora_parity.results.shapes import Fields, ModulesKeys
from lora_parity.results.wording import coded_cause
from lora_parity_harness.images.prompts import has_images
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import Item, coarsest

#: The checks whose differences can be located, from the lowest up.
LOCATED_CHECKS = ("base", "adapter")
#: The parts of an adapter are scored on this many of the worst cases.
CASES = 2
#: Scores that are this many times the default tolerance apart will hardly be found to agree.
PLAINLY = 4
#: With these kinds of cause, a part's prompt logprobs say nothing about how it is applied.
UNRELIABLE = ("prompt_logprobs", "varies", "nan", "adapter_nan")
#: The codes of the causes that say less than a list of modules does.
VAGUE = ("unknown", "repeated_token", "adapter_scaled")
#: What the records are called in the display of progress.
TRACE = "each block's output"
PART = "a part of the adapter"

ScoresByPart = dict[parts.AdapterPart, Sequence[Item]]


class Stage(enum.IntEnum):
    """Gives the questions their turns. All cells pass through each together, so that one engine start serves them all.

    The cell is asked first, so that the reference is asked nothing in vain.
    """

    CELL = enum.auto()
    UNCOMPILED_CELL = enum.auto()
    REFERENCE = enum.auto()
    ROUNDED_REFERENCE = enum.auto()
    FINER_REFERENCE = enum.auto()
    FINER_CELL = enum.auto()


@dataclass(frozen=True)
class DifferingCase:
    """Holds a case's ids, with the position and the size of the largest difference between the sides' logprobs."""

    ids: list[int]
    position: int
    gap: float

    @property
    def can_be_traced(self) -> bool:
        """Whether its positions are the model's, which they are not after an image."""
        return not has_images(self.ids)


def ask_ahead(left: Side, right: Side, adapter: str | None) -> Asking[None]:
    """Asks a run that plainly differs what `locate` will ask it first, so that its engine need not start again."""
    if not _can_be_looked_into(right):
        return
    default_tolerance = DEFAULTS[coarsest([left.precision, right.precision])]
    for check in LOCATED_CHECKS:
        if not (left.measured(check) and right.measured(check)):
            continue
        record_name = CHECKS[check].records[-1]
        left_items = left.items(record_name)
        right_items = right.items(record_name)
        distance = Distance.between(left_items, right_items)
        plainly_differs = distance.broken or distance.mean_abs > PLAINLY * default_tolerance.mean_abs
        if not plainly_differs:
            continue
        worst = _worst_cases(left_items, right_items)
        if not worst:
            continue

        used_adapter = adapter if CHECKS[check].uses_adapter else None
        if not right.compiled and worst[0].can_be_traced:
            yield Question(TRACE, trace_request(used_adapter, worst[0].ids, worst[0].position))
        places = _adapter_places(left, right)
        if used_adapter and places:
            prompts = left.chats.prompts(case.ids for case in worst)
            for part in parts.by_name(places):
                yield Question(PART, part.request(used_adapter, prompts, places))
        return


def locate(
    comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None, cell: CellRun
) -> Asking[dict[str, Finding]]:
    """Returns the findings, with the place of the lowest difference and the cause that follows from it."""
    located = dict(findings)
    left = comparison.left
    right = comparison.right
    anchor = comparison.calibration.anchor
    check = _lowest_difference(findings)
    if check is None or anchor is None or left is right or not _can_be_looked_into(right):
        return located
    finding = findings[check]
    if "stress_case" in finding.figures:
        return located

    record_name = CHECKS[check].records[-1]
    worst = _worst_cases(left.items(record_name), right.items(record_name))
    # As with trials, a change to the spec's tolerances starts no engine.
    measured = comparison.with_measured_tolerances()
    if not worst or climb(measured, [check])[check].status != "differs":
        return located

    used_adapter = adapter if CHECKS[check].uses_adapter else None
    locator = _Locator(measured, finding.cause, used_adapter, cell, ReferenceRun(anchor.dtype), worst, record_name)
    depth, modules = yield from locator.figures()
    figures = {**finding.figures, **depth}
    cause = finding.cause
    if modules is not None:
        if cause and cause.code == "tower_ignored":
            modules["ignored"] += cause.fields["ignored"]
        figures["modules"] = modules
        cause = _revised_cause(cause, modules)
    located[check] = dataclasses.replace(finding, figures=figures, cause=cause)
    return located


def _can_be_looked_into(side: Side) -> bool:
    """Returns whether the side's engine is started here, and takes parts of an adapter without converting each."""
    return not (side.engine.remote or side.engine.convert)


def _lowest_difference(findings: Mapping[str, Finding]) -> str | None:
    """Returns the lowest check that differs, among those that can be located."""
    for check in LOCATED_CHECKS:
        if check in findings and findings[check].status == "differs":
            return check
    return None


def _worst_cases(left_items: Sequence[Item], right_items: Sequence[Item]) -> list[DifferingCase]:
    """Returns the few cases with the largest difference in a single logprob, the worst one first."""
    cases = []
    for left, right in zip(left_items, right_items, strict=False):
        gaps = list(map(_gap, left["logprobs"], right["logprobs"]))
        for unscored in (*left.get("unscored", ()), *right.get("unscored", ())):
            gaps[unscored] = 0
        if gaps:
            largest = max(gaps)
            cases.append(DifferingCase(left["ids"], gaps.index(largest), largest))
    cases.sort(key=lambda case: -case.gap)
    return cases[:CASES]


def _gap(left: float | None, right: float | None) -> float:
    """Returns how far apart two logprobs are. None stands for one that is not finite."""
    if left is None or right is None:
        return math.inf
    return abs(left - right)


def _adapter_places(left: Side, right: Side) -> list[ModulePlace]:
    """Returns the adapter's modules. Only an engine that applies the adapter itself can be given a part of it."""
    if not right.applies_adapter:
        return []
    return list(dict.fromkeys([*left.adapter_places, *right.adapter_places]))


def _revised_cause(cause: Diagnosis | None, modules: ModulesKeys) -> Diagnosis | None:
    """Returns a cause that lists the modules, if they are treated unevenly and the known cause says less than that."""
    if cause and cause.code not in VAGUE:
        return cause
    fields: Fields = {"side": "candidate"}
    for treatment in parts.TREATMENTS:
        if modules[treatment]:
            fields[treatment] = modules[treatment]
    if modules["ignored"]:
        return coded_cause("modules_ignored", **fields)
    # A trial has proved a scale of the whole adapter, which only a module without any effect can outweigh.
    if cause and cause.code == "adapter_scaled":
        return cause
    if modules["wrong"] and modules["applied"]:
        return coded_cause("modules_wrong", **fields)
    return cause


@dataclass(frozen=True)
class _Locator:
    """Asks the questions that locate one cell's difference."""

    comparison: Comparison
    #: The cause that is known so far.
    cause: Diagnosis | None
    #: None where the base model differs.
    adapter: str | None
    cell: CellRun
    #: The reference, in float32 if it can be had in that.
    anchor: ReferenceRun
    worst: list[DifferingCase]
    #: The name of the record of scores that differs.
    record_name: str

    def figures(self) -> Asking[tuple[DepthFigures, ModulesKeys | None]]:
        """Returns the figures for the depth and for the modules, as far as each can be told."""
        places = self._testable_places()
        whole_parts = parts.by_name(places) if places else []
        if self.comparison.right.compiled:
            cell_scores = yield from self._part_scores(whole_parts, self.cell, Stage.CELL)
            uncompiled_cell = dataclasses.replace(self.cell, uncompiled=True)
            cell_trace = yield from self._trace(uncompiled_cell, Stage.UNCOMPILED_CELL)
        else:
            cell_trace = yield from self._trace(self.cell, Stage.CELL)
            cell_scores = yield from self._part_scores(whole_parts, self.cell, Stage.CELL)
        # The reference's trace comes after its parts, so that a trace which crashes it doesn't cost the modules too.
        reference_scores = yield from self._reference_part_scores(cell_scores)
        depth = yield from self._depth(cell_trace)
        modules = yield from self._modules(reference_scores, cell_scores, places)
        return depth, modules

    def _testable_places(self) -> list[ModulePlace]:
        """Returns the adapter's modules, or none if there is no sound reference for a part."""
        if self.adapter is None or (self.cause and self.cause.kind in UNRELIABLE):
            return []
        reference = self.comparison.left
        is_sound = effect_size(reference) >= NO_EFFECT and not reference_drops(self.comparison)
        return _adapter_places(reference, self.comparison.right) if is_sound else []

    def _trace(self, run: CellRun | ReferenceRun, stage: Stage) -> Asking[Item | None]:
        """Returns that run's trace of the worst case, if it can make one."""
        case = self.worst[0]
        if not case.can_be_traced:
            return None
        record = yield Question(TRACE, trace_request(self.adapter, case.ids, case.position), stage, run)
        return record.items[0] if record.ok else None

    def _part_scores(
        self, wanted: Sequence[parts.AdapterPart], run: CellRun | ReferenceRun, stage: Stage
    ) -> Asking[ScoresByPart]:
        """Returns that run's scores of the worst cases with each part of the adapter that it takes."""
        places = _adapter_places(self.comparison.left, self.comparison.right)
        prompts = self.comparison.left.chats.prompts(case.ids for case in self.worst)
        scores = {}
        for part in wanted:
            record = yield Question(PART, part.request(str(self.adapter), prompts, places), stage, run)
            if record.ok:
                scores[part] = record.items
        return scores

    def _depth(self, cell_trace: Item | None) -> Asking[DepthFigures]:
        """Returns the figures that say in which block the cell's trace leaves the reference's."""
        if not cell_trace or not cell_trace["points"]:
            return {}
        reference_trace = yield from self._trace(self.anchor, Stage.REFERENCE)
        if reference_trace is None:
            return {}
        rounded_trace = None
        if rounded_run := self._rounded_run():
            rounded_trace = yield from self._trace(rounded_run, Stage.ROUNDED_REFERENCE)
            if rounded_trace is None:
                return {}
        tolerance = self.comparison.tolerance(self.record_name)
        return depth_figures(reference_trace, cell_trace, rounded_trace, self._dtype, tolerance)

    @property
    def _dtype(self) -> str:
        """Returns the coarser of the cell's dtype and the anchor's."""
        anchor = self.comparison.calibration.anchor
        anchor_dtype = anchor.precision if anchor else ""
        return coarsest([self.comparison.right.precision, anchor_dtype])

    def _rounded_run(self) -> ReferenceRun | None:
        """Returns the run that shows the reference's own rounding: in half precision, or else with other attention."""
        if self._dtype == "float32":
            return None
        if self.comparison.calibration.exact or self._dtype != self.comparison.left.precision:
            return ReferenceRun(self._dtype)
        return dataclasses.replace(self.anchor, eager_attention=self.comparison.left.engine.training_library)

    def _reference_part_scores(self, cell_scores: ScoresByPart) -> Asking[ScoresByPart]:
        """Returns the reference's scores with each part that the cell has scored."""
        # Every part is held against the adapter with none of its updates.
        if parts.NOTHING not in cell_scores:
            return {}
        return (yield from self._part_scores(list(cell_scores), self.anchor, Stage.REFERENCE))

    def _modules(
        self, reference_scores: ScoresByPart, cell_scores: ScoresByPart, places: Sequence[ModulePlace]
    ) -> Asking[ModulesKeys | None]:
        """Returns the modules by what the cell does with them. Those that are wrong are tried by layer and expert."""
        if parts.NOTHING not in reference_scores:
            return None

        treated = self._treatments(reference_scores, cell_scores)
        if not self._same_in_every_layer():
            wrong_names = [part.name for part, treatment in treated.items() if treatment == "wrong"]
            finer_parts = parts.finer(wrong_names, places)
            reference_scores |= yield from self._part_scores(finer_parts, self.anchor, Stage.FINER_REFERENCE)
            cell_scores |= yield from self._part_scores(finer_parts, self.cell, Stage.FINER_CELL)
            treated = self._treatments(reference_scores, cell_scores)
        return parts.listing(treated) if treated else None

    def _treatments(self, reference: ScoresByPart, cell: ScoresByPart) -> dict[parts.AdapterPart, parts.Treatment]:
        return parts.treatments(reference, cell, self.comparison.tolerance(), in_float32=self._dtype == "float32")

    def _same_in_every_layer(self) -> bool:
        """Returns whether a trial has proved a cause, and the config names no layer where that could differ."""
        if self.cause is None or self.cause.kind not in ("adapter_scaled", "feature_ignored"):
            return False
        config = self.comparison.left.adapter_config
        for key in ("alpha_pattern", "rank_pattern"):
            for pattern in config.get(key) or ():
                if re.search(r"\d", str(pattern)):
                    return False
        return True
