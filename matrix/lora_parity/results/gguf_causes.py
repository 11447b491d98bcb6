"""The causes that lie on the way from a trainer's files to a server of GGUF files."""

from lora_parity.results.cause_type import CauseType

_BOTH_SIDES = "[: the trainer has {trained!r}, and the server {served!r}]"
_CONVERT_AGAIN = "convert the model again, from a folder that has the trainer's tokenizer"
_SAME_WITHOUT_IT = "; the reference scores the same without it"
#: `fix` writes new settings, or new GGUF files.
_SETTINGS = ("gguf_settings",)
_FILES = ("gguf_files",)

#: Each cause, by its code.
GGUF_CAUSES = {
    "export_template": CauseType(
        "the chat template that the adapter was trained with is lost on the way to the server" + _BOTH_SIDES,
        "give the server that template, with `--jinja --chat-template-file` or as the Modelfile's TEMPLATE",
        kind="template",
        mended_by=_SETTINGS,
    ),
    "export_messages": CauseType(
        "the Modelfile's SYSTEM or MESSAGE adds text that the trainer's prompts don't have" + _BOTH_SIDES,
        "take it out; or, if the adapter was trained with it, give cases that have it too",
        kind="template",
    ),
    "export_stop_token": CauseType(
        "the token that ends the trainer's answers is lost on the way to the server" + _BOTH_SIDES,
        "name that token[ (id {stops})], with `--override-kv tokenizer.ggml.eot_token_id=int:ID` or in the Modelfile "
        "with `PARAMETER stop`",
        kind="stop_token",
        mended_by=_SETTINGS,
    ),
    "export_bos_lost": CauseType(
        "the trainer's prompts start with BOS[ (id {token})], and the server's don't",
        _CONVERT_AGAIN,
        kind="bos_missing",
        mended_by=_FILES,
    ),
    "export_bos_added": CauseType(
        "the server puts a BOS[ (id {token})] before each prompt that the trainer's don't have",
        _CONVERT_AGAIN,
        kind="bos_doubled",
        mended_by=_FILES,
    ),
    "template_bos_dropped": CauseType(
        "the trainer's chat template starts with BOS[ (id {token})], and the server's prompt doesn't, although the "
        "GGUF has the trainer's setting for it",
        "give the server the trainer's template; if it has that already, use a later release of llama.cpp",
        kind="bos_missing",
    ),
    "export_pre_tokenizer": CauseType(
        "the server cuts text into other words than the trainer[, with a GGUF whose pre-tokenizer is `{actual}`]"
        + _BOTH_SIDES,
        "convert the model again with a current converter; if that writes the same name, the server's own code differs",
        kind="tokenizer",
        mended_by=_FILES,
    ),
    "export_added_tokens": CauseType(
        "the GGUF's vocabulary lacks a token that was added in training[: {trained!r}]",
        "merge the adapter, and convert that with the trainer's tokenizer",
        kind="added_tokens",
        mended_by=("merge",),
    ),
    "context_cut": CauseType(
        "the server's context has only {count:,} tokens, so a longer prompt[, such as one of {total:,} with its "
        "answer,] is cut short or refused",
        "raise it, with `--ctx-size` or in the Modelfile with `PARAMETER num_ctx`",
        mended_by=_SETTINGS,
    ),
    "export_defaults": CauseType(
        "the server's defaults for generating are not the trainer's" + _BOTH_SIDES,
        "set the trainer's values, with flags such as `--repeat-penalty` or in the Modelfile with `PARAMETER`",
        kind="generation_default",
        mended_by=_SETTINGS,
    ),
    "scaling_lost": CauseType(
        "{features} is lost in the conversion to GGUF, which keeps only one lora_alpha[, so the adapter is scaled by "
        "{factors}]" + _SAME_WITHOUT_IT,
        "give the adapter a plain scale before you convert it, or merge it",
        kind="adapter_scaled",
        mended_by=("rslora", "alpha_pattern", "rank_pattern", "merge"),
    ),
    "feature_lost": CauseType(
        "{features} is lost when the adapter is converted to GGUF and loaded" + _SAME_WITHOUT_IT,
        "merge the adapter in float32, and convert that",
        kind="feature_ignored",
        mended_by=("pissa", "olora", "merge"),
    ),
    "takes_no_adapter": CauseType(
        "this release of Ollama takes no ADAPTER for this model",
        "merge the adapter in float32, and convert that",
        kind="feature_refused",
        mended_by=("merge",),
    ),
    "export_rounded": CauseType(
        "the export lacks {share:.0%} of the adapter's update, which is finer than the steps of {actual}: such an "
        "update is rounded away when it is merged into weights that are rounded already",
        "serve the adapter unmerged, or merge it into the original weights in float32 and quantise last",
        kind="merge_rounded",
        mended_by=_FILES,
    ),
    "quantisation_cost": CauseType(
        "the answers part where quantising can tip the choice, which is its cost and no fault", kind="near_tie"
    ),
    "quantisation_hides": CauseType(
        "beside this adapter's effect, quantising moves the scores so far that a fault could hide in that",
        "add cases on which the adapter does more, or judge a finer quantisation",
    ),
}
