"""What an engine must do, and the pieces that the engines share."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import math
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Optional, Protocol

from lora_parity_harness.model_files import positions
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.variations import config_of

#: Both serving engines know these under transformers' names.
SAMPLING_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p")}
#: Settings that change nothing when one prompt is decoded without sampling.
IDLE_SETTINGS = ("do_sample", *SAMPLING_NAMES, "bos_token_id", "pad_token_id")
BEAM_SETTINGS = ("num_beams", "length_penalty", "early_stopping")
#: Adapters that a serving engine holds at once, unless the spec says. With one, no batch would mix two.
SLOTS = 2

#: Token ids, and the folder of the adapter to continue them with.
Prompt = tuple[list[int], Optional[str]]


class Refusal(Exception):
    """The engine declines an adapter or a setting, and stays usable."""


class Lacking(Refusal):
    """The engine can't make this kind of measurement, whatever the spec says."""


class Unavailable(Exception):
    """This machine can't run the engine."""


class Engine(Protocol):
    """Each module in this package has `start(setup) -> Engine`. Items are described in `protocol.Record`."""

    def describe(self) -> dict[str, Any]:
        """What was really loaded."""

    def use_adapter(self, folder: str | None) -> None:
        """Chooses the adapter for `score`, `generate` and `sample`."""

    def tokenize(self, prompt: str | list[dict[str, Any]]) -> list[int]: ...

    def encode(self, text: str) -> list[int]:
        """Without special tokens around it."""

    def decode(self, ids: list[int]) -> str: ...

    def spell(self, ids: list[int]) -> str:
        """Like `decode`, but with the special tokens."""

    def score(self, ids: list[int]) -> Item: ...

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item: ...

    def generate_together(self, prompts: list[Prompt], settings: dict[str, Any]) -> list[Item]:
        """Greedily, in one call. Only a `Server` is given other adapters than the chosen one."""

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        """The next token, drawn that many times."""


class Server(Engine, Protocol):
    """An engine that schedules requests, and holds several adapters under names."""

    #: Adapters that one batch can hold. 0 where they can't be loaded while it runs, or can't be mixed.
    slots: int
    caches_prefixes: bool

    def forget(self) -> None:
        """Empties the prefix cache."""

    def unload(self, folder: str) -> None:
        """Its next use loads it under a name that was never used."""

    def replace(self, old: str, new: str) -> None:
        """Unloads one folder, and loads another under its name."""


class HasTokenizer:
    """The part of an engine that a transformers tokenizer does."""

    tokenizer: Any

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def spell(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))


def release(package: str) -> tuple[int, ...]:
    """0.4.9.post3 is (0, 4, 9, 3). A commit counts as the release that it leads up to."""
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?(?:\.post(\d+))?", importlib.metadata.version(package))
    return tuple(int(part or 0) for part in found.groups()) if found else (0, 0, 0, 0)


def require(package: str, least: tuple[int, ...], what: str) -> None:
    if release(package) < least:
        name = ".".join(map(str, least[:3])) + "".join(f".post{post}" for post in least[3:])
        raise Refusal(f"{what} needs {package} {name} or later")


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
        "bos_token_id": getattr(tokenizer, "bos_token_id", None),
        "eos_token_id": getattr(tokenizer, "eos_token_id", None),
    }


def portable(arguments: Mapping[str, Any], setup: Setup) -> dict[str, Any]:
    """An engine's arguments for `Record.calls`."""

    def plain(value: Any) -> Any:
        return value.to_dict() if hasattr(value, "to_dict") else str(value).removeprefix("torch.")

    kept = {name: value for name, value in arguments.items() if value not in (setup.model, setup.tokenizer)}
    found: dict[str, Any] = json.loads(json.dumps(kept, default=plain), parse_constant=str)
    return found


def require_template(tokenizer: Any) -> None:
    if not hasattr(tokenizer, "apply_chat_template"):
        raise Refusal("this transformers release has no chat templates")
    if not (getattr(tokenizer, "chat_template", True) or getattr(tokenizer, "default_chat_template", None)):
        raise Refusal("the tokenizer has no chat template")


def chat_ids(tokenizer: Any, messages: list[dict[str, Any]]) -> list[int]:
    require_template(tokenizer)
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


def sampling_settings(settings: Mapping[str, Any], names: Mapping[str, str], where: str) -> dict[str, Any]:
    """For one token. `names` are the engine's own for the settings that aren't about sampling."""
    if settings.get("num_beams", 1) > 1:
        raise Refusal(f"{where} can't sample with beams")
    idle = IDLE_SETTINGS + BEAM_SETTINGS
    named = translate({**settings, "max_new_tokens": 1}, {**names, **SAMPLING_NAMES}, idle, where)
    # transformers turns top-k off with 0.
    return {**named, "top_k": -1} if named.get("top_k") == 0 else named


def context_limit(setup: Setup) -> int:
    return min(setup.context, positions(setup.model) or setup.context)


def highest_rank(adapters: Iterable[str]) -> int:
    ranks: list[Any] = [1]
    for config in map(config_of, adapters):
        ranks += [config.get("r"), *(config.get("rank_pattern") or {}).values()]
    return max(rank for rank in ranks if isinstance(rank, int))
