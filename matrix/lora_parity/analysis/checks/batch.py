"""`batch`: however a prompt reaches an engine, it must be continued as it is alone. Each side is held to itself."""

import dataclasses
from dataclasses import dataclass

from lora_parity.analysis.causes.evidence import Evidence, not_a_number, variation
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.records.script import CACHED_TOKENS
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import Flips
from lora_parity.analysis.statistics import rounded
from lora_parity.results.mappings import Fields
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import (
    Batch,
    BatchRequest,
    Prompt,
    ScoreRequest,
    text_prompts,
)

#: From the simplest on, so the first that fails says the most.
WAYS = ("repeated", "together", "crowded", "mixed", "cached", "reloaded")


@dataclass(frozen=True)
class BatchSize:
    prompts: int
    new_tokens: int
    #: Other requests at the same time: more than the engines run at once on that device.
    crowd: int


BATCH_SIZES = {"cpu": BatchSize(3, 3, 20), "cuda": BatchSize(16, 16, 1100)}


def questions(replay: Replay) -> Asking[None]:
    script, size = replay.script, BATCH_SIZES[replay.device]
    # A trained adapter is so sure of its own answers that they hide variation, which shows on the prompt.
    longest = Prompt(max(script.sequences, key=len))
    yield from replay.ask("scored_twice", ScoreRequest([longest, longest], replay.adapter), Turn.RISKY)
    new_tokens = min(size.new_tokens, replay.greedy["max_new_tokens"])
    positions = next(record.loaded.get("positions") for record in replay.records.values())
    long = script.cacheable((positions or CACHED_TOKENS + new_tokens) - new_tokens)
    batch = Batch(text_prompts(script.of_all_lengths(size.prompts)), Prompt(long), size.crowd)
    yield from replay.ask("batch", BatchRequest([batch], replay.adapter, {"max_new_tokens": new_tokens}), Turn.RISKY)


def check(comparison: Comparison) -> Finding:
    side = comparison.right
    tolerance = comparison.calibration.tolerance("adapter_scores", [side.precision] * 2)
    (item,) = side.items("batch")
    flips = {
        way: Flips.of([(str(at), alone, sent) for at, (alone, sent) in enumerate(item[way])], tolerance.max_abs)
        for way in WAYS
        if way in item
    }
    distances = {way: found.distance(rivals=True) for way, found in flips.items()}
    distances["repeated"] = max(distances["repeated"], variation(side), key=lambda d: (d.exceeds(tolerance), d.max_abs))
    flipped = [way for way, found in flips.items() if found.faults]
    unsure = [way for way in flipped if flips[way].hidden and side.precision != "float32"]
    failed = [way for way in flips if distances[way].exceeds(tolerance) or (way in flipped and way not in unsure)]
    figures = {
        "ways": list(flips),
        "failed_ways": failed,
        "max_abs": rounded(max(distance.max_abs for distance in distances.values())),
        "tolerance": {"max_abs": rounded(tolerance.max_abs), "source": tolerance.source},
    }
    for way in (failed or unsure)[:1]:
        if not (found := flips[way]).faults:
            apart = distances[way].finding(tolerance, "any")
            return coded_finding("differs", apart.code, figures, way=way, **apart.fields)
        fields: Fields = {"way": way, "count": len(found.faults), "total": len(found.paired)}
        if failed:
            return coded_finding("differs", "answers", figures, **fields)
        return coded_finding("inconclusive", "answers_unsure", figures, **fields)
    return Finding("agree", figures=figures)


def compare(comparison: Comparison) -> Finding:
    """Two sides differ if one fails in a way that the other has and doesn't."""
    right = check(comparison)
    left = check(dataclasses.replace(comparison, right=comparison.left))
    for one, other in ((right, left), (left, right)):
        if set(one.figures["failed_ways"]) & set(other.figures["ways"]) - set(other.figures["failed_ways"]):
            return one
    return Finding("agree", figures=right.figures)


def cause(evidence: Evidence) -> Diagnosis | None:
    if found := not_a_number(evidence, "batch"):
        return found
    side, way = evidence.comparison.right, evidence.findings["batch"].figures["failed_ways"][0]
    warned = any("right-padding" in warning for warning in side.records["batch"].warnings)
    if way == "together" and (warned or side.loaded.get("padding_side") == "right"):
        return coded_cause("right_padding", side=evidence.names[1])
    return coded_cause("varies" if way == "repeated" else f"batch_{way}", side=evidence.names[1])
