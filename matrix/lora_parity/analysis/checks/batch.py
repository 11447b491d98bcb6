"""The `batch` check: however a prompt reaches an engine, it must be continued as it is alone.

Each side is compared with itself, and not with the other side.
"""

from dataclasses import dataclass

from lora_parity.analysis.causes.evidence import Evidence, distance_from_itself, not_a_number
from lora_parity.analysis.checks.ways import changed_way
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.records.script import CACHED_TOKENS
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.flips import Flips
from lora_parity.analysis.scores.logprobs import Distance, Tolerance
from lora_parity.analysis.scores.near_ties import TieRule
from lora_parity.analysis.scores.top_tokens import top_distance
from lora_parity.analysis.statistics import rounded
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.protocol import BatchWay
from lora_parity_harness.requests import Batch, BatchRequest, ScoreRequest

#: The ways in which a prompt can be sent. They start with the simplest, so the first that fails says the most.
#: The one that concerns only requests without the adapter is last, so that it hides no other.
WAYS: tuple[BatchWay, ...] = ("repeated", "together", "crowded", "mixed", "cached", "reloaded", "unadapted")


@dataclass(frozen=True)
class BatchSize:
    """How much the check asks of an engine on one kind of device."""

    prompts: int
    new_tokens: int
    #: The number of other requests at the same time. It is more than the engines run at once on that device.
    crowd: int


BATCH_SIZES = {
    "cpu": BatchSize(prompts=3, new_tokens=3, crowd=20),
    "cuda": BatchSize(prompts=16, new_tokens=16, crowd=1100),
}


@dataclass(frozen=True)
class _WayOutcome:
    """How the outputs of one way of sending prompts differ from those of the prompts alone."""

    way: BatchWay
    flips: Flips
    distance: Distance


def questions(replay: Replay) -> Asking[None]:
    """Asks for two scores of the same ids, and for the outputs of some prompts in each way of sending them."""
    script = replay.script
    size = BATCH_SIZES[replay.device]
    # A trained adapter is so sure of its own answers that they hide variation, which shows on the prompt.
    longest = script.chats.prompt(max(script.sequences, key=len))
    yield from replay.ask("scored_twice", ScoreRequest([longest, longest], replay.adapter), Turn.RISKY)

    new_tokens = min(size.new_tokens, replay.greedy["max_new_tokens"])
    first_record = next(iter(replay.records.values()))
    positions = first_record.loaded.get("positions")
    room = positions - new_tokens if positions else CACHED_TOKENS
    prompts = script.chats.prompts(script.prompts_of_all_lengths(size.prompts))
    batch = Batch(prompts, script.chats.prompt(script.cacheable_prompt(room)), size.crowd)
    yield from replay.ask("batch", BatchRequest([batch], replay.adapter, {"max_new_tokens": new_tokens}), Turn.RISKY)


def check(comparison: Comparison) -> Finding:
    """Returns whether the right side continues a prompt alike in every way of sending it."""
    side = comparison.right
    tolerance = comparison.tolerance_from_itself()
    outcomes = _outcomes(side, tolerance)

    failed = []
    unsure = []
    for outcome in outcomes:
        may_be_rounding = outcome.flips.hides_ties and side.precision != "float32"
        if outcome.distance.exceeds(tolerance) or (outcome.flips.faults and not may_be_rounding):
            failed.append(outcome)
        elif outcome.flips.faults:
            unsure.append(outcome)

    figures = {
        "ways": [outcome.way for outcome in outcomes],
        "failed_ways": [outcome.way for outcome in failed],
        "max_abs": rounded(max(outcome.distance.max_abs for outcome in outcomes)),
        "tolerance": {"max_abs": rounded(tolerance.max_abs), "source": tolerance.source},
    }
    if failed:
        simplest = failed[0]
        if simplest.flips.faults:
            return coded_finding("differs", "answers", figures, **_changed_answers(simplest))
        by_distance = simplest.distance.finding(tolerance, "any")
        return coded_finding("differs", by_distance.code, figures, way=simplest.way, **by_distance.fields)
    if unsure:
        return coded_finding("inconclusive", "answers_unsure", figures, **_changed_answers(unsure[0]))
    return Finding("agree", figures=figures)


def _outcomes(side: Side, tolerance: Tolerance) -> list[_WayOutcome]:
    """Returns the outcome of each way that the side's engine has."""
    (item,) = side.items("batch")
    outcomes = []
    for way in WAYS:
        if way not in item:
            continue
        paired = [(str(number), alone, sent) for number, (alone, sent) in enumerate(item[way])]
        flips = Flips.of(paired, TieRule(tolerance.max_abs))
        distance = flips.distance(rivals=True)
        if way == "repeated":
            distance = _worse(distance, distance_from_itself(side), tolerance)
        outcomes.append(_WayOutcome(way, flips, distance))
    return outcomes


def _worse(one: Distance, other: Distance, tolerance: Tolerance) -> Distance:
    """Returns the distance that exceeds the tolerance. If both or neither do, it is the one with the larger maximum."""
    return max(one, other, key=lambda distance: (distance.exceeds(tolerance), distance.max_abs))


def _changed_answers(outcome: _WayOutcome) -> Fields:
    """Returns the fields of a reason that says how many answers change in this way of sending prompts."""
    return {"way": outcome.way, "count": len(outcome.flips.faults), "total": len(outcome.flips.paired)}


def compare(comparison: Comparison) -> Finding:
    """Returns whether two runs differ, which is so if one fails in a way in which the other passes."""
    finding, _ = changed_way(check, comparison)
    return finding


def cause(evidence: Evidence) -> Diagnosis | None:
    """Returns why the simplest way that fails does so."""
    nan = not_a_number(evidence, "batch")
    if nan:
        return nan
    name = evidence.names[1]
    way = evidence.findings["batch"].figures["failed_ways"][0]
    if way == "repeated":
        return coded_cause("varies", side=name)
    if way == "together" and _pads_on_the_right(evidence.comparison.right):
        return coded_cause("right_padding", side=name)
    if way == "unadapted" and _answers_as_a_neighbour(evidence.comparison):
        return coded_cause("neighbours_adapter", side=name)
    return coded_cause(f"batch_{way}", side=name)


def _answers_as_a_neighbour(comparison: Comparison) -> bool:
    """Returns whether a request with no adapter starts wrongly, and just as one of its batch's adapters does alone."""
    side = comparison.right
    tolerance = comparison.tolerance_from_itself()
    (item,) = side.items("batch")
    for (alone, sent), neighbours in zip(item.get("unadapted", ()), item.get("neighbours", ()), strict=True):
        first = sent.get("top", [])[:1]
        if not first or not top_distance(first, alone["top"][:1]).exceeds(tolerance):
            continue
        if any(not top_distance(first, [neighbour]).exceeds(tolerance) for neighbour in neighbours):
            return True
    return False


def _pads_on_the_right(side: Side) -> bool:
    """Returns whether the side's tokenizer is set to pad on the right, or its engine warns of that."""
    if side.loaded.get("padding_side") == "right":
        return True
    return any("right-padding" in warning for warning in side.records["batch"].warnings)
