"""The names of modules, which differ between a checkpoint, the loaded model and an adapter."""

PEFT_PREFIX = "base_model.model."
#: Checkpoints and loaded models differ in these parts of a name.
WRAPPERS = {"model", "transformer", "language_model", "gpt_neox", "vision_model"}
#: torch.compile, DDP, FSDP and activation checkpointing put these into names.
TRAINING_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_model"}
EMBEDDING_NAMES = ("embed_tokens", "wte", "word_embeddings", "embed_in")


def plain(module: str) -> str:
    """Without the parts in which spellings differ."""
    return ".".join(part for part in module.split(".") if part not in WRAPPERS | TRAINING_WRAPPERS)


def last_part(module: str) -> str:
    return module.rpartition(".")[2]


def unwrapped(module: str) -> str:
    return ".".join(part for part in module.split(".") if part not in TRAINING_WRAPPERS)


def loaded_name(module: str, stored: str, *, wrapped: bool) -> str:
    """With peft's prefix. Where transformers' releases differ in it, the adapter's own spelling is taken on trust."""
    own = unwrapped(module)
    if "language_model" in stored and "language_model" not in own and plain(stored) != "lm_head":
        return PEFT_PREFIX + stored.replace("language_model.model.", "model.language_model.")
    return PEFT_PREFIX + (stored if stored.startswith("model.") and not wrapped else own)
