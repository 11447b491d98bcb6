"""transformers with peft."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator
from typing import Any

from lora_parity_harness.engines import base
from lora_parity_harness.model_files import model_config, token_count
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.variations import tensor_shapes


def shapes_in(adapter: str) -> dict[str, Any]:
    """Empty if its file can't be read, which peft will say better."""
    try:
        return tensor_shapes(adapter)
    except Exception:
        return {}


def rows_of(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


def resize_embeddings(model: Any, rows: int, why: str) -> None:
    """New rows are the mean of the old ones. transformers draws them at random, and each release in its own way."""
    import inspect

    import torch

    before = rows_of(model)
    takes = inspect.signature(model.resize_token_embeddings).parameters
    model.resize_token_embeddings(rows, **({"mean_resizing": False} if "mean_resizing" in takes else {}))
    with torch.no_grad():
        for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
            layer.weight[before:] = layer.weight[:before].float().mean(0)
    warnings.warn(f"lora-parity resized the embeddings from {before} to {rows} tokens, {why}", stacklevel=1)


#: Positions whose logits are widened to float32 at once, which bounds the memory for a large vocabulary.
POSITIONS_AT_ONCE = 256
#: Tokens in one forward pass while sampling.
TOKENS_AT_ONCE = 2048


ATTENTIONS = {"eager": "eager", "sdpa": "sdpa", "flash_attention": "flash_attention_2"}
SETTINGS = (
    "attention",
    "tensor_parallel",
    "quantization",
    "rope_scaling",
    "sliding_window",
    "tokenizer_mode",
    "merged",
    "autocast",
    "padding_side",
)


def load_tokenizer(setup: Setup) -> Any:
    import transformers

    mode = setup.settings.get("tokenizer_mode")
    fast = {"use_fast": mode == "fast"} if mode else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        setup.tokenizer, trust_remote_code=setup.trust_remote_code, **fast
    )
    base.check_tokenizer(setup, tokenizer)
    return tokenizer


def arguments(setup: Setup) -> dict[str, Any]:
    import torch
    import transformers

    chosen: dict[str, Any] = {"trust_remote_code": setup.trust_remote_code}
    if setup.dtype != "auto":
        chosen["dtype" if base.at_least("transformers", "4.56") else "torch_dtype"] = getattr(torch, setup.dtype)
    attention = setup.settings.get("attention")
    if attention and (attention != "eager" or base.at_least("transformers", "4.36")):
        base.require("transformers", "4.36.0", f"{attention} attention")
        chosen["attn_implementation"] = base.attention_name(attention, ATTENTIONS, "transformers")
    rope = (
        ("rope_parameters" if base.at_least("transformers", "5") else "rope_scaling"),
        ["rope_type" if base.at_least("transformers", "4.43") else "type"],
    )
    chosen.update(base.config_changes(setup, *rope))
    quantization = base.quantization_method(setup)
    if quantization == "bitsandbytes" and not model_config(setup.model).get("quantization_config"):
        compute = {} if setup.dtype == "auto" else {"bnb_4bit_compute_dtype": getattr(torch, setup.dtype)}
        # As vLLM and SGLang quantise. transformers' own default is FP4.
        as_served = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
        chosen["quantization_config"] = transformers.BitsAndBytesConfig(**as_served, **compute)
    # A quantised model can't be moved. A run sees only the GPUs that it was given, and spreads its layers over them.
    if setup.device == "cuda" and (quantization or torch.cuda.device_count() > 1):
        chosen["device_map"] = "auto"
    return chosen


@contextlib.contextmanager
def _noting_unused(peft_model: Any, unused: list[str]) -> Iterator[None]:
    """peft learns which of an adapter's tensors fit no module, but `from_pretrained` doesn't tell."""
    load = peft_model.load_adapter

    def noting(*arguments: Any, **keywords: Any) -> Any:
        result = load(*arguments, **keywords)
        unused.extend(key.replace(".default", "") for key in getattr(result, "unexpected_keys", ()))
        return result

    peft_model.load_adapter = noting
    try:
        yield
    finally:
        peft_model.load_adapter = load


class Transformers(base.HasTokenizer):
    batches_beams = True

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.settings = base.checked_settings(setup, SETTINGS, "transformers")
        self.options = dict(setup.options)
        self.call = self.options.pop("call", "keywords")
        self.padding_side = self.settings.get("padding_side", "left")
        self.tokenizer = load_tokenizer(setup)
        self.calls: dict[str, Any] = {}
        self.base: Any = self._load() if setup.weights else None
        self.model: Any = self.base
        self.adapter: str | None = None
        self.unused_keys: list[str] = []
        #: Whether a prompt made the embeddings grow. That lasts for one request, so that no other depends on it.
        self.grown = False
        # With scaled RoPE or quantised activations, and perhaps in a model's own code, a row depends on its batch.
        config = {**model_config(setup.model), **self.options}
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        self.scores_together = not (
            rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope")
            or {"rope_scaling", "quantization"} & self.settings.keys()
            or config.get("quantization_config")
            or config.get("load_in_8bit")
            or setup.trust_remote_code
        )

    def _load(self) -> Any:
        import torch
        import transformers

        from lora_parity_harness.model_classes import whole_class

        torch.manual_seed(0)
        chosen = {**arguments(self.setup), **self.options}
        self.calls["start"] = base.portable(chosen, self.setup)
        config = transformers.AutoConfig.from_pretrained(
            self.setup.model, trust_remote_code=self.setup.trust_remote_code
        )
        if (kind := whole_class(config)) is not transformers.AutoModelForCausalLM:
            self.calls["wrapper"] = True
        model = kind.from_pretrained(self.setup.model, **chosen)
        placed = "device_map" in chosen or "quantization_config" in chosen
        return (model if placed else model.to(self.setup.device)).eval()

    @contextlib.contextmanager
    def _inferring(self) -> Iterator[None]:
        import torch

        dtype = self.settings.get("autocast")
        casting = torch.autocast(self.setup.device, getattr(torch, dtype)) if dtype else contextlib.nullcontext()
        with torch.no_grad(), casting:
            yield

    def describe(self) -> dict[str, Any]:
        if self.base is None:
            return base.description(self.tokenizer, None, None)
        attention = getattr(self.base.config, "_attn_implementation", "eager")
        own = {"padding_side": self.padding_side, "autocast": self.settings.get("autocast") or None}
        return {**base.description(self.tokenizer, self.base.dtype, attention), **own}

    def use_adapter(self, folder: str | None) -> None:
        if folder == self.adapter and self.model is not None and not self.grown:
            return
        if self.adapter is not None or self.grown:
            # peft changes the model in place, even when it fails, and not every release can undo that.
            self.model = self.base = None
            gc.collect()
            self.base = self._load()
        self.adapter, self.model, self.grown, self.unused_keys = folder, None, False, []
        self.model = self.base if folder is None else self._adapted(folder)

    def _adapted(self, folder: str) -> Any:
        import peft

        shapes = shapes_in(folder)
        from lora_parity_harness.model_classes import as_trained

        self.base, rows = as_trained(self.base, shapes), token_count(shapes)
        if rows and rows != rows_of(self.base):
            resize_embeddings(self.base, rows, "as the adapter has them")
        try:
            with _noting_unused(peft.PeftModel, self.unused_keys):
                model = peft.PeftModel.from_pretrained(self.base, folder).eval()
            return model.merge_and_unload() if self.settings.get("merged") else model
        except (ValueError, TypeError, NotImplementedError) as error:
            raise base.Refusal(f"peft refuses the adapter: {error}") from error

    def tokenize(self, prompt: str | base.Chat) -> list[int]:
        if isinstance(prompt, str):
            return list(self.tokenizer(prompt)["input_ids"])
        return base.chat_ids(self.tokenizer, prompt)

    def _inputs(self, prompts: list[list[int]]) -> dict[str, Any]:
        import torch

        width, highest = max(map(len, prompts)), max(map(max, prompts))
        if highest >= rows_of(self.base):
            resize_embeddings(self.base, max(highest + 1, len(self.tokenizer)), "for the tokenizer's added tokens")
            self.grown = True
        fillers = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        pad = next(token for token in fillers if token is not None and token < rows_of(self.base))

        def padded(rows: list[list[int]], filler: int) -> Any:
            parts = [([filler] * (width - len(row)), row) for row in rows]
            joined = [fill + row if self.padding_side == "left" else row + fill for fill, row in parts]
            return torch.tensor(joined, device=self.base.device)

        return {"input_ids": padded(prompts, pad), "attention_mask": padded([[1] * len(ids) for ids in prompts], 0)}

    def score(self, ids: list[int]) -> Item:
        return self.score_together([ids])[0]

    def score_together(self, sequences: list[list[int]]) -> list[Item]:
        """No token attends to a later one, so filling rows up at their end changes nothing and needs no mask."""
        width = max(map(len, sequences))
        with self._inferring():
            logits = self.model(**self._inputs([ids + ids[-1:] * (width - len(ids)) for ids in sequences])).logits
        return [_scored(logits[row, : len(ids) - 1], ids[1:]) for row, ids in enumerate(sequences)]

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[base.Prompt], settings: dict[str, Any]) -> list[Item]:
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
        import transformers

        self.calls["generate"] = settings
        keywords = dict(settings)
        if self.call == "config":
            keywords = {"generation_config": transformers.GenerationConfig(**keywords)}
        if "stop_strings" in settings:
            keywords["tokenizer"] = self.tokenizer
        try:
            with self._inferring():
                output = self.model.generate(**self._inputs(prompts), **keywords)
        except ValueError as error:
            if "not used by the model" in str(error):
                raise base.Refusal(f"transformers refuses the settings: {error}") from error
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
    return base.scored(steps)


start = Transformers
