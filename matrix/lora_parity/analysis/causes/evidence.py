"""Holds the evidence that causes are drawn from, and recognises the causes that can lie behind several checks.

Each function that returns `Diagnosis | None` tests for one cause, and returns None if the evidence doesn't show it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.flips import Flips, Paired
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.core.checks import CHECKS
from lora_parity.core.features import Config, Feature, features_of, scaling_steps, unties_embeddings
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause
from lora_parity_harness.protocol import BatchWay, Item

#: Returns the reference's scores with these keys of the adapter's config replaced, or None if they can't be had.
TrialScores = Callable[[dict[str, Any]], Asking[Side | None]]
#: What the left and the right side are called, unless they are given their labels.
ROLES = ("reference", "candidate")
#: The index of each side in a pair. Where a cause could fit either side, the right one is suspected first.
LEFT = 0
RIGHT = 1

#: The generation defaults that change greedy output, each with the value at which it does nothing.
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
#: An output must have this many tokens to count as one token said over and over.
LEAST_REPEATS = 3
#: A cause names at most this many stop tokens.
MOST_STOP_TOKENS = 3

_BATCH_WAYS: tuple[BatchWay, ...] = get_args(BatchWay)


@dataclass(frozen=True)
class Evidence:
    """Holds two sides and what the checks found between them."""

    comparison: Comparison
    findings: Mapping[str, Finding]
    #: Tries an altered adapter on the reference. It is None where the reference can't be asked for that.
    trial: TrialScores | None = None
    #: What a cause calls the left and the right side.
    names: tuple[str, str] = ROLES
    #: Those of the spec's adapters that have an update for lm_head. An engine may have had any of them loaded.
    adapters_on_head: Sequence[str] = ()

    @property
    def sides(self) -> tuple[Side, Side]:
        """Returns the left and the right side."""
        return self.comparison.left, self.comparison.right

    def agrees(self, check: str) -> bool:
        """Returns whether the check was made, and agrees."""
        return check in self.findings and self.findings[check].status == "agree"


def other_source(evidence: Evidence, kind: str) -> Diagnosis | None:
    """Returns a cause if the sides loaded different files. `kind` is `model` or `adapter`."""
    left, right = evidence.sides
    if left.sources.get(kind) == right.sources.get(kind):
        return None
    return coded_cause("other_source", source=kind)


def other_settings(evidence: Evidence) -> Diagnosis | None:
    """Returns a cause if the sides were run with different generation settings."""
    left = evidence.comparison.left.generation
    right = evidence.comparison.right.generation
    differences = []
    for name in {**left, **right}:
        if left.get(name) != right.get(name):
            differences.append(f"{name} is {right.get(name, 'unset')} against {left.get(name, 'unset')}")
    if not differences:
        return None
    return coded_cause("other_settings", settings=", ".join(differences))


def not_a_number(evidence: Evidence, check: str) -> Diagnosis | None:
    """Returns a cause if one of the check's records has a logprob that is not a finite number."""
    for index in (RIGHT, LEFT):
        side = evidence.sides[index]
        for record_name in CHECKS[check].records:
            if side.has(record_name) and any(map(_has_nan, side.items(record_name))):
                code = "overflow" if side.precision == "float16" else "nan"
                return coded_cause(code, side=evidence.names[index])
    return None


def _has_nan(item: Item) -> bool:
    """Returns whether one of the item's logprobs is not finite. An item of `batch` has them in its pairs of items."""
    if item.get("logprobs", []).count(None) > len(item.get("unscored", ())):
        return True
    for way in _BATCH_WAYS:
        for pair in item.get(way, ()):
            if any(map(_has_nan, pair)):
                return True
    return False


def distance_from_itself(side: Side) -> Distance:
    """Returns how far apart the side's two scores of the same ids are."""
    first, second = side.items("scored_twice")
    return Distance.between([first], [second])


def varies(evidence: Evidence, check: str) -> Diagnosis | None:
    """Returns a cause if a side lies about as far from itself as from the other side."""
    between_sides = evidence.findings[check].figures.get("mean_abs")
    for index in (RIGHT, LEFT):
        side = evidence.sides[index]
        from_itself = distance_from_itself(side).mean_abs if side.has("scored_twice") else 0
        if between_sides and from_itself >= between_sides / 2:
            return coded_cause("varies", side=evidence.names[index], mean=from_itself)
    return None


def repeated_token(evidence: Evidence) -> Diagnosis | None:
    """Returns a cause if in most cases one side says a single token over and over, and the other doesn't."""
    if not all(side.has("greedy") for side in evidence.sides):
        return None
    paired = evidence.comparison.paired("greedy")
    for index in (RIGHT, LEFT):
        count = 0
        for ids, other_ids in _ids_from(index, paired):
            if len(ids) >= LEAST_REPEATS and len(set(ids)) == 1 and len(set(other_ids)) > 1:
                count += 1
        if 2 * count > len(paired):
            return coded_cause("repeated_token", side=evidence.names[index], count=count, total=len(paired))
    return None


def other_stop_token(evidence: Evidence, faults: Sequence[Paired]) -> Diagnosis | None:
    """Returns a cause if in each of these cases the same side runs on where the other one has stopped."""
    if not faults:
        return None
    for index in (RIGHT, LEFT):
        outputs = _ids_from(index, faults)
        if all(runs_on(ids, other_ids) for ids, other_ids in outputs):
            stop_tokens = sorted({other_ids[-1] for _, other_ids in outputs if other_ids})
            return coded_cause("stop_token", side=evidence.names[index], stops=stop_tokens[:MOST_STOP_TOKENS])
    return None


def _ids_from(index: int, paired: Sequence[Paired]) -> list[tuple[list[int], list[int]]]:
    """Returns, for each case, the ids of the side with that index and then those of the other side."""
    if index == LEFT:
        return [(left["ids"], right["ids"]) for _, left, right in paired]
    return [(right["ids"], left["ids"]) for _, left, right in paired]


def runs_on(ids: list[int], other_ids: list[int]) -> bool:
    """Returns whether `ids` has all of `other_ids` at its start, and then more."""
    return len(other_ids) < len(ids) and ids[: len(other_ids)] == other_ids


def model_defaults(evidence: Evidence, side: int, idle: dict[str, Any], given: Iterable[str]) -> str:
    """Returns, as text, the generation defaults of a side's model that take effect.

    `idle` has the settings to look at, each with the value at which it does nothing. The spec overrides those `given`.
    """
    defaults = evidence.sides[side].loaded.get("generation_defaults", {})
    settings = []
    for name, idle_value in idle.items():
        if name not in given and defaults.get(name) not in (None, idle_value):
            settings.append(f"{name}={defaults[name]}")
    return ", ".join(settings)


def one_sided_default(evidence: Evidence, flips: Flips, given: Iterable[str]) -> Diagnosis | None:
    """Returns a cause if only one side ever passes over its likeliest token, and a model's default explains that."""
    if not flips.faults or flips.steered.count(True) != 1:
        return None
    index = flips.steered.index(True)
    defaults = model_defaults(evidence, index, STEERING, given)
    if not defaults:
        return None
    return coded_cause("generation_default", side=evidence.names[index], settings=defaults)


def tokenizer_classes(evidence: Evidence) -> dict[str, Any]:
    """Returns the fields of a cause that name both sides' tokenizer classes. There are none if the two are the same."""
    expected = str(evidence.comparison.left.loaded.get("tokenizer"))
    actual = str(evidence.comparison.right.loaded.get("tokenizer"))
    if actual == expected:
        return {}
    return {"actual": actual, "expected": expected}


def is_unlike_file(item: Item) -> bool:
    """Returns whether tokenizer.json could be asked directly, and gives other ids than the engine's tokenizer."""
    return item.get("file_ids") not in (None, item["ids"])


def effect_size(side: Side) -> float:
    """Returns how far the adapter moves the side's logprobs, on average."""
    return Distance.of(side.scores("adapter_scores"), side.scores("base_scores")).mean_abs


def reference_drops(comparison: Comparison) -> Diagnosis | None:
    """Returns a cause if the reference leaves some of the adapter's tensors out."""
    reference = comparison.left
    unused_keys = next((record.unused_keys for record in reference.records.values() if record.unused_keys), None)
    if not unused_keys:
        return None
    for problem in reference.adapter_problems:
        if problem.kind == "adapter_keys":
            return problem
    return coded_cause("reference_drops", count=len(unused_keys), key=unused_keys[0])


def feature_cause(
    how: Literal["ignored", "refused"], group: Sequence[Feature], config: Config, **fields: Any
) -> Diagnosis:
    """Returns the cause for an engine that ignores or refuses these features, with advice that fits all of them."""
    fields["features"] = [feature.name for feature in group]
    only_scaling = all(feature.factors for feature in group)
    if only_scaling:
        if len(group) == 1 and group[0].factors:
            fields["factors"] = group[0].factors(config)
        return coded_cause(f"scaling_{how}", **fields, **scaling_steps(config))
    if not all(feature.can_merge for feature in features_of(config)):
        return coded_cause(f"unmergeable_{how}", **fields)
    if unties_embeddings(config):
        fields["untie"] = "lm_head"
    return coded_cause(f"feature_{how}", **fields)
