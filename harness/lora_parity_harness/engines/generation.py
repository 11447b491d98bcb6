"""Translates generation settings from the names that transformers gives them into those of another engine."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from lora_parity_harness.engines.base import Refusal

#: Both serving engines know these under transformers' names.
SAMPLING_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p")}
#: These settings change nothing when one prompt is decoded without sampling.
IDLE_WITHOUT_SAMPLING = ("do_sample", *SAMPLING_NAMES, "bos_token_id", "pad_token_id")
#: These change nothing when there is no beam search either.
IDLE_WHEN_GREEDY = (*IDLE_WITHOUT_SAMPLING, "num_beams", "length_penalty", "early_stopping")


def uses_beams(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("num_beams", 1) > 1)


def translate(
    settings: Mapping[str, Any], names: Mapping[str, str], idle: Collection[str], engine: str
) -> dict[str, Any]:
    """Returns the settings under an engine's `names`. One that it lacks is refused, unless that is `idle`."""
    lacking = [name for name in settings if name not in names and name not in idle]
    if lacking:
        raise Refusal(f"{engine} has no equivalent of {', '.join(lacking)}")
    return {names[name]: value for name, value in settings.items() if name in names}


def sampling_settings(settings: Mapping[str, Any], names: Mapping[str, str], engine: str) -> dict[str, Any]:
    """Returns an engine's settings for drawing one token. `names` covers the settings that aren't about sampling."""
    if uses_beams(settings):
        raise Refusal(f"{engine} can't sample with beams")
    for_one_token = {**settings, "max_new_tokens": 1}
    translated = translate(for_one_token, {**names, **SAMPLING_NAMES}, IDLE_WHEN_GREEDY, engine)
    # transformers turns top-k off with 0, and the serving engines with -1.
    if translated.get("top_k") == 0:
        translated["top_k"] = -1
    return translated
