"""Which of an adapter's modules an engine applies, from how both sides score one part of the adapter at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.scores.logprobs import Distance, Tolerance
from lora_parity.results.model import NO_EFFECT
from lora_parity_harness.module_places import ModulePlace
from lora_parity_harness.protocol import ONLY_PART, Item
from lora_parity_harness.requests import (
    ScoreRequest,
    text_prompts,
)

#: A part is made stronger, up to this factor, so that it moves logprobs about as much as the whole adapter does.
MOST_GAIN = 4
#: Each takes one load of an adapter on both sides.
MOST_PARTS = 128
#: A stronger part is also rounded more, so its effect must be off by this share to be wrong: in float32, and in half.
LEAST_ERROR, LEAST_HALF_ERROR = 0.02, 0.12

Treatment = Literal["applied", "ignored", "wrong"]
TREATMENTS: tuple[Treatment, ...] = ("applied", "ignored", "wrong")


@dataclass(frozen=True)
class AdapterPart:
    """The modules of one name: all of them, or those of one layer or of one expert."""

    name: str
    layer: int | None = None
    expert: int | None = None

    @property
    def label(self) -> str:
        if self.expert is not None:
            return self.name.replace(".", f".{self.expert}.", 1)
        return self.name if self.layer is None else f"layers.{self.layer}.{self.name}"

    def request(self, adapter: str, sequences: list[list[int]], places: Sequence[ModulePlace]) -> ScoreRequest:
        wanted = {key: value for key, value in vars(self).items() if value is not None}
        count = sum(all(getattr(place, key) == value for key, value in wanted.items()) for place in places)
        gain = min(MOST_GAIN, round((len(places) / count) ** 0.5)) if count else 0
        return ScoreRequest(text_prompts(sequences), adapter, changes={ONLY_PART: {**wanted, "gain": gain}})


#: The adapter with none of its low-rank updates. It keeps all else, such as saved modules.
NOTHING = AdapterPart("")

#: Each part's scores.
PartScores = Mapping[AdapterPart, Sequence[Item]]


def by_name(places: Iterable[ModulePlace]) -> list[AdapterPart]:
    return [NOTHING, *map(AdapterPart, sorted({place.name for place in places}))]


def finer(names: Iterable[str], places: Sequence[ModulePlace]) -> list[AdapterPart]:
    """By layer and by expert, as far as there is room for all of a name's layers or experts."""
    found: list[AdapterPart] = []
    for name in names:
        layers = {place.layer for place in places if place.name == name and place.layer is not None}
        experts = {place.expert for place in places if place.name == name and place.expert is not None}
        splits = (
            [AdapterPart(name, layer=at) for at in sorted(layers)],
            [AdapterPart(name, expert=at) for at in sorted(experts)],
        )
        for parts in splits:
            found += parts if 1 < len(parts) <= MOST_PARTS - len(found) else []
    return found


def treatments(
    reference: PartScores, cell: PartScores, tolerance: Tolerance, *, in_float32: bool
) -> dict[AdapterPart, Treatment]:
    """A part is left out if its effect is too small to tell, or if the sides differ even without it."""
    same_start = not Distance.between(reference[NOTHING], cell[NOTHING]).exceeds(tolerance)
    found: dict[AdapterPart, Treatment] = {}
    for part in (part for part in cell if part in reference and part != NOTHING):
        expected, actual = (Distance.between(side[part], side[NOTHING]) for side in (reference, cell))
        effects = [ScoreTable.of(side[part]).minus(ScoreTable.of(side[NOTHING])) for side in (reference, cell)]
        gap = Distance.of(effects[0], effects[1])
        # An effect is the difference of two scores, and carries the noise of both.
        noise = 2 * tolerance.mean_for(gap.tokens)
        allowed = max(noise, expected.mean_abs * (LEAST_ERROR if in_float32 else LEAST_HALF_ERROR))
        if gap.broken:
            continue
        if actual.mean_abs < NO_EFFECT < noise / 2 < expected.mean_abs:
            found[part] = "ignored"
        elif gap.mean_abs > allowed and same_start:
            found[part] = "wrong"
        elif gap.mean_abs <= allowed and gap.mean_abs < expected.mean_abs / 2 and _has_its_scale(*effects):
            found[part] = "applied"
    return found


def _has_its_scale(expected: ScoreTable, actual: ScoreTable) -> bool:
    """Noise can hide a wrong scale in the distance, but averages out of the slope."""
    return bool(
        abs(expected.logprobs @ actual.logprobs / (expected.logprobs @ expected.logprobs) - 1) < LEAST_HALF_ERROR
    )


def listing(found: Mapping[AdapterPart, Treatment]) -> dict[str, list[str]]:
    """A name that is wrong as a whole gives way to its layers, or its experts, if those are not all treated alike."""
    splits: dict[str, dict[bool, list[AdapterPart]]] = defaultdict(lambda: defaultdict(list))
    for part in found:
        if part != AdapterPart(part.name):
            splits[part.name][part.layer is None].append(part)
    shown: list[AdapterPart] = []
    for whole in (part for part in found if part == AdapterPart(part.name)):
        mixed = [parts for parts in splits[whole.name].values() if len({found[part] for part in parts}) > 1]
        shown += min(mixed, key=lambda parts: sum(found[part] == "wrong" for part in parts), default=[whole])
    return {how: [part.label for part in shown if found[part] == how] for how in TREATMENTS}
