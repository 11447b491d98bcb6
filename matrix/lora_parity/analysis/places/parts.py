"""Tells which of an adapter's modules an engine applies, from how both sides score one part of it at a time."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.scores.logprobs import Distance, Tolerance
from lora_parity.results.findings import NO_EFFECT
from lora_parity.results.shapes import ModulesKeys
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import ONLY_PART, Item
from lora_parity_harness.requests import Prompt, ScoreRequest

#: A part is made stronger, up to this factor, so that it moves logprobs about as much as the whole adapter does.
MOST_GAIN = 4
#: At most this many single layers and experts are tried, since each takes one load of an adapter on both sides.
MOST_PARTS = 128
#: A stronger part is also rounded more, so its effect must be off by this share to be wrong: in float32, and in half.
LEAST_ERROR = 0.02
LEAST_HALF_ERROR = 0.12

#: What an engine does with a part of an adapter.
Treatment = Literal["applied", "ignored", "wrong"]
TREATMENTS: tuple[Treatment, ...] = ("applied", "ignored", "wrong")


@dataclass(frozen=True)
class AdapterPart:
    """Stands for the adapter's modules of one name: all of them, or those of one layer or of one expert."""

    name: str
    layer: int | None = None
    expert: int | None = None

    @property
    def label(self) -> str:
        """Returns what a report calls the part, such as `q_proj`, `layers.3.q_proj` or `experts.7.up_proj`."""
        if self.expert is not None:
            return self.name.replace(".", f".{self.expert}.", 1)
        if self.layer is not None:
            return f"layers.{self.layer}.{self.name}"
        return self.name

    @property
    def is_whole(self) -> bool:
        """Returns whether it has all the modules of its name."""
        return self.layer is None and self.expert is None

    def holds(self, place: ModulePlace) -> bool:
        """Returns whether that module belongs to the part."""
        return self.name == place.name and self.layer in (None, place.layer) and self.expert in (None, place.expert)

    def request(self, adapter: str, prompts: list[Prompt], places: Sequence[ModulePlace]) -> ScoreRequest:
        """Returns the request to score the prompts with only this part. `places` are all the adapter's modules."""
        count = sum(self.holds(place) for place in places)
        gain = 0
        if count:
            gain = min(MOST_GAIN, round((len(places) / count) ** 0.5))
        selection = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        return ScoreRequest(prompts, adapter, changes={ONLY_PART: {**selection, "gain": gain}})


#: The adapter with none of its low-rank updates. It keeps all else, such as saved modules.
NOTHING = AdapterPart("")

#: One side's scores with each part.
PartScores = Mapping[AdapterPart, Sequence[Item]]


def by_name(places: Iterable[ModulePlace]) -> list[AdapterPart]:
    """Returns `NOTHING`, and one part for each name among the modules."""
    names = sorted({place.name for place in places})
    return [NOTHING, *map(AdapterPart, names)]


def finer(names: Iterable[str], places: Sequence[ModulePlace]) -> list[AdapterPart]:
    """Returns the modules of these names by layer and by expert, where there is room for all layers or all experts."""
    finer_parts: list[AdapterPart] = []
    for name in names:
        modules = [place for place in places if place.name == name]
        layers = sorted({place.layer for place in modules if place.layer is not None})
        experts = sorted({place.expert for place in modules if place.expert is not None})
        by_layer = [AdapterPart(name, layer=layer) for layer in layers]
        by_expert = [AdapterPart(name, expert=expert) for expert in experts]
        for split in (by_layer, by_expert):
            room = MOST_PARTS - len(finer_parts)
            if 1 < len(split) <= room:
                finer_parts += split
    return finer_parts


def treatments(
    reference: PartScores, cell: PartScores, tolerance: Tolerance, *, in_float32: bool
) -> dict[AdapterPart, Treatment]:
    """Returns what the cell does with each part that both sides have scored.

    A part is left out if its effect is too small to tell, or if the sides differ even without it.
    """
    agree_without_parts = not Distance.between(reference[NOTHING], cell[NOTHING]).exceeds(tolerance)
    least_error = LEAST_ERROR if in_float32 else LEAST_HALF_ERROR
    treated: dict[AdapterPart, Treatment] = {}
    for part in cell:
        if part == NOTHING or part not in reference:
            continue
        expected_effect = _effect(reference, part)
        actual_effect = _effect(cell, part)
        gap = Distance.of(expected_effect, actual_effect)
        if gap.broken:
            continue

        expected_size = Distance.between(reference[part], reference[NOTHING]).mean_abs
        actual_size = Distance.between(cell[part], cell[NOTHING]).mean_abs
        score_noise = tolerance.mean_for(gap.tokens)
        # An effect is the difference of two scores, and carries the noise of both.
        allowed = max(2 * score_noise, expected_size * least_error)
        if actual_size < NO_EFFECT < score_noise < expected_size:
            treated[part] = "ignored"
        elif gap.mean_abs > allowed:
            if agree_without_parts:
                treated[part] = "wrong"
        elif gap.mean_abs < expected_size / 2 and _has_its_scale(expected_effect, actual_effect):
            treated[part] = "applied"
    return treated


def _effect(scores: PartScores, part: AdapterPart) -> ScoreTable:
    """Returns how far the part moves each logprob."""
    return ScoreTable.of(scores[part]).minus(ScoreTable.of(scores[NOTHING]))


def _has_its_scale(expected: ScoreTable, actual: ScoreTable) -> bool:
    """Returns whether the slope between two effects is about 1.

    Noise can hide a wrong scale in the distance, but averages out of the slope.
    """
    slope = expected.logprobs @ actual.logprobs / (expected.logprobs @ expected.logprobs)
    return bool(abs(slope - 1) < LEAST_HALF_ERROR)


def listing(treated: Mapping[AdapterPart, Treatment]) -> ModulesKeys:
    """Returns the labels of the parts, by what the engine does with them."""
    modules: ModulesKeys = {"applied": [], "ignored": [], "wrong": []}
    for whole in treated:
        if whole.is_whole:
            for part in _parts_to_show(whole, treated):
                modules[treated[part]].append(part.label)
    return modules


def _parts_to_show(whole: AdapterPart, treated: Mapping[AdapterPart, Treatment]) -> list[AdapterPart]:
    """Returns the whole part, or else its layers or its experts if those are not all treated alike.

    Of the two ways to split it, the one that leaves fewer parts wrong says more.
    """
    splits: dict[str, list[AdapterPart]] = defaultdict(list)
    for part in treated:
        if part.name == whole.name and not part.is_whole:
            splits["experts" if part.layer is None else "layers"].append(part)

    def is_uneven(split: list[AdapterPart]) -> bool:
        return len({treated[part] for part in split}) > 1

    def count_wrong(split: list[AdapterPart]) -> int:
        return sum(treated[part] == "wrong" for part in split)

    return min(filter(is_uneven, splits.values()), key=count_wrong, default=[whole])
