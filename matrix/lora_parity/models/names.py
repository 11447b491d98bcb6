"""Translates the names of modules, which differ between a checkpoint, the loaded model and an adapter."""

import re

#: peft starts each key of a saved adapter with this.
PEFT_PREFIX = "base_model.model."
#: Checkpoints and loaded models differ in these parts of a name.
MODEL_WRAPPERS = {"model", "transformer", "language_model", "gpt_neox", "vision_model"}
#: torch.compile, DDP, FSDP and activation checkpointing put these into names.
TRAINING_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_model"}
_ALL_WRAPPERS = MODEL_WRAPPERS | TRAINING_WRAPPERS
#: Models give one of these names to the module that embeds tokens.
EMBEDDING_NAMES = ("embed_tokens", "wte", "word_embeddings", "embed_in")
#: These modules have a row of weights for each token.
EMBEDDING_AND_HEAD_NAMES = (*EMBEDDING_NAMES, "lm_head")
#: It matches the number of a layer or an expert within a name, with the dots on both sides.
NUMBER_IN_NAME = re.compile(r"\.\d+\.")


def bare_name(name: str) -> str:
    """Returns the name without any wrapper, which is the same in a checkpoint, a loaded model and an adapter."""
    return ".".join(part for part in name.split(".") if part not in _ALL_WRAPPERS)


def without_training_wrappers(name: str) -> str:
    """Returns the name without the parts that a trainer's wrappers put into it."""
    return ".".join(part for part in name.split(".") if part not in TRAINING_WRAPPERS)


def last_part(name: str) -> str:
    """Returns what follows the last dot, such as q_proj."""
    return name.rpartition(".")[2]


def parent_name(name: str) -> str:
    """Returns what comes before the last dot. For a checkpoint's tensor, that is its module."""
    return name.rpartition(".")[0]


def in_first_layer(name: str) -> str:
    """Returns the name that the same module has in layer 0."""
    return NUMBER_IN_NAME.sub(".0.", name, count=1)


def block_of_experts(name: str) -> str:
    """Returns the name of the block that holds an expert's module, such as model.layers.0.mlp."""
    return name.partition(".experts.")[0]


def with_loaded_block(name: str) -> str:
    """Returns the name with Mixtral's block of experts called mlp, as it is once transformers 5 has loaded it."""
    return name.replace("block_sparse_moe", "mlp")


def name_for_peft(in_adapter: str, in_checkpoint: str, *, is_vision_model: bool) -> str:
    """Returns how a key must start for peft to apply it, given the module's name in the adapter and the checkpoint.

    That is peft's prefix and the module's name in the loaded model. Where releases of transformers differ in that
    name, the adapter's spelling is taken on trust.
    """
    adapter_name = without_training_wrappers(in_adapter)
    lacks_language_model = "language_model" in in_checkpoint and "language_model" not in adapter_name
    if lacks_language_model and bare_name(in_checkpoint) != "lm_head":
        return PEFT_PREFIX + in_checkpoint.replace("language_model.model.", "model.language_model.")
    if in_checkpoint.startswith("model.") and not is_vision_model:
        return PEFT_PREFIX + in_checkpoint
    return PEFT_PREFIX + adapter_name


def split_at_layer(name: str) -> tuple[str, str]:
    """Returns what comes before and after the layer's number in a name, such as model.layers and mlp.up_proj."""
    start, *rest = NUMBER_IN_NAME.split(name, maxsplit=1)
    return start, "".join(rest)


def place_in_model(key: str) -> str:
    """Returns a tensor's place: a name that is the same in any checkpoint of the model, and in an adapter."""
    without_peft_wrappers = with_loaded_block(key).replace(".base_layer", "").replace(".token_adapter", "")
    return bare_name(without_peft_wrappers)
