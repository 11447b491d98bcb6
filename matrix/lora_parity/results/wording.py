"""The tables of reasons and causes, in which each code has its English.

No program goes by this text. A part in square brackets is left out unless all of its fields are there.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from typing_extensions import Unpack

from lora_parity.results.mappings import Fields
from lora_parity.results.model import CheckStatus, Diagnosis, Finding

#: Stands where a field that the text needs has been left out.
LEFT_OUT = "the details are redacted"

_DISTANCE = "{scores} differ by {mean:.2g} on average and {largest:.2g} at most"
_NAN = "{scores} are NaN, infinite or missing at {count} positions"
_EFFECT = "it moves logprobs by {effect:.2g} on average, against {reference_effect:.2g}"
_CHANGED = "{count} of {total} answers change[ ({example})]"
_TASK = (
    _CHANGED
    + "[, and accuracy goes from {before:.1%} to {after:.1%} ({lost} lost, {gained} gained, p = {p_value:.2g})]"
)

REASONS = {
    "prompt_ids": "prompt ids differ in {count} of {total} cases[ ({example})]",
    "unlike_tokenizer_file": "prompt ids don't match the model's tokenizer.json",
    "decoded_text": "the same ids decode differently in {count} of {total} cases[ ({example})]",
    "logprobs": _DISTANCE,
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
    "answers": _CHANGED + "[: {longer} grow and {shorter} shrink]",
    "answers_unsure": _CHANGED + ", which rounding in half precision can also cause",
    "repeat_varies": "the same ids, scored twice, differ by {mean:.2g} on average, which is no more than rounding can",
    "other_draws": "other tokens are drawn: {share:.0%} of the probability moves, and {count} distinct tokens come up "
    "against {total} (p < {p_value})",
    "too_few_draws": "{count} draws are too few; `samples: {needed}` would do",
    "task": _TASK + "[; about {needed} cases would tell]",
    "task_even": _TASK + ": the answers are others, but no better or worse",
    "unmeasured": "{message}",
    "reference_unmeasured": "the reference has no answer[: {message}]"
    "[; here the adapter moves logprobs by {effect:.2g} on average]",
    "reference_incomplete": "the checks agree, but the reference doesn't apply the whole adapter",
    "adapter_unseen": "the checks agree, but none of them would have failed had the adapter been dropped",
    "no_lora_kernel": "the checks agree, but no LoRA kernel ran in Triton's interpreter, so none was tested",
    "bos_twice": "both sides start the prompt with BOS twice",
    "engine_ended": "the engine {outcome}[: {message}]",
    "other_cases": "they miss the reference on different cases",
    "other_distance": "they miss the reference by {before:.2g} and by {after:.2g}",
}


@dataclass(frozen=True)
class CauseType:
    text: str
    advice: str = ""
    #: What scripts go by, where several codes share that. Else it is the code.
    kind: str = ""


_SEND_IDS = "send token ids instead of text"
_ONE_TOKENIZER = (
    "use the transformers and tokenizers releases, and the tokenizer files, that the adapter was trained with"
)
_CLASSES = "[ ({actual} against {expected})]"
_LOADED = "the model is loaded in {actual} instead of {expected}"
_PROOF = "the reference scores the same without it"
_SUPPORTED = "use a release that supports it, or "
_MERGE = (
    "load the model in float32,[ give {untie} a copy of its weights and set tie_word_embeddings to false,]"
    " merge the adapter with peft's merge_and_unload(), and serve that"
)
_BAKE = (
    "give the adapter a plain scale:[ multiply lora_B by {alpha_factors}, then]"
    "[ multiply lora_B by {rank_factors}, then][ pad every lora_A and lora_B with zeros to rank {padded_rank}, then]"
    " set {config} in adapter_config.json"
)
_UNMERGEABLE = "use a release that supports it, or serve it with peft: merge_and_unload() may refuse this adapter"
_IDLE = "[, so nothing is applied by {sides}]"
_DEPENDS = "an answer of {side} depends on "
_STRAYS = "{count} of the adapter's {total} LoRA keys match no module, such as {key}" + _IDLE

CAUSES = {
    "bos_doubled": CauseType(
        "{side} starts with BOS[ (id {token})] twice",
        "tokenize text that a chat template made with add_special_tokens=False",
    ),
    "bos_missing": CauseType(
        "BOS[ (id {token})] is missing in {side}", f"set add_bos_token as it was in training, or {_SEND_IDS}"
    ),
    "bos_different": CauseType(
        "{side} starts with another token[ (id {other_token})] than BOS[ (id {token})]",
        "set bos_token and bos_token_id as they were in training",
    ),
    "template": CauseType(
        "the chat templates differ[: {example}]", "serve with the chat template that the adapter was trained with"
    ),
    "tokenizer": CauseType(
        "the tokenizers differ" + _CLASSES + "[, and the ids of {sides} don't match tokenizer.json]",
        f"{_ONE_TOKENIZER}, or {_SEND_IDS}",
    ),
    "unlike_tokenizer_file": CauseType(
        "the tokenizer that transformers builds is not the one in the model's files",
        f"{_ONE_TOKENIZER}, or load tokenizer.json with tokenizers and {_SEND_IDS}",
        kind="tokenizer",
    ),
    "decoded_spaces": CauseType(
        "the tokenizers decode white space differently",
        "set clean_up_tokenization_spaces alike on both sides",
        kind="tokenizer",
    ),
    "decoded_text": CauseType(f"the tokenizers decode differently{_CLASSES}", _ONE_TOKENIZER, kind="tokenizer"),
    "dtype": CauseType(_LOADED, "look at the log's warnings"),
    "default_dtype": CauseType(
        f"{_LOADED}, which is its default", "pass the dtype yourself instead of relying on the default", kind="dtype"
    ),
    "window": CauseType(
        "the error begins at position {position}, as with a sliding window",
        "compare sliding_window, rope_scaling and the size of prefill chunks on both sides",
        kind="position",
    ),
    "rope": CauseType(
        "the error grows with position, from {early:.2g} to {late:.2g}, as with other RoPE settings",
        "check that both releases apply the model's rope_theta and rope_scaling",
        kind="position",
    ),
    "nan": CauseType(
        "{side} computes NaN or infinity", "look for NaN in the weights, and try another attention backend"
    ),
    "overflow": CauseType(
        "{side} computes NaN or infinity", "use bfloat16 or float32, since float16 overflows", kind="nan"
    ),
    "repeated_token": CauseType(
        "{side} repeats one token in {count} of {total} cases", "try float32 or bfloat16, and another attention backend"
    ),
    "varies": CauseType(
        "{side} varies between runs[: the same ids, scored twice, differ by {mean:.2g} on average]",
        "call model.eval(), so that dropout is off; on a GPU, turn on the engine's deterministic mode",
    ),
    "adapter_ignored": CauseType(
        "{side} ignores the adapter",
        "check that requests name the adapter, and that the engine supports its target_modules",
    ),
    "peft_ignores_adapter": CauseType(
        "nothing of the adapter is applied by {sides}",
        "look at the adapter and not at the engine: `lora-parity explain` shows the warnings that peft gave",
        kind="adapter_ignored",
    ),
    "prompt_logprobs": CauseType(
        "in {side}, generation is right and scoring by prompt logprobs is wrong: at the {count} places where those are "
        "furthest off, the next token's logprobs agree to {largest:.2g}",
        "serve it as it is, but don't use this release's prompt logprobs, as evaluation harnesses and RL trainers do",
    ),
    "fused_experts": CauseType(
        "the adapter has all the experts' weights in one tensor, as peft saves them, and the engine must be told so",
        "start vLLM with enable_mixed_moe_lora_format=True and give the LoRARequest is_3d_lora_weight=True; in a spec, "
        "set enable_mixed_moe_lora_format to true in the entry's `options`",
        kind="feature_refused",
    ),
    "module_unsupported": CauseType(
        "{side} warns that it has no LoRA layer for this model's {key}, and leaves that part of the adapter out",
        "use another release, or merge the adapter with peft's merge_and_unload() and serve that",
        kind="feature_ignored",
    ),
    "module_disabled": CauseType(
        "{side} warns that it leaves out the adapter on {key}, as it does by default",
        "start vLLM with --enable-lora-embedding-modules, which rules out prompt logprobs for such an adapter",
        kind="feature_ignored",
    ),
    "not_invoked": CauseType(
        "the adapter acts only after its alora_invocation_tokens, so it does nothing to these cases in the reference",
        "use cases that have those tokens, with some text after them",
        kind="adapter_ignored",
    ),
    "targets_pattern": CauseType(
        "the engine takes target_modules only as a list, and the adapter has a pattern",
        "set {config} in adapter_config.json",
        kind="feature_refused",
    ),
    "reference_drops": CauseType(
        "the reference leaves out {count} of the adapter's tensors, such as {key}",
        "look at the adapter and not at the engine: its config must name every module that its file has",
    ),
    "adapter_unseen": CauseType(
        "the base model alone would have given the same answers, as far as the engine shows them",
        "add cases that the adapter answers differently, or let the engine give logprobs for the `adapter` check",
    ),
    "missing_partner": CauseType(
        "the engine joins q_proj, k_proj and v_proj into one module, and needs {key} in every layer that has q_proj",
        "give {key} a lora_A and a lora_B of zeros in those layers, and list it in target_modules and not in "
        "exclude_modules",
    ),
    "unmergeable_ignored": CauseType("{side} ignores {features}; " + _PROOF, _UNMERGEABLE, kind="feature_ignored"),
    "unmergeable_refused": CauseType("the engine doesn't support {features}", _UNMERGEABLE, kind="feature_refused"),
    "alpha_zero": CauseType(
        "lora_alpha is 0 in the adapter's config, which scales the whole adapter to nothing",
        "set lora_alpha in adapter_config.json to the value that it was trained with",
        kind="adapter_zero",
    ),
    "adapter_scaled": CauseType(
        "{side} scales the adapter by about {factor:g}[, {slips}]; the reference scores the same at that scale",
        "compare r, lora_alpha and any extra scale on both sides, and check that it isn't merged already",
    ),
    "scaling_ignored": CauseType(
        "{side} ignores {features}[, and so scales the adapter by {factors}]; " + _PROOF,
        _SUPPORTED + _BAKE,
        kind="adapter_scaled",
    ),
    "feature_ignored": CauseType("{side} ignores {features}; " + _PROOF, _SUPPORTED + _MERGE),
    "reference_ignores_feature": CauseType(
        "{side} ignores {features}: it scores the same without",
        "take a reference that supports it, such as a recent peft",
        kind="feature_ignored",
    ),
    "feature_refused": CauseType("the engine doesn't support {features}", _SUPPORTED + _MERGE),
    "scaling_refused": CauseType("the engine doesn't support {features}", _SUPPORTED + _BAKE, kind="feature_refused"),
    "stop_token": CauseType(
        "{side} runs on[ after id {stops},] where the other stops",
        "set eos_token_id or stop_token_ids[ to {stops}] on both sides",
    ),
    "generation_default": CauseType(
        "only {side} applies a default from the model's generation_config.json[: {settings}]",
        "set it yourself on both sides",
    ),
    "default_top_k": CauseType(
        "{side} draws fewer distinct tokens, as transformers' default top_k={count} makes it",
        "set top_k on both sides; 0 turns it off",
        kind="generation_default",
    ),
    "decoding": CauseType(
        "logprobs agree when the tokens are given and not while decoding, which points at the KV cache",
        "try without a quantised KV cache, and in eager mode",
    ),
    "beam_scoring": CauseType(
        "the two score beams differently[: {side} favours {favours} answers, as when only one side counts "
        "the prompt in the length penalty]",
        "set length_penalty to 0 on both sides, or decode greedily",
    ),
    "other_source": CauseType(
        "the two sides are given different {source}s", "give both the same {source}", kind="settings"
    ),
    "other_settings": CauseType(
        "the two sides have different settings[: {settings}]", "give both the same settings", kind="settings"
    ),
    "right_padding": CauseType(
        "{side} pads on the right, so shorter prompts are continued from a pad token",
        'set the tokenizer\'s padding_side to "left" for generation',
    ),
    "batch_together": CauseType(
        _DEPENDS + "the batch", "check the attention mask and position ids of padded prompts", kind="batch"
    ),
    "batch_crowded": CauseType(
        _DEPENDS + "the batch under load", "lower the number of requests that run at once", kind="batch"
    ),
    "batch_mixed": CauseType(
        _DEPENDS + "the other adapters in the batch",
        "give the engine a slot for every adapter, or serve one alone",
        kind="batch",
    ),
    "batch_cached": CauseType(_DEPENDS + "the prefix cache", "turn prefix caching off", kind="batch"),
    "batch_reloaded": CauseType(
        _DEPENDS + "the weights that its name had before",
        "give each version of an adapter a new name and id",
        kind="batch",
    ),
    "adapter_empty": CauseType(
        "the adapter's {file} holds no weights",
        "save it again; under DeepSpeed ZeRO-3 or FSDP, gather the weights first",
    ),
    "adapter_unreadable": CauseType(
        "the adapter's {file} can't be read[ ({message})]",
        "copy it again; from git, it may be only an LFS pointer",
        kind="adapter_empty",
    ),
    "adapter_zero": CauseType(
        "every lora_B of the adapter is zero, as before training, so it does nothing",
        "check that the trained weights were saved, and that they received gradients",
    ),
    "adapter_nan": CauseType(
        "{count} of the adapter's tensors hold NaN or infinity, such as {key}",
        "take a checkpoint from before training diverged",
    ),
    "foreign_keys": CauseType(
        "none of the adapter's keys is one that peft saves for LoRA, such as {key}" + _IDLE,
        "save it with save_pretrained(), not from state_dict()",
        kind="adapter_keys",
    ),
    "stray_keys": CauseType(_STRAYS, "check the spec's `model`", kind="adapter_keys"),
    "misnamed_keys": CauseType(
        "{count} of the adapter's {total} LoRA keys start with `{actual}`, where the model needs `{expected}`" + _IDLE,
        "replace `{actual}` at the start of the keys with `{expected}`",
        kind="adapter_keys",
    ),
    "adapter_shapes": CauseType(
        "{count} of the adapter's tensors have the wrong shape: {key} is {shape}, for a layer of {layer_shape} and "
        "r={rank}",
        "check the spec's `model`, and the adapter's `r`",
    ),
    "another_model": CauseType("the adapter was trained on {expected}, not on {actual}", "check the spec's `model`"),
    "near_tie": CauseType("rounding decides between two almost equally likely tokens, which is harmless"),
    "too_few": CauseType("there is too little to judge by", "add cases, or compare in float32"),
    "half_precision": CauseType("half precision hides whether this is rounding", "compare in float32"),
    "out_of_memory": CauseType(
        "the run needs more memory than it had, which says nothing about its answers",
        "use half precision, more GPUs through tensor_parallel, or shorter cases and `stress: short`",
    ),
    "follows": CauseType("it follows from `{check}`"),
    "unknown": CauseType("the evidence fits no known cause", "read `lora-parity explain`, and bisect the engine"),
}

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
}
_SLIPS = {
    "rslora": "as if use_rslora were set",
    "no_scale": "as if lora_alpha / r were left out",
    "scale_twice": "as if lora_alpha / r were applied twice",
    "adapter_twice": "as if the adapter were applied twice",
}


def _each_factor(factors: dict[str, float]) -> str:
    overlap = " (the first that matches counts)" if len(factors) > 1 and "." in "".join(factors) else ""
    return " and by ".join(f"{factor:.7g} in {module}" for module, factor in factors.items()) + overlap


#: The fields that don't stand in a text as they are.
_PHRASES: dict[str, Callable[[Any], str]] = {
    "side": lambda side: _SIDES.get(side, side),
    "sides": lambda sides: " and ".join(_SIDES.get(side, side) for side in sides),
    "scores": lambda scores: _SCORES.get(scores, "logprobs"),
    "way": lambda way: _WAYS.get(way, way),
    "slips": lambda slips: " or ".join(_SLIPS.get(slip, slip) for slip in slips),
    "features": " and ".join,
    "factors": lambda factors: ", ".join(
        f"about {factor:.2g}{module and f' in {module}'}" for module, factor in list(factors.items())[:3]
    ),
    "alpha_factors": _each_factor,
    "rank_factors": _each_factor,
    "config": lambda changes: ", ".join(f'"{key}": {json.dumps(value)}' for key, value in changes.items()),
    "stops": lambda stops: ", ".join(map(str, stops)),
}


def _worded(template: str, fields: Mapping[str, Any]) -> str:
    values = {name: _PHRASES[name](value) if name in _PHRASES else value for name, value in fields.items()}
    text = ""
    for at, part in enumerate(re.split(r"[][]", template)):
        try:
            text += part.format_map(values)
        except KeyError:
            if at % 2 == 0:
                return LEFT_OUT
    return text


def reason_text(code: str, fields: Mapping[str, Any]) -> str:
    return _worded("[on the stress case {stress_case}, ][{way}, ]" + REASONS[code], fields)


def coded_finding(
    status: CheckStatus, code: str, figures: dict[str, Any] | None = None, /, **fields: Unpack[Fields]
) -> Finding:
    return Finding(status, reason_text(code, fields), figures or {}, code=code, fields=dict(fields))


def coded_cause(code: str, /, **fields: Unpack[Fields]) -> Diagnosis:
    row = CAUSES[code]
    texts = _worded(row.text, fields), _worded(row.advice, fields)
    return Diagnosis(row.kind or code, *texts, code=code, fields=dict(fields))
