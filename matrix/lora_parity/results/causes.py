"""The table of the causes that a finding can have. `results.wording` fills in its templates, and explains them."""

from lora_parity.results.cause_type import CauseType
from lora_parity.results.file_causes import FILE_CAUSES
from lora_parity.results.gguf_causes import GGUF_CAUSES
from lora_parity.results.image_causes import IMAGE_CAUSES
from lora_parity.results.quantised_causes import QUANTISED_CAUSES
from lora_parity.results.server_causes import SERVER_CAUSES
from lora_parity.results.swap_causes import SWAP_CAUSES

# Several causes share these pieces of text, and these lists of repairs.
_NEIGHBOURS = "{side} answers a request that names no adapter with the adapter of another request in its batch"
_APART = "send requests for the base model to a server that has no adapter"
_SEND_IDS = "send token ids instead of text"
_ONE_TOKENIZER = (
    "use the transformers and tokenizers releases, and the tokenizer files, that the adapter was trained with"
)
_TOKENIZER_CLASSES = "[ ({actual} against {expected})]"
_OTHER_DTYPE = "the model is loaded in {actual} instead of {expected}"
_SAME_WITHOUT_IT = "the reference scores the same without it"
_OTHER_RELEASE_OR = "use a release that supports it, or "
_MERGE_AND_SERVE = (
    "load the model in float32,[ give {untie} a copy of its weights and set tie_word_embeddings to false,]"
    " merge the adapter with peft's merge_and_unload(), and serve that"
)
_MAKE_SCALE_PLAIN = (
    "give the adapter a plain scale:[ multiply lora_B by {alpha_factors}, then]"
    "[ multiply lora_B by {rank_factors}, then][ pad every lora_A and lora_B with zeros to rank {padded_rank}, then]"
    " set {config} in adapter_config.json"
)
_OTHER_RELEASE_OR_PEFT = (
    "use a release that supports it, or serve it with peft: merge_and_unload() may refuse this adapter"
)
_ANSWER_DEPENDS_ON = "an answer of {side} depends on "
_SCALE_REPAIRS = ("rslora", "alpha_pattern", "rank_pattern")
_FEATURE_REPAIRS = ("pissa", "olora", "experts", "merge")
_MERGE_ONCE = (
    "merge the adapter into the original model once, with peft's merge_and_unload() and the adapter's own config"
)
_OTHER_RELEASE_OR_MERGE = "use another release, or merge the adapter with peft's merge_and_unload() and serve that"


def _export_cause(text: str, advice: str, kind: str = "") -> CauseType:
    """Returns a cause that lies in a merged export, and that merging anew mends."""
    return CauseType(text, advice, kind, mended_by=("merge",))


#: Each cause, by its code.
CAUSES = {
    **SERVER_CAUSES,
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
        "the tokenizers differ" + _TOKENIZER_CLASSES + "[, and the ids of {sides} don't match tokenizer.json]",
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
    "decoded_text": CauseType(
        f"the tokenizers decode differently{_TOKENIZER_CLASSES}", _ONE_TOKENIZER, kind="tokenizer"
    ),
    "dtype": CauseType(_OTHER_DTYPE, "look at the log's warnings"),
    "default_dtype": CauseType(
        f"{_OTHER_DTYPE}, which is its default",
        "pass the dtype yourself instead of relying on the default",
        kind="dtype",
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
        mended_by=("experts",),
    ),
    "module_unsupported": CauseType(
        "{side} warns that it has no LoRA layer for this model's {key}, and leaves that part of the adapter out",
        _OTHER_RELEASE_OR_MERGE,
        kind="feature_ignored",
        mended_by=("merge",),
    ),
    "module_disabled": CauseType(
        "{side} warns that it leaves out the adapter on {key}, as it does by default",
        "start vLLM with --enable-lora-embedding-modules, which rules out prompt logprobs for such an adapter",
        kind="feature_ignored",
        mended_by=("merge",),
    ),
    "modules_ignored": CauseType(
        "{side} ignores {ignored}[, gets {wrong} wrong][, and applies {applied}]",
        _OTHER_RELEASE_OR_MERGE,
        mended_by=("experts", "merge"),
    ),
    "modules_wrong": CauseType(
        "{side} gets {wrong} wrong, and applies {applied}", _OTHER_RELEASE_OR_MERGE, mended_by=("merge",)
    ),
    "config_key": CauseType(
        "this release of peft doesn't know the key {key} in the adapter's config",
        "use a newer peft",
        kind="feature_refused",
        mended_by=("config_keys",),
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
        mended_by=("targets",),
    ),
    "architecture_refused": CauseType(
        "the engine has no LoRA for the architecture {key}",
        _OTHER_RELEASE_OR_MERGE,
        kind="feature_refused",
        mended_by=("merge",),
    ),
    "modules_refused": CauseType(
        "the engine has no LoRA layer for this model's {ignored}",
        _OTHER_RELEASE_OR_MERGE,
        kind="feature_refused",
        mended_by=("merge",),
    ),
    "targets_renamed": CauseType(
        "the engine reads the experts' weights for {ignored}, but knows them by other names in target_modules",
        "serve a copy with {config} in adapter_config.json, and keep the original for peft",
        kind="feature_refused",
        mended_by=("merge",),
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
        mended_by=("partners",),
    ),
    "unmergeable_ignored": CauseType(
        "{side} ignores {features}; " + _SAME_WITHOUT_IT, _OTHER_RELEASE_OR_PEFT, kind="feature_ignored"
    ),
    "unmergeable_refused": CauseType(
        "the engine doesn't support {features}", _OTHER_RELEASE_OR_PEFT, kind="feature_refused"
    ),
    "adapter_scaled": CauseType(
        "{side} scales the adapter by about {factor:g}[, {slips}]; the reference scores the same at that scale",
        "compare r, lora_alpha and any extra scale on both sides, and check that it isn't merged already",
    ),
    "scaling_ignored": CauseType(
        "{side} ignores {features}[, and so scales the adapter by {factors}]; " + _SAME_WITHOUT_IT,
        _OTHER_RELEASE_OR + _MAKE_SCALE_PLAIN,
        kind="adapter_scaled",
        mended_by=(*_SCALE_REPAIRS, "merge"),
    ),
    "feature_ignored": CauseType(
        "{side} ignores {features}; " + _SAME_WITHOUT_IT,
        _OTHER_RELEASE_OR + _MERGE_AND_SERVE,
        mended_by=_FEATURE_REPAIRS,
    ),
    "reference_ignores_feature": CauseType(
        "{side} ignores {features}: it scores the same without",
        "take a reference that supports it, such as a recent peft",
        kind="feature_ignored",
    ),
    "feature_refused": CauseType(
        "the engine doesn't support {features}", _OTHER_RELEASE_OR + _MERGE_AND_SERVE, mended_by=_FEATURE_REPAIRS
    ),
    "scaling_refused": CauseType(
        "the engine doesn't support {features}",
        _OTHER_RELEASE_OR + _MAKE_SCALE_PLAIN,
        kind="feature_refused",
        mended_by=(*_SCALE_REPAIRS, "merge"),
    ),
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
        _ANSWER_DEPENDS_ON + "the batch", "check the attention mask and position ids of padded prompts", kind="batch"
    ),
    "batch_crowded": CauseType(
        _ANSWER_DEPENDS_ON + "the batch under load", "lower the number of requests that run at once", kind="batch"
    ),
    "batch_mixed": CauseType(
        _ANSWER_DEPENDS_ON + "the other adapters in the batch",
        "give the engine a slot for every adapter, or serve one alone",
        kind="batch",
    ),
    "batch_unadapted": CauseType(
        "the answer of {side} to a request with no adapter depends on the adapters in its batch", _APART, kind="batch"
    ),
    "neighbours_adapter": CauseType(_NEIGHBOURS, _APART),
    "neighbours_adapter_on_cpu": CauseType(
        _NEIGHBOURS + "; that lies in the engine's code for the CPU, and its GPU kernels, interpreted, don't do it",
        "if you serve on a GPU, judge those kernels with `settings: {{kernels: triton}}`; on a CPU, " + _APART,
        kind="neighbours_adapter",
    ),
    "lent_head": CauseType(
        "{side} applies what adapter {key} has for lm_head to requests that name no adapter, for as long as that "
        "adapter is loaded; the reference scores the same with that part alone",
        "use a release without this fault, or " + _APART,
        kind="neighbours_adapter",
    ),
    "batch_cached": CauseType(_ANSWER_DEPENDS_ON + "the prefix cache", "turn prefix caching off", kind="batch"),
    "batch_reloaded": CauseType(
        _ANSWER_DEPENDS_ON + "the weights that its name had before",
        "give each version of an adapter a new name and id",
        kind="batch",
    ),
    **SWAP_CAUSES,
    **FILE_CAUSES,
    **GGUF_CAUSES,
    **QUANTISED_CAUSES,
    **IMAGE_CAUSES,
    "merge_missing": _export_cause(
        "the adapter was never merged into the export, which has the base model's weights",
        "save the model that merge_and_unload() returns",
    ),
    "merge_twice": _export_cause(
        "the export has the adapter at twice its scale, as when it is merged twice", _MERGE_ONCE, kind="merge_scaled"
    ),
    "merge_scaled": _export_cause("the export has the adapter at about {factor:g} times its scale", _MERGE_ONCE),
    "merge_rounded": _export_cause(
        "the export is in {actual}, which rounds {share:.0%} of the adapter's update away, and leaves an error of "
        "{error:.0%} of its size",
        "serve the adapter unmerged, or merge, save and serve in float32",
    ),
    "merge_template": _export_cause(
        "the export has lost the chat template, or has another", "save the training's tokenizer with the export"
    ),
    "merge_stop_token": _export_cause(
        "the export has lost a stop token[: id {stops}]", "copy the model's generation_config.json into the export"
    ),
    "merge_head_lost": _export_cause(
        "the export has lost its lm_head",
        "keep the model's tie_word_embeddings, or save lm_head with the export",
        kind="merge_tied_head",
    ),
    "merge_head_tied": _export_cause(
        "the adapter changes lm_head apart from the embeddings, and the export ties the two",
        "give lm_head a copy of its weights and set tie_word_embeddings to false, and then merge",
        kind="merge_tied_head",
    ),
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
