"""Which of a folder's files make up a model, a tokenizer or an adapter."""

from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

from lora_parity.spec.locations import ADAPTER_WEIGHTS

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
#: Mistral publishes its weights a second time, under other names and for other code.
CONSOLIDATED = "consolidated*.safetensors"


def needed_files(names: list[str], kind: str) -> list[str]:
    """Of a folder's files, those that are read for a model, tokenizer, adapter, or a model's `config` alone."""
    if kind == "adapter":
        return [name for name in names if name in ("adapter_config.json", *ADAPTER_WEIGHTS)]
    top = [name for name in names if "/" not in name]
    small = [name for name in top if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]
    if kind in ("tokenizer", "config"):
        return small
    weights = weight_files(top)
    return small + weights + [name for name in top if fnmatch(name, CONSOLIDATED) and name not in weights]


def weight_files(names: Collection[str]) -> list[str]:
    """Of a model's files, those with transformers' own copy of the weights."""
    patterns = ("model*.safetensors", "*.safetensors", "*.bin")
    return next(filter(None, ([name for name in names if fnmatch(name, pattern)] for pattern in patterns)), [])


def safetensors_of(model: Path) -> list[Path]:
    return [model / name for name in weight_files([file.name for file in model.glob("*.safetensors")])]
