"""Says which of a folder's files make up a model, a tokenizer or an adapter."""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from lora_parity.spec.locations import ADAPTER_CONFIG, ADAPTER_WEIGHTS

#: These hold configs, vocabularies, templates and code, but no weights.
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
#: Mistral publishes its weights a second time, under other names and for other code.
CONSOLIDATED = "consolidated*.safetensors"
#: A model's weights are the files that match the first of these patterns to match any.
WEIGHT_FILES = ("model*.safetensors", "*.safetensors", "*.bin")
#: It matches the files of a tokenizer, a chat template, a generation config and a processor.
COMPANION_FILES = re.compile(
    r"(tokenizer|vocab|merges|added_tokens|special_tokens_map|chat_template|generation_config|tekken|\w*processor)"
    r"(_config)?\.(json|txt|jinja)|.*\.(model|tiktoken)"
)
#: A tokenizer with several chat templates has all but the default one in this subfolder.
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
#: Beside an adapter, a file that matches one of these may hold trained weights.
_TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt")
#: These hold a trainer's state or a whole model, and are no part of an adapter.
_NOT_OF_AN_ADAPTER = (
    *("optimizer*", "scheduler*", "scaler*", "rng_state*", "training_args*", "*_optim_states.pt", "*_model_states.pt"),
    *("model*.safetensors", "pytorch_model*", CONSOLIDATED),
)


def files_in(folder: Path) -> list[str]:
    """Returns the paths in a folder among which `needed_files` chooses, spelled as the hub lists them."""
    files = [*folder.iterdir(), *folder.glob(NAMED_TEMPLATES)]
    return sorted(file.relative_to(folder).as_posix() for file in files if file.is_file())


def needed_files(names: list[str], kind: str) -> list[str]:
    """Returns those of a folder's files that are read.

    `kind` is "model", "tokenizer" or "adapter", "config" for a model without its weights, or "companions" for
    what a trainer has saved beside an adapter.
    """
    top_level = [name for name in names if "/" not in name]
    if kind == "adapter":
        # The reference generates by a generation config that was saved with the adapter.
        read_by_reference = (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, "generation_config.json")
        return [name for name in top_level if name in read_by_reference or is_side_file(name)]
    templates = [name for name in names if name.count("/") == 1 and fnmatch(name, NAMED_TEMPLATES)]
    if kind == "companions":
        companions = [name for name in top_level if name == ADAPTER_CONFIG or COMPANION_FILES.fullmatch(name)]
        return companions + templates
    small_files = [name for name in top_level if _matches_any(name, SMALL_FILES)] + templates
    if kind in ("tokenizer", "config"):
        return small_files
    weights = weight_files(top_level)
    second_copy = [name for name in top_level if fnmatch(name, CONSOLIDATED) and name not in weights]
    return small_files + weights + second_copy


def is_side_file(name: str) -> bool:
    """Returns whether a file in an adapter's folder may hold trained weights, and is not one that peft loads."""
    if name in ADAPTER_WEIGHTS:
        return False
    return _matches_any(name, _TENSOR_FILES) and not _matches_any(name, _NOT_OF_AN_ADAPTER)


def _matches_any(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def weight_files(names: Collection[str]) -> list[str]:
    """Returns those of a model's files that hold the copy of the weights which transformers loads."""
    for pattern in WEIGHT_FILES:
        matching = [name for name in names if fnmatch(name, pattern)]
        if matching:
            return matching
    return []


def safetensors_of(model: Path) -> list[Path]:
    """Returns the safetensors files that transformers loads from a model's folder."""
    names = [file.name for file in model.glob("*.safetensors")]
    return [model / name for name in weight_files(names)]


def companion_files(folder: Path) -> list[Path]:
    """Returns the files that go along with a copy of the weights, such as the tokenizer's.

    They are chosen by name, because the rest of a user's folder may be private.
    """
    return [file for file in sorted(folder.iterdir()) if file.is_file() and COMPANION_FILES.fullmatch(file.name)]
