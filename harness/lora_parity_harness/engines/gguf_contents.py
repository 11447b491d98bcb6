"""Reads what a model's GGUF file holds: its vocabulary, its special tokens and how finely its weights are stored."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lora_parity_harness.engines.gguf_converter import TOLD_KEY, use_converters
from lora_parity_harness.protocol import quantised_precision

#: GGUF's numbers for the types of an ordinary token, a special one, and one that stands for a single byte.
_NORMAL = 1
_CONTROL = 3
_BYTE = 6
#: llama.cpp ends an answer at a token with one of these texts, whatever the file says.
ENDING_TEXTS = (
    *("<|eot_id|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<|endoftext|>"),
    *("<|eom_id|>", "<EOT>", "_<EOT>", "<|end_of_text|>", "<end_of_utterance>"),
)
_FLOAT_PRECISIONS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def bits_of(type_name: str) -> int | None:
    """Returns the bits for one value in a quantised type such as Q4_K, or None for a float type."""
    if type_name.upper() in _FLOAT_PRECISIONS:
        return None
    digit = re.search(r"\d", type_name)
    return int(digit[0]) if digit else None


def precision_of(counts: Mapping[str, int]) -> str:
    """Returns the precision of weights, given how many values are stored in each of GGUF's types.

    A quantisation mixes types. It counts as the number of bits that would leave about the same squared error.
    """
    quantised = {name: bits for name in counts if (bits := bits_of(name))}
    if not quantised:
        return next((precision for name, precision in _FLOAT_PRECISIONS.items() if name in counts), "float32")
    squared_error = sum(counts[name] * 4.0**-bits for name, bits in quantised.items())
    mean_error = squared_error / sum(counts[name] for name in quantised)
    return quantised_precision(round(-math.log(mean_error, 4)))


def _byte_of_each_character() -> dict[str, int]:
    """Returns the alphabet of a byte-level BPE. A byte that can't be printed is written as a character after 255."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): byte for byte in printable}
    for number, byte in enumerate(others):
        alphabet[chr(256 + number)] = byte
    return alphabet


class GgufModel:
    """The header of one model's file."""

    def __init__(self, file: Path) -> None:
        use_converters()
        import gguf

        reader = gguf.GGUFReader(file)
        self._fields = reader.fields
        counts: Counter[str] = Counter()
        for tensor in reader.tensors:
            # The embeddings can be most of a small model, and yet each token goes through only one row of them.
            counts[tensor.tensor_type.name] += 1 if tensor.name == "token_embd.weight" else int(tensor.n_elements)
        self.precision = precision_of(counts)
        self.size = file.stat().st_size
        self._texts = [bytes(text).decode("utf-8", "replace") for text in self._parts("tokenizer.ggml.tokens")]
        self._types = [int(part[0]) for part in self._parts("tokenizer.ggml.token_type")]
        self.special_ids = {token for token, kind in enumerate(self._types) if kind == _CONTROL}
        #: Whether its tokenizer is a byte-level BPE, and not SentencePiece.
        self.is_byte_level = self._text("tokenizer.ggml.model") == "gpt2"
        self.bos_id = self._number("tokenizer.ggml.bos_token_id")
        file_types = {kind.value: kind.name.partition("_")[2] for kind in gguf.LlamaFileType}
        self.file_type = file_types.get(self._number("general.file_type"), "").lower()

    def _parts(self, key: str) -> list[Any]:
        """Returns the arrays that hold a key's values. There are none if the file lacks the key."""
        field = self._fields.get(key)
        return [field.parts[index] for index in field.data] if field else []

    def _type_of(self, token: int) -> int:
        return self._types[token] if token < len(self._types) else _NORMAL

    def _number(self, key: str) -> Any:
        return next((int(part[0]) for part in self._parts(key)), None)

    def _text(self, key: str) -> str:
        return "".join(bytes(part).decode("utf-8", "replace") for part in self._parts(key))

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        """The bytes that each token stands for."""
        alphabet = _byte_of_each_character()
        pieces = []
        for token, text in enumerate(self._texts):
            is_added = self._type_of(token) not in (_NORMAL, _BYTE)
            if is_added:
                pieces.append(text.encode())
            elif self.is_byte_level and all(character in alphabet for character in text):
                pieces.append(bytes(alphabet[character] for character in text))
            elif re.fullmatch(r"<0x[0-9A-F]{2}>", text):
                pieces.append(bytes([int(text[1:-1], 16)]))
            else:
                pieces.append(text.replace("▁", " ").encode())
        return pieces

    def __len__(self) -> int:
        return len(self._texts)

    def spell(self, ids: Iterable[int]) -> str:
        """Returns the text of the ids, with the special tokens. A part of a character becomes U+FFFD."""
        return b"".join(self._pieces[token] for token in ids).decode("utf-8", "replace")

    def is_whole(self, token: int) -> bool:
        """Returns whether a token is text by itself, and no part of a character."""
        return "\ufffd" not in self.spell([token])

    @functools.cached_property
    def ids_by_text(self) -> dict[str, int]:
        """The id of each token's text, without parts of characters and the texts that several ids have."""
        texts = {token: self.spell([token]) for token in range(len(self))}
        # SentencePiece has each ASCII character a second time, as a byte. It makes text of the other one alone.
        words = {token: text for token, text in texts.items() if self._type_of(token) != _BYTE}
        counts = Counter(words.values())
        by_text = {text: token for token, text in texts.items() if text not in counts}
        by_text.update({text: token for token, text in words.items() if counts[text] == 1})
        return {text: token for text, token in by_text.items() if "\ufffd" not in text}

    @property
    def stop_ids(self) -> set[int]:
        """The tokens at which llama.cpp ends an answer."""
        named = {self._number(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")}
        by_text = {token for token, text in enumerate(self._texts) if text in ENDING_TEXTS}
        return (named | by_text) - {None}

    def facts(self) -> dict[str, Any]:
        """Returns what a record notes of the file."""
        return {
            "type": self.file_type,
            "bytes": self.size,
            "pre_tokenizer": self._text("tokenizer.ggml.pre"),
            "byte_level": self.is_byte_level,
            "told_pre_tokenizer": TOLD_KEY in self._fields,
        }
