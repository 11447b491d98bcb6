"""transformers with peft."""

from __future__ import annotations

import gc
from typing import Any

import transformers

from lora_parity_harness.engines.base import HasTokenizer, Prompt, Refusal, chat_ids, description, scored
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup

#: Positions whose logits are widened to float32 at once, which bounds the memory for a large vocabulary.
POSITIONS_AT_ONCE = 256
#: Tokens in one forward pass while sampling.
TOKENS_AT_ONCE = 2048


class Transformers(HasTokenizer):
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.options = dict(setup.options)
        self.call = self.options.pop("call", "keywords")
        self.padding_side = self.options.pop("padding_side", "left")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            setup.tokenizer, trust_remote_code=setup.trust_remote_code
        )
        self.base: Any = self._load() if setup.weights else None
        self.model: Any = self.base
        self.adapter: str | None = None

    def _load(self) -> Any:
        import torch

        torch.manual_seed(0)
        arguments = {"trust_remote_code": self.setup.trust_remote_code}
        if self.setup.dtype != "auto":
            release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
            arguments["dtype" if release >= (4, 56) else "torch_dtype"] = getattr(torch, self.setup.dtype)
        model = transformers.AutoModelForCausalLM.from_pretrained(self.setup.model, **{**arguments, **self.options})
        return (model if "device_map" in self.options else model.to(self.setup.device)).eval()

    def describe(self) -> dict[str, Any]:
        if self.base is None:
            return description(self.tokenizer, None, None)
        attention = getattr(self.base.config, "_attn_implementation", "eager")
        return {**description(self.tokenizer, self.base.dtype, attention), "padding_side": self.padding_side}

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

    def _inputs(self, prompts: list[list[int]]) -> dict[str, Any]:
        import torch

        width = max(map(len, prompts))
        pad = next(
            token for token in (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0) if token is not None
        )

        def padded(rows: list[list[int]], filler: int) -> Any:
            parts = [([filler] * (width - len(row)), row) for row in rows]
            joined = [fill + row if self.padding_side == "left" else row + fill for fill, row in parts]
            return torch.tensor(joined, device=self.base.device)

        return {"input_ids": padded(prompts, pad), "attention_mask": padded([[1] * len(ids) for ids in prompts], 0)}

    def score(self, ids: list[int]) -> Item:
        import torch

        with torch.no_grad():
            logits = self.model(**self._inputs([ids])).logits[0, :-1]
        return _scored(logits, ids[1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[Prompt], settings: dict[str, Any]) -> list[Item]:
        import torch

        # The hook gives the logits before any penalty, in every release; `output_scores` gives them after.
        steps: list[Any] = []
        hook = self.base.register_forward_hook(lambda _module, _inputs, out: steps.append(out.logits[:, -1].clone()))
        try:
            rows = self._continue([ids for ids, _ in prompts], {"do_sample": False, **settings})
        finally:
            hook.remove()
        if len(rows) > 1:
            rows = [self._unpadded(row) for row in rows]
        if len(steps) < max(map(len, rows)) or len(steps[0]) != len(rows):
            return [{"ids": new} for new in rows]
        logits = torch.stack(steps, dim=1)
        return [{"ids": new, **_scored(logits[at, : len(new)], new)} for at, new in enumerate(rows)]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        most = max(1, TOKENS_AT_ONCE // len(ids))
        settings = {**settings, "do_sample": True, "max_new_tokens": 1}
        sizes = [min(most, draws - done) for done in range(0, draws, most)]
        return [new[0] for size in sizes for new in self._continue([ids] * size, settings)]

    def _continue(self, prompts: list[list[int]], settings: dict[str, Any]) -> list[list[int]]:
        arguments = dict(settings)
        if self.call == "config":
            arguments = {"generation_config": transformers.GenerationConfig(**arguments)}
        if "stop_strings" in settings:
            arguments["tokenizer"] = self.tokenizer
        try:
            output = self.model.generate(**self._inputs(prompts), **arguments)
        except ValueError as error:
            if "not used by the model" in str(error):
                raise Refusal(f"transformers refuses the settings: {error}") from error
            raise
        return list(getattr(output, "sequences", output)[:, max(map(len, prompts)) :].tolist())

    def _unpadded(self, new: list[int]) -> list[int]:
        """A row that stops before the others is filled up with one token."""
        stops = self.base.generation_config.eos_token_id
        stops = stops if isinstance(stops, list) else [stops]
        ends = (at + 1 for at, token in enumerate(new) if token in stops and len(set(new[at + 1 :])) <= 1)
        return new[: next(ends, len(new))]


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
