"""The names of modules, which differ between a checkpoint, the loaded model and an adapter."""

import re

PEFT_PREFIX = "base_model.model."
#: Checkpoints and loaded models differ in these parts of a name.
WRAPPERS = {"model", "transformer", "language_model", "gpt_neox", "vision_model"}
#: torch.compile, DDP, FSDP and activation checkpointing put these into names.
TRAINING_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_model"}
EMBEDDING_NAMES = ("embed_tokens", "wte", "word_embeddings", "embed_in")
#: The parts of a checkpoint that text never passes through: encoders, and layers that predict further tokens.
NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|mtp)\.")
EXPERT = re.compile(r"\.experts\.(\d+)\.")


def plain(module: str) -> str:
    """Without the parts in which spellings differ."""
    return ".".join(part for part in module.split(".") if part not in WRAPPERS | TRAINING_WRAPPERS)


def last_part(module: str) -> str:
    return module.rpartition(".")[2]


def layer_of(module: str) -> int | None:
    number = re.search(r"\.(\d+)\.", module)
    return int(number[1]) if number else None
