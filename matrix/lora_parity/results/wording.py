"""The table of reasons, and how a reason or a cause is worded from its code and fields.

No program goes by this text. A template names fields in braces, as for `str.format`. A part of it in square brackets is
left out unless all of its fields are there.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from lora_parity.core.text import counted, some
from lora_parity.results.causes import CAUSES
from lora_parity.results.findings import CheckStatus, Diagnosis, Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.swap_causes import ADVISED_WAYS, SWAP_WAYS
from lora_parity_harness.images.prompts import ReadImage

#: This stands for a whole text if a field that the text needs has been left out.
LEFT_OUT = "the details are redacted"
#: A text names at most this many modules, and this many of their scales.
MOST_MODULES = 7
MOST_SCALES = 3

#: Every reason starts with this, and every cause's advice ends with that.
_REASON_START = "[on the stress case {stress_case}, ][{way}, ]"
_ADVICE_END = "[; or run `{command}`]"

_DISTANCE = "{scores} differ by {mean:.2g} on average and {largest:.2g} at most"
_NAN = "{scores} are NaN, infinite or missing at {count} positions"
_EFFECT = "it moves logprobs by {effect:.2g} on average, against {reference_effect:.2g}"
_CHANGED = "{count} of {total} answers change[ ({example})]"
_TASK = (
    _CHANGED
    + "[, and accuracy goes from {before:.1%} to {after:.1%} ({lost} lost, {gained} gained, p = {p_value:.2g})]"
)

#: The template of each reason, by its code.
REASONS = {
    "prompt_ids": "prompt ids differ in {count} of {total} cases[ ({example})]",
    "unlike_tokenizer_file": "prompt ids don't match the model's tokenizer.json",
    "decoded_text": "the same ids decode differently in {count} of {total} cases[ ({example})]",
    "image_tokens": "images are prepared differently in {count} of {total} cases ({actual} for {expected})",
    "image_effect": "another image moves the next token's logprobs by {effect:.2g}, against {reference_effect:.2g}",
    "image_idle": "another image changes nothing, even in the reference",
    "tower_unseen": "the checks agree, but none would have failed had the adapter's part for images been dropped",
    "logprobs": _DISTANCE,
    "cost_unknown": _DISTANCE + ", and the reference can't show how much of that quantising explains",
    "nan": _NAN,
    "dtype": "the model is loaded in {actual} instead of {expected}" + f"[; {_DISTANCE}][; {_NAN}]",
    "no_tokens": "there is no token to compare",
    "too_few_tokens": "{count} distinct tokens are too few in half precision; {needed} would do",
    "no_effect": f"the adapter has no effect: {_EFFECT}",
    "no_effect_in_reference": f"the adapter has an effect: {_EFFECT}",
    "no_effect_anywhere": "the adapter has no effect, even in the reference",
    "weak_adapter": "the adapter's whole effect, {effect:.2g}, is within this dtype's tolerance, "
    "so a wrong scale would not show",
    "slope": "the adapter has {slope:.2f} times its effect ({low:.2f} to {high:.2f})",
    "slope_unsure": "the adapter has {low:.2f} to {high:.2f} times its effect, which doesn't rule out a wrong scale: "
    "{count} distinct tokens are too few, and about {needed} would do",
    "retained_unsure": "{low:.0%} to {high:.0%} of the adapter's effect is retained, "
    "which doesn't rule out a wrong scale",
    "answers": _CHANGED + "[: {longer} grow and {shorter} shrink]",
    "answers_unsure": _CHANGED + ", which rounding in half precision can also cause",
    "repeat_varies": "the same ids, scored twice, differ by {mean:.2g} on average, which is no more than rounding can",
    "swapped": "logprobs are up to {after:.2g} from those of the new weights, and {before:.2g} from those of the old",
    "swap_unseen": "the answers pass for those of the new weights, but a stale one might have passed too",
    "other_draws": "other tokens are drawn: {share:.0%} of the probability moves, and {count} distinct tokens come up "
    "against {total} (p < {p_value})",
    "too_few_draws": "{count} draws are too few; `samples: {needed}` would do",
    "task": _TASK + "[; about {needed} cases would tell]",
    "task_even": _TASK + ": the answers are others, but no better or worse",
    "unmeasured": "{message}",
    "reference_unmeasured": "the reference has no answer[: {message}]"
    "[; here the adapter moves logprobs by {effect:.2g} on average]",
    "reference_incomplete": "the checks agree, but the reference doesn't apply the whole adapter",
    "adapter_incomplete": "the checks agree, but both sides lack a part of what was trained",
    "not_as_trained": "the checks agree, but on another model than the adapter was trained on",
    "unseen_in_cases": "the checks agree, but the files show a difference that these cases can't",
    "adapter_unseen": "the checks agree, but none of them would have failed had the adapter been dropped",
    "no_lora_kernel": "the checks agree, but no LoRA kernel ran in Triton's interpreter, so none was tested",
    "bos_twice": "both sides start the prompt with BOS twice",
    "engine_ended": "the engine {outcome}[: {message}]",
    "other_cases": "they miss the reference on different cases",
    "other_distance": "they miss the reference by {before:.2g} and by {after:.2g}",
}

# These tables give the words for the values of the fields `side`, `scores`, `way` and `slips`.
_SIDES = {"reference": "the reference", "candidate": "this run"}
_SCORES = {
    "base": "the base model's logprobs",
    "adapter": "logprobs with the adapter",
    "effect": "the adapter's effects",
    "decoding": "logprobs while decoding",
}
_WAYS = {
    "repeated": "sent a second time",
    "together": "in one batch",
    "crowded": "among many other requests",
    "mixed": "among requests for other adapters",
    "cached": "from a cached prefix",
    "reloaded": "after the adapter's name was loaded with other weights first",
    "unadapted": "for the base model among requests for adapters",
    **{way: f"after {what_is_done}" for way, what_is_done in SWAP_WAYS.items()},
}
_SLIPS = {
    "rslora": "as if use_rslora were set",
    "no_scale": "as if lora_alpha / r were left out",
    "scale_twice": "as if lora_alpha / r were applied twice",
    "adapter_twice": "as if the adapter were applied twice",
}


def _side_phrase(side: str) -> str:
    return _SIDES.get(side, side)


def _modules_phrase(modules: list[str]) -> str:
    return some(modules or ["nothing"], MOST_MODULES)


def _scales_phrase(factors: dict[str, float]) -> str:
    """Returns rough words for the factors by which modules are scaled. A factor may have no module's name."""
    phrases = []
    for module, factor in list(factors.items())[:MOST_SCALES]:
        phrase = f"about {factor:.2g}"
        if module:
            phrase += f" in {module}"
        phrases.append(phrase)
    return ", ".join(phrases)


def _multipliers_phrase(factors: dict[str, float]) -> str:
    """Returns exact words for the factors by which the user is to multiply the weights of modules."""
    phrase = " and by ".join(f"{factor:.7g} in {module}" for module, factor in factors.items())
    names_may_overlap = len(factors) > 1 and any("." in module for module in factors)
    if names_may_overlap:
        phrase += " (the first that matches counts)"
    return phrase


def _config_phrase(changes: dict[str, Any]) -> str:
    return ", ".join(f'"{key}": {json.dumps(value)}' for key, value in changes.items())


#: For each field that doesn't stand in a text as it is, the function that puts its value into words.
_PHRASES: dict[str, Callable[[Any], str]] = {
    "side": _side_phrase,
    "sides": lambda sides: " and ".join(_side_phrase(side) for side in sides),
    "scores": lambda scores: _SCORES.get(scores, "logprobs"),
    "way": lambda way: _WAYS.get(way, way),
    "safe_way": lambda way: ADVISED_WAYS.get(way, way),
    "slips": lambda slips: " or ".join(_SLIPS.get(slip, slip) for slip in slips),
    "features": " and ".join,
    "factors": _scales_phrase,
    "alpha_factors": _multipliers_phrase,
    "rank_factors": _multipliers_phrase,
    "config": _config_phrase,
    "stops": lambda stops: ", ".join(str(token) for token in stops),
    "applied": _modules_phrase,
    "ignored": _modules_phrase,
    "wrong": _modules_phrase,
}


def _filled_in(template: str, fields: Mapping[str, Any]) -> str:
    """Returns a template with its fields filled in, or `LEFT_OUT` if one outside square brackets is missing."""
    values = dict(fields)
    for name, value in fields.items():
        if name in _PHRASES:
            values[name] = _PHRASES[name](value)
    text = ""
    # Brackets don't nest, so every second part is inside a pair of them.
    for index, part in enumerate(re.split(r"[][]", template)):
        is_optional = index % 2 == 1
        try:
            text += part.format_map(values)
        except KeyError:
            if not is_optional:
                return LEFT_OUT
    return text


def images_text(images: Sequence[ReadImage]) -> str:
    """Returns words such as `88 tokens at 308x224` for what an engine has made of each of a case's images."""
    phrases = []
    for image in images:
        phrase = counted(image["tokens"], "token")
        if size := image["size"]:
            phrase += f" at {size[0]}x{size[1]}"
        phrases.append(phrase)
    return " and ".join(phrases) or "no image"


def reason_text(code: str, fields: Mapping[str, Any]) -> str:
    """Returns the words for a code of `REASONS` with these fields."""
    return _filled_in(_REASON_START + REASONS[code], fields)


def coded_finding(
    status: CheckStatus, code: str, figures: dict[str, Any] | None = None, /, **fields: Unpack[Fields]
) -> Finding:
    """Returns a finding whose reason is worded from a code of `REASONS` and these fields."""
    return Finding(status, reason_text(code, fields), figures or {}, code=code, fields=dict(fields))


def coded_cause(code: str, /, **fields: Unpack[Fields]) -> Diagnosis:
    """Returns a cause whose text and advice are worded from a code of `CAUSES` and these fields."""
    cause_type = CAUSES[code]
    text = _filled_in(cause_type.text, fields)
    advice = _filled_in(cause_type.advice + _ADVICE_END, fields)
    return Diagnosis(cause_type.kind or code, text, advice, code=code, fields=dict(fields))
