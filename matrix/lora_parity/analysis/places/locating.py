"""Says where a cell that differs goes wrong: in which of the adapter's modules, and at which depth.

That takes further records of both sides, which `locate` asks for.
"""

import dataclasses
import enum
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.causes.evidence import effect_size, reference_drops
from lora_parity.analysis.places import parts
from lora_parity.analysis.places.depth import depth_figures, trace_request
from lora_parity.analysis.records.questions import Asking, CellRun, Question, ReferenceRun
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import coarsest
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import DEFAULTS, Distance
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.core.checks import CHECKS
from lora_parity.results.mappings import Fields
from lora_parity.results.model import NO_EFFECT, Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import Item

LOCATED_CHECKS = ("base", "adapter")
#: The parts of an adapter are scored on this many of the worst cases.
CASES = 2
#: Scores that are this many times the default tolerance apart will hardly be found to agree.
PLAINLY = 4
#: With these causes, a part's prompt logprobs say nothing about how it is applied.
UNRELIABLE = ("prompt_logprobs", "varies", "nan", "adapter_nan")
#: The codes of the causes that say less than a list of modules does.
VAGUE = ("unknown", "repeated_token", "adapter_scaled")
#: What the records are called in the display of progress.
TRACE = "each block's output"
PART = "a part of the adapter"

ScoresByPart = dict[parts.AdapterPart, Sequence[Item]]


class Stage(enum.IntEnum):
    """The turns of the questions. All cells pass through each together, so that one engine start serves them all.

    The cell is asked first, so that the reference is asked nothing in vain.
    """

    CELL = enum.auto()
    UNCOMPILED_CELL = enum.auto()
    ROUNDED_REFERENCE = enum.auto()
    REFERENCE = enum.auto()
    FINER_CELL = enum.auto()


def _worst(left: Sequence[Item], right: Sequence[Item]) -> list[tuple[list[int], int]]:
    """The worst cases' ids, each with the position of its largest difference."""
    ranked = []
    for a, b in zip(left, right, strict=False):
        pairs = zip(a["logprobs"], b["logprobs"], strict=False)
        if gaps := [float("inf") if x is None or y is None else abs(x - y) for x, y in pairs]:
            ranked.append((max(gaps), a["ids"], gaps.index(max(gaps))))
    return [(ids, at) for _, ids, at in sorted(ranked, key=lambda entry: -entry[0])[:CASES]]


def _places(left: Side, right: Side) -> list[ModulePlace]:
    """Returns the adapter's modules. Only an engine that applies the adapter itself can be given a part of it."""
    return list(dict.fromkeys([*left.adapter_places, *right.adapter_places])) if right.applies_adapter else []


def ask_ahead(left: Side, right: Side, adapter: str | None) -> Asking[None]:
    """Asks a run that plainly differs what `locate` will ask it first, so that its engine need not start again."""
    default = DEFAULTS[coarsest([left.precision, right.precision])]
    for check in LOCATED_CHECKS:
        if not (left.measured(check) and right.measured(check)):
            continue
        scores = [side.items(CHECKS[check].records[-1]) for side in (left, right)]
        distance, worst = Distance.between(*scores), _worst(*scores)
        if not worst or not (distance.broken or distance.mean_abs > PLAINLY * default.mean_abs):
            continue
        named = adapter if CHECKS[check].uses_adapter else None
        if not right.compiled:
            yield Question(TRACE, trace_request(named, *worst[0]))
        places = _places(left, right)
        if named and places:
            for part in parts.by_name(places):
                yield Question(PART, part.request(named, [ids for ids, _ in worst], places))
        return


def locate(
    comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None, cell: CellRun
) -> Asking[dict[str, Finding]]:
    """Returns the findings, with the place of the lowest difference and the cause that follows from it."""
    left, right, anchor = comparison.left, comparison.right, comparison.calibration.anchor
    check = next((name for name in LOCATED_CHECKS if name in findings and findings[name].status == "differs"), None)
    if check is None or anchor is None or left is right or "stress_case" in findings[check].figures:
        return dict(findings)
    # As with trials, a change to the spec's tolerances starts no engine.
    measured = comparison.with_measured_tolerances()
    finding, record = findings[check], CHECKS[check].records[-1]
    worst = _worst(left.items(record), right.items(record))
    if not worst or right.engine.remote or climb(measured, [check])[check].status != "differs":
        return dict(findings)
    named = adapter if CHECKS[check].uses_adapter else None
    locator = _Locator(measured, finding.cause, named, cell, ReferenceRun(anchor.dtype), worst, record)
    figures = yield from locator.figures()
    cause = _cause(finding.cause, figures["modules"]) if "modules" in figures else finding.cause
    return {**findings, check: dataclasses.replace(finding, figures=finding.figures | figures, cause=cause)}


def _cause(known: Diagnosis | None, modules: Mapping[str, list[str]]) -> Diagnosis | None:
    # A trial has proved a scale of the whole adapter, which only a module without any effect can outweigh.
    scaled = known and known.code == "adapter_scaled"
    uneven = modules["ignored"] or (modules["wrong"] and modules["applied"] and not scaled)
    if not uneven or (known and known.code not in VAGUE):
        return known
    fields: Fields = {"side": "candidate"}
    for how in parts.TREATMENTS:
        if modules[how]:
            fields[how] = modules[how]
    return coded_cause("modules_ignored" if modules["ignored"] else "modules_wrong", **fields)


@dataclass(frozen=True)
class _Locator:
    comparison: Comparison
    cause: Diagnosis | None
    #: None where the base model differs.
    adapter: str | None
    cell: CellRun
    #: The reference, in float32 if it can be had in that.
    anchor: ReferenceRun
    worst: list[tuple[list[int], int]]
    scores: str

    def figures(self) -> Asking[dict[str, Any]]:
        """Returns the figures for the depth and for the modules, as far as each can be told."""
        places = self._places
        cell_trace = None
        compiled = self.comparison.right.compiled
        if not compiled:
            cell_trace = yield from self._trace(self.cell, Stage.CELL)
        cell_scores = yield from self._part_scores(parts.by_name(places) if places else [], self.cell, Stage.CELL)
        if compiled:
            cell_trace = yield from self._trace(dataclasses.replace(self.cell, uncompiled=True), Stage.UNCOMPILED_CELL)

        figures = {}
        if cell_trace and cell_trace["points"]:
            figures = yield from self._depth(cell_trace)
        # Every part is held against the adapter with none of its updates.
        if parts.NOTHING in cell_scores:
            reference_scores = yield from self._part_scores(list(cell_scores), self.anchor, Stage.REFERENCE)
            if parts.NOTHING in reference_scores:
                figures |= yield from self._modules(reference_scores, cell_scores)
        return figures

    def _trace(self, run: CellRun | ReferenceRun, stage: Stage) -> Asking[Item | None]:
        """Returns that run's trace of the worst case, if it can make one."""
        record = yield Question(TRACE, trace_request(self.adapter, *self.worst[0]), stage, run)
        return record.items[0] if record.ok else None

    def _part_scores(
        self, wanted: Sequence[parts.AdapterPart], run: CellRun | ReferenceRun, stage: Stage
    ) -> Asking[ScoresByPart]:
        """Returns that run's scores of the worst cases with each part of the adapter that it takes."""
        places = _places(self.comparison.left, self.comparison.right)
        sequences = [ids for ids, _ in self.worst]
        scores = {}
        for part in wanted:
            record = yield Question(PART, part.request(str(self.adapter), sequences, places), stage, run)
            if record.ok:
                scores[part] = record.items
        return scores

    def _depth(self, cell_trace: Item) -> Asking[dict[str, Any]]:
        """Returns the figures that say in which block the cell's trace leaves the reference's."""
        rounded_trace = None
        if rounded_run := self._rounded():
            rounded_trace = yield from self._trace(rounded_run, Stage.ROUNDED_REFERENCE)
            if rounded_trace is None:
                return {}
        reference_trace = yield from self._trace(self.anchor, Stage.REFERENCE)
        if reference_trace is None:
            return {}
        tolerance = self.comparison.tolerance(self.scores)
        return depth_figures(reference_trace, cell_trace, rounded_trace, self._dtype, tolerance)

    @property
    def _dtype(self) -> str:
        anchor = self.comparison.calibration.anchor
        return coarsest([self.comparison.right.precision, anchor.precision if anchor else ""])

    def _rounded(self) -> ReferenceRun | None:
        """The run that shows the reference's own rounding: in half precision, or failing that, with other attention."""
        if self._dtype == "float32":
            return None
        if self.comparison.calibration.exact or self._dtype != self.comparison.left.precision:
            return ReferenceRun(self._dtype)
        return dataclasses.replace(self.anchor, eager_attention=self.comparison.left.engine.training_library)

    @property
    def _places(self) -> list[ModulePlace]:
        """None if there is no sound reference for a part."""
        left = self.comparison.left
        if self.adapter is None or (self.cause and self.cause.kind in UNRELIABLE):
            return []
        sound = effect_size(left) >= NO_EFFECT and not reference_drops(self.comparison)
        return _places(left, self.comparison.right) if sound else []

    def _modules(self, reference: ScoresByPart, cell: ScoresByPart) -> Asking[dict[str, Any]]:
        def judged() -> dict[parts.AdapterPart, parts.Treatment]:
            return parts.treatments(reference, cell, self.comparison.tolerance(), in_float32=self._dtype == "float32")

        if not self._same_in_every_layer():
            wrong = [part.name for part, how in judged().items() if how == "wrong"]
            finer = parts.finer(wrong, self._places)
            reference |= yield from self._part_scores(finer, self.anchor, Stage.REFERENCE)
            cell |= yield from self._part_scores(finer, self.cell, Stage.FINER_CELL)
        treatments = judged()
        return {"modules": parts.listing(treatments)} if treatments else {}

    def _same_in_every_layer(self) -> bool:
        """Whether a trial has proved a cause, and the config names no layer in which that could act differently."""
        config = self.comparison.left.adapter_config
        patterns = str([list(config.get(key) or ()) for key in ("alpha_pattern", "rank_pattern")])
        proved = self.cause and self.cause.kind in ("adapter_scaled", "feature_ignored")
        return bool(proved) and not re.search(r"\d", patterns)
