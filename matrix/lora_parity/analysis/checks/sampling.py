"""The `sampling` check: after the same ids, the user's settings must draw the same tokens equally often."""

from collections import Counter, defaultdict
from typing import Any

from lora_parity.analysis.causes.evidence import Evidence, model_defaults, other_settings
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.statistics import rounded, same_distribution
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import Draws, SampleRequest

#: With a p-value under this, the two sides draw from different distributions.
SIGNIFICANT = 0.001
#: Fewer draws than this at some place can't show that two sides agree.
LEAST_DRAWS = 256
#: The number of draws at each place, unless the spec sets it.
DEFAULT_SAMPLES = 512
#: The most draws in one input of the request. The engine shows its progress after each input.
DRAWS_PER_INPUT = 64
#: The generation defaults that change only sampling, each with the value at which it does nothing.
SAMPLING_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "typical_p": 1, "repetition_penalty": 1}


def questions(replay: Replay) -> Asking[None]:
    """Asks for many draws of the next token, at the places in the script where the reference was least sure."""
    total = replay.spec.file.samples or DEFAULT_SAMPLES
    sizes = [min(DRAWS_PER_INPUT, total - done) for done in range(0, total, DRAWS_PER_INPUT)]
    inputs = []
    for ids in replay.script.least_sure_prefixes():
        for part, size in enumerate(sizes):
            inputs.append(Draws(replay.script.chats.prompt(ids), size, part))
    yield from replay.ask("samples", SampleRequest(inputs, replay.adapter, _sampling_settings(replay)))


def _sampling_settings(replay: Replay) -> dict[str, Any]:
    """Returns the run's generation settings, in a form with which every engine can draw a single token."""
    settings = dict(replay.generation)
    entries = [entry for entry in (replay.spec.reference, *replay.spec.matrix) if entry]
    if not settings.get("do_sample") and any(entry.subject.generation.get("do_sample") for entry in entries):
        # Only the other side samples, and this one always takes its likeliest token.
        settings["top_k"] = 1
    if settings.get("temperature") == 0:
        settings["top_k"] = 1
        settings["temperature"] = 1.0
    if settings.get("min_new_tokens"):
        settings["min_new_tokens"] = 1
    return settings


def check(comparison: Comparison) -> Finding:
    """Returns whether the two sides' draws differ by more than chance and rounding explain."""
    left_counts = _counts_by_place(comparison.left)
    right_counts = _counts_by_place(comparison.right)
    tables = []
    for left, right in zip(left_counts, right_counts, strict=True):
        tables.append([(left[token], right[token]) for token in sorted(left | right)])
    p_value, distance = same_distribution(tables)

    draws = min(counts.total() for counts in left_counts + right_counts)
    left_distinct = sum(len(counts) for counts in left_counts)
    right_distinct = sum(len(counts) for counts in right_counts)
    figures = {
        "places": len(tables),
        "draws": draws,
        "p_value": rounded(p_value),
        "total_variation": rounded(distance),
        "reference_distinct_tokens": left_distinct,
        "distinct_tokens": right_distinct,
    }
    if p_value < SIGNIFICANT and _is_beyond_rounding(distance, comparison):
        fields: Fields = {"share": distance, "count": right_distinct, "total": left_distinct, "p_value": SIGNIFICANT}
        return coded_finding("differs", "other_draws", figures, **fields)
    if draws < LEAST_DRAWS and comparison.left is not comparison.right:
        return coded_finding("inconclusive", "too_few_draws", figures, count=draws, needed=LEAST_DRAWS)
    return Finding("agree", figures=figures)


def _counts_by_place(side: Side) -> list[Counter[int]]:
    """Returns how often the side drew each token, for each place in the script."""
    counts: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for item in side.items("samples"):
        place = tuple(item["ids"])
        counts[place].update(dict(item["counts"]))
    return list(counts.values())


def _is_beyond_rounding(total_variation: float, comparison: Comparison) -> bool:
    """Returns whether more of the probability has moved than rounding can move."""
    # Logprobs that are all off by x move at most about x / 2 of the probability.
    return comparison.in_float32 or total_variation > comparison.tolerance().mean_abs / 2


def cause(evidence: Evidence) -> Diagnosis | None:
    """Returns the setting or the default that makes the draws differ, if there is one."""
    return other_settings(evidence) or _model_default(evidence) or _engine_top_k(evidence)


def _model_default(evidence: Evidence) -> Diagnosis | None:
    """Returns the cause if the sides don't apply the same sampling defaults of the model's."""
    left_defaults = _applied_defaults(evidence, side=0)
    right_defaults = _applied_defaults(evidence, side=1)
    if left_defaults == right_defaults:
        return None
    left_name, right_name = evidence.names
    if right_defaults:
        return coded_cause("generation_default", side=right_name, settings=right_defaults)
    return coded_cause("generation_default", side=left_name, settings=left_defaults)


def _applied_defaults(evidence: Evidence, side: int) -> str:
    """Returns, as text, the model's sampling defaults that one side's engine applies. The left side is 0."""
    if not evidence.sides[side].engine.reads_sampling_defaults:
        return ""
    return model_defaults(evidence, side, SAMPLING_DEFAULTS, evidence.comparison.right.generation)


def _engine_top_k(evidence: Evidence) -> Diagnosis | None:
    """Returns the cause if the side that drew fewer distinct tokens is held to those by its engine's own `top_k`."""
    if "top_k" in evidence.comparison.right.generation:
        return None
    figures = evidence.findings["sampling"].figures
    distinct = figures["reference_distinct_tokens"], figures["distinct_tokens"]
    narrower = 1 if distinct[1] < distinct[0] else 0
    wider = 1 - narrower
    top_k = evidence.sides[narrower].engine.default_top_k
    if not top_k or top_k == evidence.sides[wider].engine.default_top_k:
        return None
    if distinct[narrower] > top_k * figures["places"]:
        return None
    return coded_cause("default_top_k", side=evidence.names[narrower], count=top_k)
