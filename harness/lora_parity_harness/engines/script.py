"""The user's own inference code. Its file has `start(setup)`, which returns an object with at least `generate`."""

from __future__ import annotations

import dataclasses
import gc
import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

from lora_parity_harness.engines.base import Chat, HasTokenizer, Lacking, Prompt, chat_ids, description, scored
from lora_parity_harness.protocol import Item, Setup


def _import(file: Path) -> Any:
    """Under a name of its own, since the file's may be a library's. Its folder comes last on the path for that too."""
    sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location("own_engine", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "start"):
        raise TypeError(f"{file.name} must define start(setup), which returns an object with generate(ids, settings)")
    return module


def _plain(value: Any) -> Any:
    """Tensors and arrays as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _ids(value: Any, method: str) -> list[int]:
    ids = _plain(value)
    if not (isinstance(ids, (list, tuple)) and all(isinstance(token, int) for token in ids)):
        raise TypeError(f"{method}() must return a flat list of token ids, not {str(ids)[:80]}")
    return list(ids)


def _logprobs(value: Any, count: int, method: str) -> Item:
    given = value if isinstance(value, dict) else {"logprobs": value}
    logprobs = _plain(given["logprobs"])
    if len(logprobs) != count:
        raise ValueError(f"{method}() must give {count} logprobs here, not {len(logprobs)}")
    return scored(zip(logprobs, given.get("top") or [()] * count))


class OwnCode(HasTokenizer):
    """Text goes through the model's own tokenizer, unless the user's object has `tokenize` or `decode`."""

    def __init__(self, setup: Setup) -> None:
        from lora_parity_harness.engines.hf import load_tokenizer

        self.setup = setup
        self.tokenizer = load_tokenizer(setup)
        self.module = _import(Path(str(setup.script)))
        # Without `use_adapter`, an engine applies the first adapter that it is started with.
        self.adapter = next(iter(setup.adapters), None)
        self.own = self.module.start(setup)
        if not hasattr(self.own, "generate"):
            raise TypeError("what start() returns must have generate(ids, settings)")

    def _method(self, name: str) -> Any:
        if not hasattr(self.own, name):
            raise Lacking(f"{Path(str(self.setup.script)).name} has no {name}()")
        return getattr(self.own, name)

    def describe(self) -> dict[str, Any]:
        return {**description(self.tokenizer, None, None), **getattr(self.own, "describe", dict)()}

    def use_adapter(self, folder: str | None) -> None:
        if hasattr(self.own, "use_adapter"):
            self.own.use_adapter(folder)
        elif folder != self.adapter or self.own is None:
            self.own = None
            gc.collect()
            self.own = self.module.start(dataclasses.replace(self.setup, adapters=[folder] if folder else []))
        self.adapter = folder

    def tokenize(self, prompt: str | Chat) -> list[int]:
        if hasattr(self.own, "tokenize") and isinstance(prompt, dict):
            if "tools" not in inspect.signature(self.own.tokenize).parameters:
                raise Lacking("a case has tools, and tokenize() takes no `tools`")
            return _ids(self.own.tokenize(prompt["messages"], tools=prompt["tools"]), "tokenize")
        if hasattr(self.own, "tokenize"):
            return _ids(self.own.tokenize(prompt), "tokenize")
        return (
            list(self.tokenizer(prompt)["input_ids"]) if isinstance(prompt, str) else chat_ids(self.tokenizer, prompt)
        )

    def decode(self, ids: list[int]) -> str:
        return str(self.own.decode(ids)) if hasattr(self.own, "decode") else super().decode(ids)

    def score(self, ids: list[int]) -> Item:
        return _logprobs(self._method("score")(list(ids)), len(ids) - 1, "score")

    def _item(self, output: Any) -> Item:
        if not isinstance(output, dict):
            return {"ids": _ids(output, "generate")}
        ids = _ids(output["ids"], "generate")
        return {"ids": ids, **(_logprobs(output, len(ids), "generate") if "logprobs" in output else {})}

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        return self._item(self.own.generate(list(ids), dict(settings)))

    def generate_together(self, prompts: list[Prompt], settings: dict[str, Any]) -> list[Item]:
        return [self._item(output) for output in self._method("generate_together")(prompts, dict(settings))]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        if hasattr(self.own, "sample"):
            return _ids(self.own.sample(list(ids), dict(settings), draws), "sample")
        outputs = (self.generate(ids, {**settings, "do_sample": True, "max_new_tokens": 1}) for _ in range(draws))
        return [next(iter(output["ids"]), self.tokenizer.eos_token_id) for output in outputs]


start = OwnCode
