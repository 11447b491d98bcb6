"""The user's own inference code. Its file has `start(setup)`, which returns an object with at least `generate`.

docs/engines.md describes that object's methods. They take plain token ids, and all the others are optional.
"""

from __future__ import annotations

import dataclasses
import gc
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from lora_parity_harness.engines.base import EngineWithTokenizer, Lacking, LoadedEngine, RoutedPrompt
from lora_parity_harness.engines.chats import chat_parts, text_or_chat_ids
from lora_parity_harness.engines.hf import load_tokenizer
from lora_parity_harness.engines.recording import description, scored
from lora_parity_harness.protocol import Item, Setup
from lora_parity_harness.requests import Prompt, TextOrChat


def start(setup: Setup) -> LoadedEngine:
    return OwnCode(setup)


class OwnCode(EngineWithTokenizer):
    """Wraps the user's object. Text goes through the model's tokenizer, unless that has `tokenize` or `decode`."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.tokenizer = load_tokenizer(setup)
        self.file = Path(str(setup.script))
        self.module = _import_file(self.file)
        # Without `use_adapter`, an engine applies the first adapter that it is started with.
        self.adapter = setup.adapters[0] if setup.adapters else None
        self.user_object = self.module.start(setup)
        if not self._defines("generate"):
            raise TypeError("what start() returns must have generate(ids, settings)")

    def _defines(self, method: str) -> bool:
        return hasattr(self.user_object, method)

    def _require(self, method: str) -> None:
        if not self._defines(method):
            raise Lacking(f"{self.file.name} has no {method}()")

    def describe(self) -> dict[str, Any]:
        facts = description(self.tokenizer, None, None)
        if self._defines("describe"):
            return {**facts, **self.user_object.describe()}
        return facts

    def use_adapter(self, folder: str | None) -> None:
        if self._defines("use_adapter"):
            self.user_object.use_adapter(folder)
        elif folder != self.adapter or self.user_object is None:
            self._restart(folder)
        self.adapter = folder

    def _restart(self, folder: str | None) -> None:
        """Starts the user's code anew with one adapter or none, once the old model's memory is free."""
        self.user_object = None
        gc.collect()
        adapters = [folder] if folder else []
        self.user_object = self.module.start(dataclasses.replace(self.setup, adapters=adapters))

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        if not self._defines("tokenize"):
            return text_or_chat_ids(self.tokenizer, prompt)
        if not isinstance(prompt, dict):
            return _checked_ids(self.user_object.tokenize(prompt), "tokenize")
        messages, extras = chat_parts(prompt)
        for name in extras:
            if name not in inspect.signature(self.user_object.tokenize).parameters:
                raise Lacking(f"a case has {name}, and tokenize() takes no `{name}`")
        return _checked_ids(self.user_object.tokenize(messages, **extras), "tokenize")

    def decode(self, ids: list[int]) -> str:
        if self._defines("decode"):
            return str(self.user_object.decode(ids))
        return super().decode(ids)

    def score(self, prompt: Prompt) -> Item:
        self._require("score")
        output = self.user_object.score(list(prompt.ids))
        return _checked_scores(output, len(prompt.ids) - 1, "score")

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        return _generated_item(self.user_object.generate(list(prompt.ids), dict(settings)))

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        self._require("generate_together")
        pairs = [(prompt.ids, folder) for prompt, folder in prompts]
        outputs = self.user_object.generate_together(pairs, dict(settings))
        return [_generated_item(output) for output in outputs]

    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        if self._defines("sample"):
            return _checked_ids(self.user_object.sample(list(prompt.ids), dict(settings), draws), "sample")
        for_one_token = {**settings, "do_sample": True, "max_new_tokens": 1}
        tokens = []
        for _ in range(draws):
            new_ids = self.generate(prompt, for_one_token)["ids"]
            tokens.append(new_ids[0] if new_ids else self.tokenizer.eos_token_id)
        return tokens


def _import_file(file: Path) -> ModuleType:
    """Imports the user's file under a fixed name, since its name may be that of a library.

    Its folder comes last on the path for the same reason.
    """
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location("own_engine", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    if not hasattr(module, "start"):
        raise TypeError(f"{file.name} must define start(setup), which returns an object with generate(ids, settings)")
    return module


def _without_tensors(value: Any) -> Any:
    """Returns a tensor or an array as a list, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _checked_ids(output: Any, method: str) -> list[int]:
    """Returns the token ids that one of the user's methods gave, or says what is wrong with them."""
    ids = _without_tensors(output)
    if not isinstance(ids, (list, tuple)) or not all(isinstance(token, int) for token in ids):
        raise TypeError(f"{method}() must return a flat list of token ids, not {str(ids)[:80]}")
    return list(ids)


def _checked_scores(output: Any, count: int, method: str) -> Item:
    """Returns the item for `count` logprobs, which come alone or in a mapping that may have `top` too."""
    scores = output if isinstance(output, dict) else {"logprobs": output}
    logprobs = _without_tensors(scores["logprobs"])
    if len(logprobs) != count:
        raise ValueError(f"{method}() must give {count} logprobs here, not {len(logprobs)}")
    top = scores.get("top") or [()] * count
    return scored(zip(logprobs, top))


def _generated_item(output: Any) -> Item:
    """Returns the item for what the user's code generated: ids, or a mapping with `ids` and perhaps `logprobs`."""
    if not isinstance(output, dict):
        return {"ids": _checked_ids(output, "generate")}
    ids = _checked_ids(output["ids"], "generate")
    if "logprobs" not in output:
        return {"ids": ids}
    return {"ids": ids, **_checked_scores(output, len(ids), "generate")}
