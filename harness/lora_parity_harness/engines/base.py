"""What an engine must do, and the pieces that the engines share."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import math
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Optional, Protocol

from lora_parity_harness.model_files import model_config, positions
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.requests import Chat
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


class Failure(Exception):
    """The engine has failed in a way that the harness can put into words."""


class Unavailable(Exception):
    """This machine can't run the engine."""


class LoadedEngine(Protocol):
    """Each module in this package has `start(setup) -> LoadedEngine`. Items are described in `protocol.Record`."""

    def describe(self) -> dict[str, Any]:
        """What was really loaded."""

    def use_adapter(self, folder: str | None) -> None:
        """Chooses the adapter for `score`, `generate` and `sample`."""

    def tokenize(self, prompt: str | Chat) -> list[int]: ...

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


class Server(LoadedEngine, Protocol):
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


def at_least(package: str, release: str) -> bool:
    """Whether that release or a later one is installed. A commit counts as the release that it leads up to."""
    from packaging.version import Version

    installed = Version(importlib.metadata.version(package))
    return installed >= Version(release) or Version(installed.base_version) >= Version(release)


def require(package: str, release: str, what: str) -> None:
    if not at_least(package, release):
        raise Refusal(f"{what} needs {package} {release} or later")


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


def chat_parts(chat: Chat) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Its messages, and the keyword for its tools if it has any."""
    return (chat["messages"], {"tools": chat["tools"]}) if isinstance(chat, dict) else (chat, {})


def openai_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """There, a tool call has an id, and its arguments are JSON in a text."""

    def written(call: dict[str, Any]) -> dict[str, Any]:
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
        return {"id": "call", **call, "function": function}

    return [{**m, "tool_calls": list(map(written, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def chat_ids(tokenizer: Any, chat: Chat) -> list[int]:
    require_template(tokenizer)
    messages, tools = chat_parts(chat)
    if tools:
        require("transformers", "4.42.0", "a chat with tools")
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, **tools)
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


#: Backends that have one name in a spec, whatever each engine calls them. Any other name is passed on as it is.
ATTENTIONS = ("eager", "sdpa", "flash_attention", "flashinfer", "triton", "xformers")
#: The value of each setting at which an engine that lacks it has nothing to do.
IDLE = {
    "kernels": "native",
    "merged": False,
    "autocast": False,
    "padding_side": "left",
    "prefix_caching": False,
    "eager": True,
    "tensor_parallel": 1,
}


def checked_settings(setup: Setup, known: Collection[str], engine: str) -> Mapping[str, Any]:
    """The settings, if the engine has them all. The harness applies `batch_size` itself."""
    for name, value in setup.settings.items():
        if name not in (*known, "batch_size") and (name not in IDLE or IDLE[name] != value):
            raise Refusal(f"{engine} has no equivalent of {name}: {value}")
    return setup.settings


def attention_name(name: str, names: Mapping[str, str], engine: str) -> str:
    if name in ATTENTIONS and name not in names:
        raise Refusal(f"{engine} has no {name} attention")
    return names.get(name, name)


def check_tokenizer(setup: Setup, tokenizer: Any) -> None:
    """The libraries silently take the other kind where they lack the one that is asked for."""
    mode = setup.settings.get("tokenizer_mode")
    if mode and bool(getattr(tokenizer, "is_fast", False)) != (mode == "fast"):
        raise Refusal(f"this release has no {mode} tokenizer for the model")


def quantization_method(setup: Setup) -> str | None:
    """bitsandbytes quantises as it loads. The others need a checkpoint that was made with them."""
    asked = setup.settings.get("quantization")
    stored = (model_config(setup.model).get("quantization_config") or {}).get("quant_method")
    if asked is None or asked == (stored or "none") or (asked == "bitsandbytes" and not stored):
        return None if asked == "none" else asked
    has = f"is quantised with {stored}" if stored else "is not quantised"
    raise Refusal(f"quantization is {asked}, but the checkpoint {has}; give this entry a `model` that fits")


def config_changes(setup: Setup, rope_key: str, type_keys: Collection[str]) -> dict[str, Any]:
    """RoPE scaling and the window, as keys of the model's config. The names of RoPE's keys change with releases."""
    changes: dict[str, Any] = {}
    window, scaling = setup.settings.get("sliding_window", True), setup.settings.get("rope_scaling", "model")
    if window is not True:
        changes["sliding_window"] = window or None
    if scaling == "model":
        return changes
    rope = dict(scaling) if isinstance(scaling, dict) else {}
    kinds = rope.pop("rope_type", None), rope.pop("type", None)
    rope.update(dict.fromkeys(type_keys, kinds[0] or kinds[1] or "default"))
    if rope_key == "rope_scaling":
        return {**changes, rope_key: rope if scaling != "none" else None}
    config = model_config(setup.model)
    theta = (config.get("rope_parameters") or config).get("rope_theta", 10000.0)
    return {**changes, rope_key: {"rope_theta": theta, **rope}}
