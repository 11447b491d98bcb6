"""Turns what an engine takes and gives into the plain data of a record."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup, TopTokens

#: Logprobs are rounded to this many decimals.
DECIMALS = 7
DESCRIBED_PACKAGES = ("torch", "transformers", "tokenizers", "peft", "vllm", "sglang")

#: The logprob of the token at one position, and some candidates for that position as pairs of an id and a logprob.
ScoredPosition = tuple[float, Iterable[tuple[int, float]]]


def scored(positions: Iterable[ScoredPosition]) -> Item:
    """Returns an item with the `logprobs` and `top` of the positions. It holds only finite numbers, as JSON does."""
    logprobs: list[float | None] = []
    top: list[TopTokens] = []
    for logprob, candidates in positions:
        logprobs.append(round(logprob, DECIMALS) if math.isfinite(logprob) else None)
        top.append(_likeliest(candidates))
    return {"logprobs": logprobs, "top": top}


def _likeliest(candidates: Iterable[tuple[int, float]]) -> TopTokens:
    finite = [(token, round(logprob, DECIMALS)) for token, logprob in candidates if math.isfinite(logprob)]
    finite.sort(key=lambda candidate: -candidate[1])
    return finite[:TOP_TOKENS]


def description(tokenizer: Any, dtype: object, attention: object) -> dict[str, Any]:
    """Returns the facts that every engine gives about what it loaded. `dtype` and `attention` are None if unknown."""
    versions = {}
    for package in DESCRIBED_PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    torch = sys.modules.get("torch")
    return {
        "versions": versions,
        "dtype": None if dtype is None else str(dtype).removeprefix("torch."),
        "cuda": torch.version.cuda if torch else None,
        "attention": None if attention is None else str(attention),
        "tokenizer": type(tokenizer).__name__,
        "bos_token_id": getattr(tokenizer, "bos_token_id", None),
        "eos_token_id": getattr(tokenizer, "eos_token_id", None),
    }


def portable(arguments: Mapping[str, Any], setup: Setup) -> dict[str, Any]:
    """Returns an engine's arguments for `Record.calls`: as plain data, and without the model's paths."""
    paths = (setup.model, setup.tokenizer)
    without_paths = {name: value for name, value in arguments.items() if value not in paths}
    text = json.dumps(without_paths, default=_as_plain_data)
    plain_arguments: dict[str, Any] = json.loads(text, parse_constant=str)
    return plain_arguments


def _as_plain_data(value: Any) -> Any:
    """Returns a config object as a mapping, and anything else, such as a dtype, as its name."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return str(value).removeprefix("torch.")
