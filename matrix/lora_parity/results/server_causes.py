"""The causes that lie in how a server is started or asked, and neither in the engine nor in the adapter."""

from lora_parity.results.cause_type import CauseType

_BOTH_SIDES = "[: the trainer has {trained!r}, and the server {served!r}]"
_FLAG_OR = "[start it with `{flag} {value}`, or ]"

#: Each cause, by its code.
SERVER_CAUSES = {
    "template_unused": CauseType(
        "the server doesn't use the chat template that the adapter was trained with" + _BOTH_SIDES,
        "give the server the trainer's template[: `{flag} {value}`]",
        kind="template",
    ),
    "template_options": CauseType(
        "the server doesn't give the chat template the options that the trainer gave it" + _BOTH_SIDES,
        _FLAG_OR + "send the trainer's options as `chat_template_kwargs` with each request",
    ),
    "stop_token_unknown": CauseType(
        "the server doesn't stop at the token that ends the trainer's answers" + _BOTH_SIDES,
        _FLAG_OR + "send `stop_token_ids`[ with {stops}] in each request",
        kind="stop_token",
    ),
    "added_tokens": CauseType(
        "the server lacks the tokens that were added in training" + _BOTH_SIDES,
        _FLAG_OR + "merge the adapter and serve that with the adapter's tokenizer",
        mended_by=("merge",),
    ),
    "rank_limit": CauseType(
        "the adapter's rank is above the server's limit" + _BOTH_SIDES,
        "raise the limit[: `{flag} {value}`]",
    ),
    "modules_left_out": CauseType(
        "the server's flags leave out the adapter on {ignored}" + _BOTH_SIDES,
        "let the server adapt those modules too[, with `{flag}`]",
    ),
    "tower_ignored": CauseType(
        "{side} ignores the adapter's part in {ignored}, which only images pass through",
        "[start it with `{flag}`, or ]merge the adapter and serve that",
        mended_by=("merge",),
    ),
    "processor_unused": CauseType(
        "the server doesn't prepare images with the settings that the adapter was trained with" + _BOTH_SIDES,
        _FLAG_OR + "put the trainer's processor files into the served model's folder",
    ),
    "template_drops_image": CauseType(
        "the server's chat template leaves the image out, so the model never sees it",
        "give the server the trainer's template[: `{flag} {value}`]",
        kind="image_dropped",
    ),
    "images_off": CauseType(
        "the server's command doesn't let it take images",
        "start it[ with `{flag}`][ without `{key}`]",
        kind="image_dropped",
    ),
    "lora_off": CauseType(
        "the command lists the adapter, but doesn't turn LoRA on", "add `--enable-lora`", kind="modules_left_out"
    ),
    "sampling_default": CauseType(
        "the server's defaults for generating are not those in the trainer's generation_config.json" + _BOTH_SIDES,
        _FLAG_OR + "send the trainer's values with each request",
        kind="generation_default",
    ),
    "base_model_asked": CauseType(
        "the adapter doesn't answer, since requests don't give its name" + _BOTH_SIDES,
        "serve the adapter, and give its name[, `{value}`,] as each request's `model`",
    ),
    "other_base_model": CauseType(
        "the server has another base model or revision than the adapter was trained on" + _BOTH_SIDES,
        "serve the adapter on the model that it was trained on",
        kind="another_model",
    ),
}
