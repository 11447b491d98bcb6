"""What an engine must do, and the pieces that the engines share."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import math
import sys
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup

#: Settings that change nothing when one prompt is decoded without sampling.
IDLE_SETTINGS = ("do_sample", "temperature", "top_p", "top_k", "min_p", "bos_token_id", "pad_token_id")
BEAM_SETTINGS = ("num_beams", "length_penalty", "early_stopping")


class Refusal(Exception):
    """The engine declines an adapter or a setting, and stays usable."""


class Unavailable(Exception):
    """This machine can't run the engine."""


class Engine(Protocol):
    """Each module in this package has `start(setup) -> Engine`. Items are described in `protocol.Record`."""

    def describe(self) -> dict[str, Any]:
        """What was really loaded."""

    def use_adapter(self, folder: str | None) -> None:
        """Chooses the adapter for `score` and `generate`."""

    def tokenize(self, prompt: str | list[dict[str, Any]]) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...

    def score(self, ids: list[int]) -> Item: ...

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item: ...


def scored(steps: Iterable[tuple[float, Iterable[tuple[int, float]]]]) -> Item:
    """An item from each position's logprob and its (id, logprob) alternatives."""
    item: Item = {"logprobs": [], "top": []}
    for logprob, others in steps:
        item["logprobs"].append(round(logprob, 7) if math.isfinite(logprob) else None)
        best = sorted(
            ((token, round(value, 7)) for token, value in others if math.isfinite(value)), key=lambda pair: -pair[1]
        )
        item["top"].append(best[:TOP_TOKENS])
    return item


def description(tokenizer: Any, dtype: object, attention: object) -> dict[str, Any]:
    versions = {}
    for name in ("torch", "transformers", "tokenizers", "peft", "vllm", "sglang"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    torch = sys.modules.get("torch")
    return {
        "versions": versions,
        "dtype": None if dtype is None else str(dtype).removeprefix("torch."),
        "cuda": torch.version.cuda if torch else None,
        "attention": None if attention is None else str(attention),
        "tokenizer": type(tokenizer).__name__,
    }


def chat_ids(tokenizer: Any, messages: list[dict[str, Any]]) -> list[int]:
    if not hasattr(tokenizer, "apply_chat_template"):
        raise Refusal("this transformers release has no chat templates")
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    return list(ids["input_ids"] if isinstance(ids, Mapping) else ids)


def translate(
    settings: Mapping[str, Any], names: Mapping[str, str], idle: Collection[str], where: str
) -> dict[str, Any]:
    """transformers' generation settings under an engine's names. One that the engine lacks is refused, not dropped."""
    lacking = [name for name in settings if name not in names and name not in idle]
    if lacking:
        raise Refusal(f"{where} has no equivalent of {', '.join(lacking)}")
    return {names[name]: value for name, value in settings.items() if name in names}


def context_limit(setup: Setup) -> int:
    config = json.loads(Path(setup.model, "config.json").read_text("utf-8"))
    config = {**config, **(config.get("text_config") or {})}
    return min(setup.context, int(config.get("max_position_embeddings") or config.get("n_positions") or setup.context))


def highest_rank(adapters: Iterable[str]) -> int:
    ranks = [1]
    for folder in adapters:
        config = json.loads(Path(folder, "adapter_config.json").read_text("utf-8"))
        ranks += [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    return max(rank for rank in ranks if isinstance(rank, int))
