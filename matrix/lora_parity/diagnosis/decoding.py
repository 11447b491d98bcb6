"""Why other tokens are chosen, although the scores behind them agree."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from lora_parity.checks.flips import Flips
from lora_parity.checks.logprobs import Paired
from lora_parity.diagnosis.evidence import Evidence, other_settings
from lora_parity.diagnosis.scoring import broken, varies
from lora_parity.results.values import Diagnosis

#: Generation defaults that change greedy output, and those that change only sampling, each with its idle value.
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
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "typical_p": 1, "repetition_penalty": 1}
LEAST_REPEATS = 3
TRANSFORMERS_TOP_K = 50


def of_greedy(evidence: Evidence) -> Diagnosis | None:
    flips = _flips(evidence, "greedy")
    found = (
        broken(evidence, "greedy")
        or stuck(evidence)
        or _stop(evidence, flips.faults)
        or _steered(evidence, flips, ["max_new_tokens"])
        or varies(evidence, "greedy")
    )
    scored = evidence.agrees("adapter") or ("adapter" not in evidence.findings and evidence.agrees("base"))
    if found or not scored or not flips.distance().exceeds(evidence.comparison.tolerance()):
        return found
    text = "logprobs agree when the tokens are given and not while decoding, which points at the KV cache"
    return Diagnosis("decoding", text, "try without a quantised KV cache, and in eager mode")


def of_generation(evidence: Evidence) -> Diagnosis | None:
    flips = _flips(evidence, "generation")
    if found := other_settings(evidence):
        return found
    if evidence.comparison.right.generation.get("num_beams", 1) > 1:
        return _beams(evidence, flips)
    return _stop(evidence, flips.faults) or _steered(evidence, flips, evidence.comparison.right.generation)


def _flips(evidence: Evidence, record: str) -> Flips:
    return evidence.comparison.flips(evidence.comparison.paired(record))


def stuck(evidence: Evidence) -> Diagnosis | None:
    """If in most cases one side says a single token over and over, and the other doesn't."""
    if not all(side.has("greedy") for side in evidence.sides):
        return None
    pairs = [(a["ids"], b["ids"]) for _, a, b in evidence.comparison.paired("greedy")]
    for side in (1, 0):
        repeating = [
            p for p in pairs if len(p[side]) >= LEAST_REPEATS and len(set(p[side])) == 1 < len(set(p[1 - side]))
        ]
        if 2 * len(repeating) > len(pairs):
            text = f"{evidence.names[side]} repeats one token in {len(repeating)} of {len(pairs)} cases"
            return Diagnosis("repeated_token", text, "try float32 or bfloat16, and another attention backend")
    return None


def _stop(evidence: Evidence, faults: Sequence[Paired]) -> Diagnosis | None:
    for side in (1, 0) if faults else ():
        outputs = [(b["ids"], a["ids"]) if side else (a["ids"], b["ids"]) for _, a, b in faults]
        if all(len(short) < len(long) and long[: len(short)] == short for long, short in outputs):
            stops = sorted({short[-1] for _, short in outputs if short})
            text = f"{evidence.names[side]} runs on after id {', '.join(map(str, stops[:3]))}, where the other stops"
            return Diagnosis("stop_token", text, f"set eos_token_id or stop_token_ids to {stops[:3]} on both sides")
    return None


def _defaults(evidence: Evidence, side: int, idle: dict[str, Any], given: Iterable[str]) -> str:
    """Those of the model's own that are not idle, and that the spec doesn't override."""
    defaults = evidence.sides[side].loaded.get("generation_defaults", {})
    names = [name for name in idle if name not in given and defaults.get(name) not in (None, idle[name])]
    return ", ".join(f"{name}={defaults[name]}" for name in names)


def _steered(evidence: Evidence, flips: Flips, given: Iterable[str]) -> Diagnosis | None:
    """If only one side ever passes over its own likeliest token."""
    if not flips.faults or flips.steered.count(True) != 1:
        return None
    side = flips.steered.index(True)
    if not (defaults := _defaults(evidence, side, STEERING, given)):
        return None
    text = f"only {evidence.names[side]} applies {defaults} from the model's generation_config.json"
    return Diagnosis("generation_default", text, "set it yourself on both sides")


def _beams(evidence: Evidence, flips: Flips) -> Diagnosis:
    longer, shorter = flips.lengths()
    text = "the two score beams differently"
    if max(longer, shorter) > 3 * min(longer, shorter):
        text += f": {evidence.names[1]} favours {'longer' if longer > shorter else 'shorter'} answers"
        text += ", as when only one side counts the prompt in the length penalty"
    return Diagnosis("beam_scoring", text, "set length_penalty to 0 on both sides, or decode greedily")


def of_sampling(evidence: Evidence) -> Diagnosis | None:
    if found := other_settings(evidence):
        return found
    given, figures = evidence.comparison.right.generation, evidence.findings["sampling"].figures
    engines = [side.engine for side in evidence.sides]
    defaults = [_defaults(evidence, side, SAMPLING, given) for side in (0, 1)]
    # The engines' offline classes don't read sampling settings from the model.
    applied = [
        found if engine not in ("vllm", "sglang") else "" for found, engine in zip(defaults, engines, strict=True)
    ]
    if applied[0] != applied[1]:
        side = int(bool(applied[1]))
        text = f"only {evidence.names[side]} applies {applied[side]} from the model's generation_config.json"
        return Diagnosis("generation_default", text, "set it yourself on both sides")
    kinds = figures["reference_distinct_tokens"], figures["distinct_tokens"]
    narrower = int(kinds[1] < kinds[0])
    capped = kinds[narrower] <= TRANSFORMERS_TOP_K * figures["places"]
    if "top_k" not in given and engines[narrower] == "hf" != engines[1 - narrower] and capped:
        text = f"{evidence.names[narrower]} draws fewer distinct tokens, as transformers' default top_k=50 makes it"
        return Diagnosis("generation_default", text, "set top_k on both sides; 0 turns it off")
    return None
