"""transformers with peft."""

from __future__ import annotations

import gc
from typing import Any

import transformers

from lora_parity_harness.engines.base import Refusal, chat_ids, description, scored
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup

#: Positions whose logits are widened to float32 at once, which bounds the memory for a large vocabulary.
POSITIONS_AT_ONCE = 256


class Transformers:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.options = dict(setup.options)
        self.call = self.options.pop("call", "keywords")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            setup.tokenizer, trust_remote_code=setup.trust_remote_code
        )
        self.base: Any = self._load() if setup.weights else None
        self.model: Any = self.base
        self.adapter: str | None = None

    def _load(self) -> Any:
        import torch

        arguments = {"trust_remote_code": self.setup.trust_remote_code}
        if self.setup.dtype != "auto":
            release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
            arguments["dtype" if release >= (4, 56) else "torch_dtype"] = getattr(torch, self.setup.dtype)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.setup.model, **{**arguments, **self.options})
        return (model if "device_map" in self.options else model.to(self.setup.device)).eval()

    def describe(self) -> dict[str, Any]:
        if self.base is None:
            return description(self.tokenizer, None, None)
        return description(self.tokenizer, self.base.dtype, getattr(self.base.config, "_attn_implementation", "eager"))

    def use_adapter(self, folder: str | None) -> None:
        if folder == self.adapter and self.model is not None:
            return
        if self.model is not self.base:
            # peft changes the model in place, even when it fails, and not every release can undo that.
            self.model = self.base = None
            gc.collect()
            self.base = self._load()
        self.adapter, self.model = folder, None
        self.model = self.base if folder is None else self._adapted(folder)

    def _adapted(self, folder: str) -> Any:
        import peft

        try:
            return peft.PeftModel.from_pretrained(self.base, folder).eval()
        except (ValueError, TypeError, NotImplementedError) as error:
            raise Refusal(f"peft refuses the adapter: {error}") from error

    def tokenize(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer(prompt)["input_ids"])
        return chat_ids(self.tokenizer, prompt)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def _inputs(self, ids: list[int]) -> dict[str, Any]:
        import torch

        tensor = torch.tensor([ids], device=self.base.device)
        return {"input_ids": tensor, "attention_mask": torch.ones_like(tensor)}

    def score(self, ids: list[int]) -> Item:
        import torch

        with torch.no_grad():
            logits = self.model(**self._inputs(ids)).logits[0, :-1]
        return _scored(logits, ids[1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        import torch

        arguments = {"do_sample": False, **settings}
        if self.call == "config":
            arguments = {"generation_config": transformers.GenerationConfig(**arguments)}
        if "stop_strings" in settings:
            arguments["tokenizer"] = self.tokenizer
        # The hook gives the logits before any penalty, in every release; `output_scores` gives them after.
        steps: list[Any] = []
        hook = self.base.register_forward_hook(lambda _module, _inputs, out: steps.append(out.logits[:, -1].clone()))
        try:
            output = self.model.generate(**self._inputs(ids), **arguments)
        except ValueError as error:
            if "not used by the model" in str(error):
                raise Refusal(f"transformers refuses the settings: {error}") from error
            raise
        finally:
            hook.remove()
        new = getattr(output, "sequences", output)[0, len(ids) :].tolist()
        if len(steps) < len(new) or len(steps[0]) > 1:
            return {"ids": new}
        return {"ids": new, **_scored(torch.cat(steps[: len(new)]), new)}


def _scored(logits: Any, targets: list[int]) -> Item:
    steps: list[Any] = []
    for start in range(0, len(targets), POSITIONS_AT_ONCE):
        part = slice(start, start + POSITIONS_AT_ONCE)
        logprobs = logits[part].float().log_softmax(-1)
        chosen = logprobs[list(range(len(logprobs))), targets[part]].tolist()
        values, tokens = logprobs.topk(TOP_TOKENS)
        steps += zip(chosen, map(zip, tokens.tolist(), values.tolist()))
    return scored(steps)


start = Transformers
