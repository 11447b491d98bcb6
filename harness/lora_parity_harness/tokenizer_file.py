"""A second opinion on token ids, from the model's tokenizer.json with no library's conversions in between."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any


@functools.cache
def _load(folder: str) -> Any:
    try:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    except Exception:  # A missing file, and one too new for this release, both raise a plain Exception.
        return None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def file_ids(folder: str, prompt: Any) -> list[int] | None:
    """The prompt's ids; None for chat messages, since the file holds no template, or if it can't be read."""
    tokenizer = _load(folder)
    return list(tokenizer.encode(prompt).ids) if tokenizer is not None and isinstance(prompt, str) else None
