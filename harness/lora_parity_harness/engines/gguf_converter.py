"""Runs one of llama.cpp's converters: python -m lora_parity_harness.engines.gguf_converter SCRIPT ARGUMENTS

The converter knows a pre-tokenizer, which cuts text into words, only by a hash over a published model's token ids. So
it refuses every tokenizer that was trained anew. If such a tokenizer's file spells out a pre-tokenizer that llama.cpp
has, the converter is told its name. The GGUF file notes that, and so does every result that was measured on it.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any

from lora_parity_harness.model_files import json_in

#: The variable that names the folder with the converters.
CONVERTERS_VARIABLE = "LORA_PARITY_CONVERTERS"
#: This key is in a GGUF file whose pre-tokenizer the converter had to be told. Ollama's quantiser keeps only
#: keys that start with a word which it knows.
TOLD_KEY = "tokenizer.lora_parity.told_pre"

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_OTHER_TEXT = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
#: llama.cpp's name for each sequence of steps, as `_step` describes them.
PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("single digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _OTHER_TEXT, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _OTHER_TEXT, "bytes"): "qwen2",
}


def use_converters() -> Path:
    """Lets the converters' modules and their `gguf` library be imported. Returns their folder."""
    folder = Path(os.environ[CONVERTERS_VARIABLE])
    sys.path[:0] = [str(folder), str(folder / "gguf-py")]
    return folder


def pre_tokenizer_of(model: str) -> str | None:
    """Returns llama.cpp's name for the pre-tokenizer in a model's tokenizer.json, or None if it is none of these."""
    pre_tokenizer = json_in(model, "tokenizer.json").get("pre_tokenizer") or {}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    return PRE_TOKENIZERS.get(tuple(_step(step) for step in steps))


def _step(step: dict[str, Any]) -> str:
    """Returns a word for what one step of a pre-tokenizer does, or the pattern by which it splits."""
    kind = step.get("type")
    if kind == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if kind == "Digits" and step.get("individual_digits"):
        return "single digits"
    if kind == "Split" and step.get("behavior") == "Isolated" and not step.get("invert"):
        return str(step["pattern"].get("Regex"))
    return "another"


def _tell_unknown_pre_tokenizer(model_class: Any) -> None:
    """Has the converter's class go by tokenizer.json where it doesn't recognise the tokenizer."""
    recognise = model_class.get_vocab_base_pre

    def recognise_or_read(model: Any, tokenizer: Any) -> str:
        try:
            return str(recognise(model, tokenizer))
        except NotImplementedError:
            name = pre_tokenizer_of(str(model.dir_model))
            if name is None:
                raise
            model.gguf_writer.add_bool(TOLD_KEY, True)
            return name

    model_class.get_vocab_base_pre = recognise_or_read


def main(script: str) -> None:
    folder = use_converters()
    if script != "convert_hf_to_gguf.py":
        runpy.run_path(str(folder / script), run_name="__main__")
        return
    converter = importlib.import_module("convert_hf_to_gguf")
    # Its classes have moved and been renamed between releases.
    classes = importlib.import_module("conversion.base") if (folder / "conversion").is_dir() else converter
    _tell_unknown_pre_tokenizer(getattr(classes, "TextModel", None) or classes.Model)
    converter.main()


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    main(sys.argv[0])
