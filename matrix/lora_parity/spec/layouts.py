"""Tells which other trainer saved an adapter that is not in peft's layout, by its files' names or its tensors' keys."""

import contextlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError, safe_open

#: Only so many of a folder's safetensors files are opened to tell its layout.
MOST_FILES = 8


@dataclass(frozen=True)
class TrainerLayout:
    """How one trainer other than peft saves an adapter."""

    #: It follows "is" in a sentence.
    description: str
    #: How to get to an adapter that peft and the engines read.
    advice: str
    #: Patterns for the names of files, and for keys of tensors, that only this trainer writes.
    files: tuple[str, ...] = ()
    keys: str = ""

    @property
    def refusal(self) -> str:
        """It says why such files can't be used, and follows their name in a sentence."""
        return f"is {self.description}, and not in peft's layout. Try this: {self.advice}"


MLX = TrainerLayout(
    "an adapter of MLX",
    "keep its adapters.safetensors beside its adapter_config.json, and convert that folder with `lora-parity fix`",
    keys=r"\.lora_[ab]$",
)
TINKER = TrainerLayout(
    "an adapter of Tinker",
    "rename `model.unembed_tokens` to `lm_head` in its keys, and list every module in target_modules",
    keys=r"\.unembed_tokens\.lora_",
)
_NOT_FOR_TEXT = "give an adapter of a language model, since this tool judges no other"
LAYOUTS = (
    TINKER,
    TrainerLayout(
        "an adapter of an image model, as kohya's scripts or diffusers save it",
        _NOT_FOR_TEXT,
        files=("pytorch_lora_weights.*",),
        keys=r"^(lora_unet_|lora_te\d?_|unet\.|diffusion_model\.)|_lora\.down\.weight$",
    ),
    MLX,
    TrainerLayout(
        "an adapter of torchtune",
        "take the adapter_model.safetensors or .bin that torchtune's FullModelHFCheckpointer writes for peft",
        files=("adapter_model.pt", "adapter_[0-9]*.pt"),
        keys=r"^layers\.\d+\..*\.lora_a\.weight$",
    ),
    TrainerLayout(
        "an adapter of LitGPT",
        "merge it with `litgpt merge_lora`, and convert the result with `litgpt convert_from_litgpt`",
        files=("lit_model.pth.lora",),
    ),
    TrainerLayout(
        "a checkpoint of NeMo or Megatron",
        "export the adapter to Hugging Face's format with that trainer",
        files=("*.nemo",),
        keys=r"adapter\.linear_in\.weight$",
    ),
    TrainerLayout(
        "a sharded checkpoint, as FSDP, NeMo and Megatron write it",
        "gather it with its trainer, and save the adapter in peft's layout",
        files=("*.distcp",),
    ),
    TrainerLayout(
        "in GGUF, the format of llama.cpp", "give the peft adapter that it was converted from", files=("*.gguf",)
    ),
)


def layout_of_keys(keys: Iterable[str]) -> TrainerLayout | None:
    """Returns the layout that has tensors with such keys, or None if it is peft's or unknown."""
    lines = "\n".join(keys)
    for layout in LAYOUTS:
        if layout.keys and re.search(layout.keys, lines, re.MULTILINE):
            return layout
    return None


def layout_of_files(path: Path) -> TrainerLayout | None:
    """Returns the layout of a file, or of a folder that holds no adapter of peft's, if it is a known one."""
    files = [path]
    if path.is_dir():
        files = sorted([*path.glob("*"), *path.glob("*/*.distcp")])
    for layout in LAYOUTS:
        for pattern in layout.files:
            if any(fnmatch(file.name, pattern) for file in files):
                return layout
    keys = []
    for file in [file for file in files if file.suffix == ".safetensors" and file.is_file()][:MOST_FILES]:
        with contextlib.suppress(SafetensorError, OSError), safe_open(file, framework="numpy") as opened:
            keys += opened.keys()
    return layout_of_keys(keys)
