"""Says where a cell that differs goes wrong: in which of the adapter's modules, and at which depth.

That takes further records of both sides. `locate` yields the questions that it has, and is sent their answers.
"""

import dataclasses
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis import parts
from lora_parity.analysis.calibration import coarsest
from lora_parity.analysis.comparison import Comparison
from lora_parity.analysis.depth import depth_figures, trace_request
from lora_parity.analysis.evidence import effect_size, reference_drops
from lora_parity.analysis.judge import Wanted
from lora_parity.analysis.logprobs import DEFAULTS, Distance
from lora_parity.analysis.sides import Side
from lora_parity.analysis.verdict import climb
from lora_parity.core.checks import CHECKS
from lora_parity.results.mappings import Fields
from lora_parity.results.model import NO_EFFECT, Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import Item, Record, Request

LOCATED_CHECKS = ("base", "adapter")
#: The parts of an adapter are scored on this many of the worst cases.
CASES = 2
#: Scores that are this many times the default tolerance apart will hardly be found to agree.
PLAINLY = 4
#: With these causes, a part's prompt logprobs say nothing about how it is applied.
UNRELIABLE = ("prompt_logprobs", "varies", "nan", "adapter_nan")
#: The codes of the causes that say less than a list of modules does.
VAGUE = ("unknown", "repeated_token", "adapter_scaled")


@dataclass(frozen=True)
class Question:
    request: Request
    #: The reference's run that is to answer it. Without one, the cell's does.
    reference: Wanted | None = None


Asking = Generator[list[Question], list[Record], dict[str, Any]]


def _worst(left: Sequence[Item], right: Sequence[Item]) -> list[tuple[list[int], int]]:
    """The worst cases' ids, each with the position of its largest difference."""
    ranked = []
    for a, b in zip(left, right, strict=False):
        pairs = zip(a["logprobs"], b["logprobs"], strict=False)
        if gaps := [float("inf") if x is None or y is None else abs(x - y) for x, y in pairs]:
            ranked.append((max(gaps), a["ids"], gaps.index(max(gaps))))
    return [(ids, at) for _, ids, at in sorted(ranked, key=lambda entry: -entry[0])[:CASES]]


def _places(left: Side, right: Side) -> list[ModulePlace]:
    """A merged checkpoint can't be taken apart."""
    return [] if right.merged else list(dict.fromkeys([*left.adapter_places, *right.adapter_places]))


def likely_requests(left: Side, right: Side, adapter: str | None) -> list[Request]:
    """What `locate` will first ask of a run that plainly differs. It can answer that before its engine ends."""
    default = DEFAULTS[coarsest([left.precision, right.precision])]
    for check in (check for check in LOCATED_CHECKS if left.measured(check) and right.measured(check)):
        scores = [side.items(CHECKS[check].records[-1]) for side in (left, right)]
        distance, worst = Distance.between(*scores), _worst(*scores)
        if worst and (distance.broken or distance.mean_abs > PLAINLY * default.mean_abs):
            named = adapter if CHECKS[check].uses_adapter else None
            places = _places(left, right) if named else []
            wholes = parts.by_name(places) if places else []
            sequences = [ids for ids, _ in worst]
            return [trace_request(named, *worst[0]), *(part.request(str(named), sequences, places) for part in wholes)]
    return []


def locate(
    comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None
) -> Generator[list[Question], list[Record], dict[str, Finding]]:
    """Returns the findings, with the place of the lowest difference and the cause that follows from it."""
    left, right, anchor = comparison.left, comparison.right, comparison.calibration.anchor
    check = next((name for name in LOCATED_CHECKS if name in findings and findings[name].status == "differs"), None)
    if check is None or anchor is None or left is right or "stress_case" in findings[check].figures:
        return dict(findings)
    # As with trials, a change to the spec's tolerances starts no engine.
    measured = dataclasses.replace(comparison, calibration=dataclasses.replace(comparison.calibration, overrides={}))
    finding, record = findings[check], CHECKS[check].records[-1]
    worst = _worst(left.items(record), right.items(record))
    if not worst or right.engine.remote or climb(measured, [check])[check].status != "differs":
        return dict(findings)
    named = adapter if CHECKS[check].uses_adapter else None
    locator = _Locator(measured, finding.cause, named, Wanted(adapter, anchor.dtype), worst, record)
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
    #: The reference, in float32 if it can be had in that.
    anchor: Wanted
    worst: list[tuple[list[int], int]]
    scores: str

    def figures(self) -> Asking:
        """The cell is asked first, so that the reference is asked nothing in vain."""
        trace = trace_request(self.adapter, *self.worst[0])
        names = parts.by_name(self._places) if self._places else []
        own, *answers = yield [Question(trace), *(Question(self._request(part)) for part in names)]
        cell = _scores(names, answers)
        traced = own.ok and bool(own.items[0]["points"])
        runs = [self.anchor, *self._rounded()] if traced else []
        asked = [Question(self._request(part), self.anchor) for part in cell]
        answers = yield [*asked, *(Question(trace, run) for run in runs)]
        reference, traces = _scores(list(cell), answers[: len(asked)]), answers[len(asked) :]
        figures: dict[str, Any] = {}
        if traces and all(record.ok for record in traces):
            first, *more = (record.items[0] for record in traces)
            tolerance = self.comparison.tolerance(self.scores)
            figures = depth_figures(first, own.items[0], next(iter(more), None), self._dtype, tolerance)
        return figures | ((yield from self._modules(reference, cell)) if reference else {})

    @property
    def _dtype(self) -> str:
        anchor = self.comparison.calibration.anchor
        return coarsest([self.comparison.right.precision, anchor.precision if anchor else ""])

    def _rounded(self) -> list[Wanted]:
        """The run that shows the reference's own rounding: in half precision, or failing that, with other attention."""
        if self._dtype == "float32":
            return []
        if self.comparison.calibration.exact or self._dtype != self.comparison.left.precision:
            return [dataclasses.replace(self.anchor, dtype=self._dtype)]
        return [dataclasses.replace(self.anchor, eager=self.comparison.left.engine.training_library)]

    @property
    def _places(self) -> list[ModulePlace]:
        """None if there is no sound reference for a part."""
        left = self.comparison.left
        if self.adapter is None or (self.cause and self.cause.kind in UNRELIABLE):
            return []
        sound = effect_size(left) >= NO_EFFECT and not reference_drops(self.comparison)
        return _places(left, self.comparison.right) if sound else []

    def _request(self, part: parts.AdapterPart) -> Request:
        places = _places(self.comparison.left, self.comparison.right)
        return part.request(str(self.adapter), [ids for ids, _ in self.worst], places)

    def _modules(self, reference: dict[parts.AdapterPart, Any], cell: dict[parts.AdapterPart, Any]) -> Asking:
        def judged() -> dict[parts.AdapterPart, parts.Treatment]:
            return parts.treatments(reference, cell, self.comparison.tolerance(), in_float32=self._dtype == "float32")

        wrong = [part.name for part, how in judged().items() if how == "wrong"]
        if finer := [] if self._same_in_every_layer() else parts.finer(wrong, self._places):
            requests = list(map(self._request, finer))
            answers = yield [Question(request, run) for run in (None, self.anchor) for request in requests]
            cell |= {part: found.items for part, found in zip(finer, answers, strict=False) if found.ok}
            reference |= {
                part: found.items for part, found in zip(finer, answers[len(finer) :], strict=True) if found.ok
            }
        return {"modules": parts.listing(found)} if (found := judged()) else {}

    def _same_in_every_layer(self) -> bool:
        """Whether a trial has proved a cause, and the config names no layer in which that could act differently."""
        config = self.comparison.left.adapter_config
        patterns = str([list(config.get(key) or ()) for key in ("alpha_pattern", "rank_pattern")])
        proved = self.cause and self.cause.kind in ("adapter_scaled", "feature_ignored")
        return bool(proved) and not re.search(r"\d", patterns)


def _scores(asked: Sequence[parts.AdapterPart], answers: Sequence[Record]) -> dict[parts.AdapterPart, Sequence[Item]]:
    """Nothing, unless there are those that all others are held against."""
    found = {part: record.items for part, record in zip(asked, answers, strict=True) if record.ok}
    return found if parts.NOTHING in found else {}
