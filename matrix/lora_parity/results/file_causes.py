"""The causes that a look at an adapter's files finds. `results.causes` takes them into its table."""

from lora_parity.results.cause_type import CauseType

_NOTHING_APPLIED = "[, so nothing is applied by {sides}]"
_GATHER = "save it again; under DeepSpeed ZeRO-3 or FSDP, gather the weights first"
_SAVE_WHOLE = "save it again, with the weights of all of the trainer's processes gathered"
_RIGHT_MODEL = "check that the model is the one that the adapter was trained on"
_SAME_MODEL = (
    "use the model that it was trained on; if this is that model, name it as base_model_name_or_path in "
    "adapter_config.json"
)

#: With a cause of one of these kinds, the files hold less than was trained.
INCOMPLETE_KINDS = ("adapter_empty", "adapter_incomplete", "side_weights")

#: Each cause, by its code.
FILE_CAUSES = {
    "adapter_empty": CauseType("the adapter's {file} holds no weights", _GATHER),
    "adapter_unreadable": CauseType(
        "the adapter's {file} can't be read[ ({message})]",
        "copy it again; from git, it may be only an LFS pointer, which `git lfs pull` replaces",
        kind="adapter_empty",
    ),
    "tensors_empty": CauseType(
        "{count} of the adapter's {total} tensors are empty, such as {key}", _GATHER, kind="adapter_empty"
    ),
    "tensors_flat": CauseType(
        "{count} of the adapter's {total} tensors are flat shards and no matrices: {key} is {shape}",
        _GATHER,
        kind="adapter_incomplete",
    ),
    "matrix_missing": CauseType(
        "{count} of the adapter's {total} modules lack one of their two matrices, such as {key}",
        _SAVE_WHOLE,
        kind="adapter_incomplete",
    ),
    "ranks_unequal": CauseType(
        "in {count} of the adapter's {total} modules, lora_A and lora_B have different ranks, such as in {key}",
        _SAVE_WHOLE,
        kind="adapter_incomplete",
    ),
    "modules_missing": CauseType(
        "the adapter's config gives LoRA to {count} modules for which its file has no tensors, such as {key}",
        f"{_SAVE_WHOLE}; if they were left out on purpose, say so with layers_to_transform or exclude_modules",
        kind="adapter_incomplete",
    ),
    "tensors_missing": CauseType(
        "the adapter's config has {key}, and its file has no tensor for that", _SAVE_WHOLE, kind="adapter_incomplete"
    ),
    "side_weights": CauseType(
        "{file} beside the adapter holds {count} trained tensors that neither peft nor an engine reads, such as {key}",
        "load them into the model, save that, and serve the adapter on it; or train with modules_to_save. If they are "
        "no part of this adapter, move the file away",
    ),
    "untargeted": CauseType(
        "the adapter's target_modules leave out {count} of the {total} modules that it has tensors for, such as {key}",
        "use the adapter_config.json that was saved with these weights, or list those modules in target_modules",
        kind="adapter_targets",
    ),
    "alpha_zero": CauseType(
        "lora_alpha is 0 in the adapter's config, which scales the whole adapter to nothing",
        "set lora_alpha in adapter_config.json to the value that it was trained with",
        kind="adapter_zero",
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
        "none of the adapter's keys is one that peft saves for LoRA, such as {key}" + _NOTHING_APPLIED,
        "save it with save_pretrained(), not from state_dict()",
        kind="adapter_keys",
        mended_by=("keys",),
    ),
    "stray_keys": CauseType(
        "{count} of the adapter's {total} LoRA keys match no module, such as {key}" + _NOTHING_APPLIED,
        _RIGHT_MODEL,
        kind="adapter_keys",
    ),
    "misnamed_keys": CauseType(
        "{count} of the adapter's {total} LoRA keys start with `{actual}`, where the model needs `{expected}`"
        + _NOTHING_APPLIED,
        "replace `{actual}` at the start of the keys with `{expected}`",
        kind="adapter_keys",
        mended_by=("keys",),
    ),
    "adapter_shapes": CauseType(
        "{count} of the adapter's tensors have the wrong shape: {key} is {shape}, for a layer of {layer_shape} and "
        "r={rank}",
        f"{_RIGHT_MODEL}, and the adapter's `r`",
    ),
    "another_model": CauseType("the adapter was trained on {expected}, not on {actual}", _SAME_MODEL),
    "other_weights": CauseType(
        "the adapter was trained on {expected}, whose weights are not those of {actual}",
        _SAME_MODEL,
        kind="another_model",
    ),
    "quantised_base": CauseType(
        "the adapter was trained on {expected}, which is quantised, and {actual} is not",
        "use the quantised model, since the adapter answers otherwise on any other; for bitsandbytes, `lora-parity "
        "check` measures by how much, with `--trained-on nf4` if that model can't be had",
        kind="another_model",
    ),
    "mlx_layout": CauseType(
        "it is an adapter of MLX, which neither peft nor an engine reads",
        "convert it with `lora-parity fix`, which is exact",
        kind="other_layout",
        mended_by=("mlx",),
    ),
    "unembed_layout": CauseType(
        "the adapter has lm_head's LoRA under `unembed_tokens`, as Tinker saves it, and peft leaves that out",
        "convert it with `lora-parity fix`, which is exact",
        kind="adapter_keys",
        mended_by=("unembed",),
    ),
    "inexact_layout": CauseType(
        "it is {layout}, which `lora-parity fix` can't convert exactly[: {message}]",
        "merge it into the model with its own trainer, and serve that",
        kind="other_layout",
    ),
    "other_layout": CauseType("it is {layout}, and not in peft's layout", "{conversion}"),
    "weights_name": CauseType(
        "its weights are in {actual}, where neither peft nor an engine looks",
        "rename that file to {expected}",
        kind="other_layout",
    ),
    "not_lora": CauseType(
        "its peft_type is {actual}, and vLLM and SGLang load only LoRA",
        "merge it with peft's merge_and_unload() if its method allows that, and serve the result",
    ),
}
