"""What a cause is drawn from, and the causes that can lie behind several checks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import Distance, Flips, Paired
from lora_parity.core.checks import CHECKS
from lora_parity.core.features import Config, Feature, features_of, parts_embeddings, plain_scale
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity_harness.protocol import Item

#: The reference's scores with these keys of the adapter's config replaced. None if they can't be had.
TrialScores = Callable[[dict[str, Any]], Asking[Side | None]]
#: What the left and the right side are called, unless they are given their labels.
ROLES = ("reference", "candidate")


@dataclass(frozen=True)
class Evidence:
    comparison: Comparison
    findings: Mapping[str, Finding]
    #: None where the reference can't be asked for any.
    trial: TrialScores | None = None
    names: tuple[str, str] = ROLES

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.comparison.left, self.comparison.right

    def agrees(self, check: str) -> bool:
        return check in self.findings and self.findings[check].status == "agree"


def other_source(evidence: Evidence, kind: str) -> Diagnosis | None:
    """`kind` is model or adapter."""
    left, right = evidence.sides
    if left.sources.get(kind) == right.sources.get(kind):
        return None
    return coded_cause("other_source", source=kind)


def other_settings(evidence: Evidence) -> Diagnosis | None:
    left, right = (side.generation for side in evidence.sides)
    names = [name for name in {**left, **right} if left.get(name) != right.get(name)]
    if not names:
        return None
    told = ", ".join(f"{name} is {right.get(name, 'unset')} against {left.get(name, 'unset')}" for name in names)
    return coded_cause("other_settings", settings=told)


def _has_nan(item: Item) -> bool:
    """An item of `batch` has pairs of items under each of its keys."""
    inner = (
        ()
        if "ids" in item or "logprobs" in item
        else (own for pairs in item.values() for pair in pairs for own in pair)
    )
    return any(None in own.get("logprobs", ()) for own in (item, *inner) if isinstance(own, dict))


def not_a_number(evidence: Evidence, check: str) -> Diagnosis | None:
    for side, name in zip(evidence.sides[::-1], evidence.names[::-1], strict=True):
        records = [record for record in CHECKS[check].records if side.has(record)]
        if any(_has_nan(item) for record in records for item in side.items(record)):
            return coded_cause("overflow" if side.precision == "float16" else "nan", side=name)
    return None


def variation(side: Side) -> Distance:
    """Between two scores of the same ids."""
    first, second = side.items("scored_twice")
    return Distance.between([first], [second])


def varies(evidence: Evidence, check: str) -> Diagnosis | None:
    """If a side lies about as far from itself as from the other."""
    observed = evidence.findings[check].figures.get("mean_abs")
    for side, name in zip(evidence.sides[::-1], evidence.names[::-1], strict=True):
        own = variation(side).mean_abs if side.has("scored_twice") else 0
        if observed and own >= observed / 2:
            return coded_cause("varies", side=name, mean=own)
    return None


#: Generation defaults that change greedy output, each with its idle value.
STEERING = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "bad_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}
LEAST_REPEATS = 3


def repeated_token(evidence: Evidence) -> Diagnosis | None:
    """If in most cases one side says a single token over and over, and the other doesn't."""
    if not all(side.has("greedy") for side in evidence.sides):
        return None
    pairs = [(a["ids"], b["ids"]) for _, a, b in evidence.comparison.paired("greedy")]
    for side in (1, 0):
        repeating = [
            p for p in pairs if len(p[side]) >= LEAST_REPEATS and len(set(p[side])) == 1 < len(set(p[1 - side]))
        ]
        if 2 * len(repeating) > len(pairs):
            return coded_cause("repeated_token", side=evidence.names[side], count=len(repeating), total=len(pairs))
    return None


def other_stop(evidence: Evidence, faults: Sequence[Paired]) -> Diagnosis | None:
    for side in (1, 0) if faults else ():
        outputs = [(b["ids"], a["ids"]) if side else (a["ids"], b["ids"]) for _, a, b in faults]
        if all(len(short) < len(long) and long[: len(short)] == short for long, short in outputs):
            stops = sorted({short[-1] for _, short in outputs if short})
            return coded_cause("stop_token", side=evidence.names[side], stops=stops[:3])
    return None


def model_defaults(evidence: Evidence, side: int, idle: dict[str, Any], given: Iterable[str]) -> str:
    """Those of the model's own that are not idle, and that the spec doesn't override."""
    defaults = evidence.sides[side].loaded.get("generation_defaults", {})
    names = [name for name in idle if name not in given and defaults.get(name) not in (None, idle[name])]
    return ", ".join(f"{name}={defaults[name]}" for name in names)


def one_sided_default(evidence: Evidence, flips: Flips, given: Iterable[str]) -> Diagnosis | None:
    """If only one side ever passes over its own likeliest token."""
    if not flips.faults or flips.steered.count(True) != 1:
        return None
    side = flips.steered.index(True)
    if not (defaults := model_defaults(evidence, side, STEERING, given)):
        return None
    return coded_cause("generation_default", side=evidence.names[side], settings=defaults)


def tokenizer_classes(evidence: Evidence) -> dict[str, Any]:
    """The fields that name them, if they differ."""
    expected, actual = (str(side.loaded.get("tokenizer")) for side in evidence.sides)
    return {"actual": actual, "expected": expected} if actual != expected else {}


def is_unlike_file(item: Item) -> bool:
    """Whether tokenizer.json could be asked, and gives other ids."""
    return item.get("file_ids") not in (None, item["ids"])


def effect_size(side: Side) -> float:
    return Distance.of(side.scores("adapter_scores"), side.scores("base_scores")).mean_abs


def reference_drops(comparison: Comparison) -> Diagnosis | None:
    """If the reference leaves some of the adapter's tensors out."""
    left = comparison.left
    if not (unused := next(filter(None, (record.unused_keys for record in left.records.values())), None)):
        return None
    known = (problem for problem in left.adapter_problems if problem.kind == "adapter_keys")
    return next(known, None) or coded_cause("reference_drops", count=len(unused), key=unused[0])


def feature_cause(
    how: Literal["ignored", "refused"], group: Sequence[Feature], config: Config, **fields: Any
) -> Diagnosis:
    """With the advice that fits all of the features."""
    fields["features"] = [feature.name for feature in group]
    if all(feature.factors for feature in group):
        if group[0].factors and not group[1:]:
            fields["factors"] = group[0].factors(config)
        return coded_cause(f"scaling_{how}", **fields, **plain_scale(config))
    if not all(feature.can_merge for feature in features_of(config)):
        return coded_cause(f"unmergeable_{how}", **fields)
    if parts_embeddings(config):
        fields["untie"] = "lm_head"
    return coded_cause(f"feature_{how}", **fields)
