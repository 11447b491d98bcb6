"""`sampling`: after the same ids, the user's settings must draw the same tokens equally often."""

from collections import Counter, defaultdict

from lora_parity.analysis.causes.evidence import Evidence, model_defaults, other_settings
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.statistics import rounded, same_distribution
from lora_parity.results.mappings import Fields
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import (
    Draws,
    Prompt,
    SampleRequest,
)

SIGNIFICANT = 0.001
LEAST_DRAWS = 256


DEFAULT_SAMPLES = 512
#: Draws to an input. The engine shows its progress after each.
DRAWS = 64
#: Generation defaults that change only sampling, each with its idle value.
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "typical_p": 1, "repetition_penalty": 1}


def questions(replay: Replay) -> Asking[None]:
    spec, settings = replay.spec, replay.generation
    sides = filter(None, [spec.reference, *spec.matrix])
    if not settings.get("do_sample") and any(side.subject.generation.get("do_sample") for side in sides):
        # Only the other side samples.
        settings = settings | {"top_k": 1}
    if settings.get("temperature") == 0:
        settings = settings | {"top_k": 1, "temperature": 1.0}
    if settings.get("min_new_tokens"):
        settings = settings | {"min_new_tokens": 1}
    total = spec.file.samples or DEFAULT_SAMPLES
    draws = [min(DRAWS, total - done) for done in range(0, total, DRAWS)]
    inputs = [Draws(Prompt(ids), n, at) for ids in replay.script.least_sure() for at, n in enumerate(draws)]
    yield from replay.ask("samples", SampleRequest(inputs, replay.adapter, settings))


def counts(side: Side) -> list[Counter[int]]:
    """For each place in the script."""
    found: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for item in side.items("samples"):
        found[tuple(item["ids"])].update(dict(item["counts"]))
    return list(found.values())


def check(comparison: Comparison) -> Finding:
    places = list(zip(counts(comparison.left), counts(comparison.right), strict=True))
    p_value, distance = same_distribution([[(a[token], b[token]) for token in sorted(a | b)] for a, b in places])
    draws = min(counter.total() for place in places for counter in place)
    kinds = [sum(len(place[side]) for place in places) for side in (0, 1)]
    figures = {
        "places": len(places),
        "draws": draws,
        "p_value": rounded(p_value),
        "total_variation": rounded(distance),
        "reference_distinct_tokens": kinds[0],
        "distinct_tokens": kinds[1],
    }
    # Logprobs that are all off by x move at most about x / 2 of the probability.
    if p_value < SIGNIFICANT and (comparison.in_float32 or distance > comparison.tolerance().mean_abs / 2):
        fields: Fields = {"share": distance, "count": kinds[1], "total": kinds[0], "p_value": SIGNIFICANT}
        return coded_finding("differs", "other_draws", figures, **fields)
    if draws < LEAST_DRAWS and comparison.left is not comparison.right:
        return coded_finding("inconclusive", "too_few_draws", figures, count=draws, needed=LEAST_DRAWS)
    return Finding("agree", figures=figures)


def cause(evidence: Evidence) -> Diagnosis | None:
    if found := other_settings(evidence):
        return found
    given, figures = evidence.comparison.right.generation, evidence.findings["sampling"].figures
    engines = [side.engine for side in evidence.sides]
    applied = [model_defaults(evidence, at, SAMPLING, given) * engines[at].reads_sampling_defaults for at in (0, 1)]
    if applied[0] != applied[1]:
        side = int(bool(applied[1]))
        return coded_cause("generation_default", side=evidence.names[side], settings=applied[side])
    kinds = figures["reference_distinct_tokens"], figures["distinct_tokens"]
    narrower = int(kinds[1] < kinds[0])
    top_k = engines[narrower].default_top_k
    only_there = "top_k" not in given and top_k != engines[1 - narrower].default_top_k
    if top_k and only_there and kinds[narrower] <= top_k * figures["places"]:
        return coded_cause("default_top_k", side=evidence.names[narrower], count=top_k)
    return None
