"""transformers with peft."""

from __future__ import annotations

import contextlib
import gc
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from lora_parity_harness.engines.base import EngineWithTokenizer, LoadedEngine, Refusal, RoutedPrompt
from lora_parity_harness.engines.chats import text_or_chat_ids
from lora_parity_harness.engines.hf_arguments import arguments
from lora_parity_harness.engines.hf_generation import generate_as_trained, stop_ids
from lora_parity_harness.engines.hf_quantisation import compute_in_dtype, model_options
from lora_parity_harness.engines.hf_rounding import round_to_bits
from lora_parity_harness.engines.recording import ScoredPosition, description, portable, scored
from lora_parity_harness.engines.spec_settings import check_tokenizer, checked_settings
from lora_parity_harness.model_files import model_config, token_count
from lora_parity_harness.protocol import ROUNDED_TO_BITS, TOP_TOKENS, Item, Setup, TopTokens
from lora_parity_harness.requests import Prompt, TextOrChat
from lora_parity_harness.variations import tensor_shapes

#: The logits of this many positions are widened to float32 at once, which bounds the memory for a large vocabulary.
POSITIONS_AT_ONCE = 256
#: The most tokens in one forward pass while sampling.
TOKENS_AT_ONCE = 2048
SUPPORTED_SETTINGS = (
    "attention",
    "tensor_parallel",
    "quantization",
    "rope_scaling",
    "sliding_window",
    "tokenizer_mode",
    "merged",
    "autocast",
    "padding_side",
    ROUNDED_TO_BITS,
)


def start(setup: Setup) -> LoadedEngine:
    return Transformers(setup)


def load_tokenizer(setup: Setup) -> Any:
    """Returns the model's tokenizer, fast or slow as the spec asks."""
    import transformers

    keywords = {"trust_remote_code": setup.trust_remote_code}
    mode = setup.settings.get("tokenizer_mode")
    if mode:
        keywords["use_fast"] = mode == "fast"
    tokenizer = transformers.AutoTokenizer.from_pretrained(setup.tokenizer, **keywords)
    check_tokenizer(setup, tokenizer)
    return tokenizer


class Transformers(EngineWithTokenizer):
    """Runs a model in this process, with one adapter at a time."""

    batches_beams = True
    keeps_prefixes_by_hand = True

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.settings = checked_settings(setup, SUPPORTED_SETTINGS, "transformers")
        self.options = dict(setup.options)
        #: Whether `generate` gets its settings as "keywords" or in a "config".
        self.call_style = self.options.pop("call", "keywords")
        self.padding_side = self.settings.get("padding_side", "left")
        self.tokenizer = load_tokenizer(setup)
        #: The settings for generating in which the model differs from its own files.
        self._trainers_settings: dict[str, Any] = {}
        #: The model as transformers loaded it, and what is called: the same, or peft's wrapper around it.
        self.base: Any = self._load() if setup.weights else None
        self.model: Any = self.base
        self.adapter: str | None = None
        #: Whether a prompt made the embeddings grow. That lasts for one request, so that no other depends on it.
        self.embeddings_grew = False
        self.scores_together = not self._rows_depend_on_batch()

    def _rows_depend_on_batch(self) -> bool:
        """Returns whether they may, as with scaled RoPE or quantised activations, and in a model's own code."""
        config = {**model_config(self.setup.model), **self.options}
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        rope_type = rope.get("rope_type", rope.get("type"))
        if rope_type in ("dynamic", "longrope") or "rope_scaling" in self.settings:
            return True
        if "quantization" in self.settings or config.get("quantization_config") or config.get("load_in_8bit"):
            return True
        return self.setup.trust_remote_code

    def _load(self) -> Any:
        """Returns the model, newly loaded and without an adapter."""
        import torch
        import transformers

        from lora_parity_harness.model_classes import whole_class

        setup = self.setup
        torch.manual_seed(0)
        self._trainers_settings = {}
        keywords = {**arguments(setup), **model_options(self.options)}
        self.calls["start"] = portable(keywords, setup)
        config = transformers.AutoConfig.from_pretrained(setup.model, trust_remote_code=setup.trust_remote_code)
        model_class = whole_class(config)
        if model_class is not transformers.AutoModelForCausalLM:
            self.calls["wrapper"] = True
        model = model_class.from_pretrained(setup.model, **keywords)
        is_placed = "device_map" in keywords or "quantization_config" in keywords
        if not is_placed:
            model = model.to(setup.device)
        compute_in_dtype(model, setup)
        if ROUNDED_TO_BITS in self.settings:
            round_to_bits(model, self.settings[ROUNDED_TO_BITS])
        return model.eval()

    @contextlib.contextmanager
    def _inferring(self) -> Iterator[None]:
        """Turns gradients off, and autocast on if the spec asks for it."""
        import torch

        dtype = self.settings.get("autocast")
        casting = torch.autocast(self.setup.device, getattr(torch, dtype)) if dtype else contextlib.nullcontext()
        with torch.no_grad(), casting:
            yield

    def describe(self) -> dict[str, Any]:
        if self.base is None:
            return description(self.tokenizer, None, None)
        attention = getattr(self.base.config, "_attn_implementation", "eager")
        facts = description(self.tokenizer, self.base.dtype, attention)
        return {**facts, "padding_side": self.padding_side, "autocast": self.settings.get("autocast") or None}

    def use_adapter(self, folder: str | None) -> None:
        if folder == self.adapter and self.model is not None and not self.embeddings_grew:
            return
        if self.adapter is not None or self.embeddings_grew:
            # peft changes the model in place, even when it fails, and not every release can undo that.
            self.model = None
            self.base = None
            gc.collect()
            self.base = self._load()
        self.adapter = folder
        self.embeddings_grew = False
        self.unused_keys = []
        # There is no model until the adapter has loaded, so that one which failed is tried again.
        self.model = None
        self.model = self.base if folder is None else self._adapted(folder)

    def _adapted(self, folder: str) -> Any:
        """Returns the model with an adapter applied."""
        import peft

        from lora_parity_harness.model_classes import as_trained

        shapes = _readable_shapes(folder)
        self.base = as_trained(self.base, shapes)
        self._trainers_settings = generate_as_trained(self.base, self.tokenizer, self.setup.model, folder)
        adapter_rows = token_count(shapes)
        if adapter_rows and adapter_rows != _embedding_rows(self.base):
            _resize_embeddings(self.base, adapter_rows, "as the adapter has them")
        try:
            with _noting_unused(peft.PeftModel, self.unused_keys):
                model = peft.PeftModel.from_pretrained(self.base, folder).eval()
            return model.merge_and_unload() if self.settings.get("merged") else model
        except (ValueError, TypeError, NotImplementedError) as error:
            raise Refusal(f"peft refuses the adapter: {error}") from error

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        return text_or_chat_ids(self.tokenizer, prompt)

    def _inputs(self, sequences: list[list[int]]) -> dict[str, Any]:
        """Returns the model's inputs for a batch of token ids. The embeddings grow if they lack one of those."""
        highest_id = max(max(ids) for ids in sequences)
        if highest_id >= _embedding_rows(self.base):
            rows = max(highest_id + 1, len(self.tokenizer))
            _resize_embeddings(self.base, rows, "for the tokenizer's added tokens")
            self.embeddings_grew = True
        fillers = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        pad_id = next(token for token in fillers if token is not None and token < _embedding_rows(self.base))
        masks = [[1] * len(ids) for ids in sequences]
        return {"input_ids": self._padded(sequences, pad_id), "attention_mask": self._padded(masks, 0)}

    def _padded(self, rows: list[list[int]], filler: int) -> Any:
        """Returns the rows as one tensor, with the shorter ones filled up on the padding side."""
        import torch

        width = max(map(len, rows))
        padded_rows = []
        for row in rows:
            padding = [filler] * (width - len(row))
            padded_rows.append(padding + row if self.padding_side == "left" else row + padding)
        return torch.tensor(padded_rows, device=self.base.device)

    def score(self, prompt: Prompt) -> Item:
        return self.score_together([prompt])[0]

    def score_together(self, prompts: list[Prompt]) -> list[Item]:
        sequences = [prompt.ids for prompt in prompts]
        # No token attends to a later one, so filling rows up at their end changes nothing and needs no mask.
        width = max(map(len, sequences))
        filled = [ids + ids[-1:] * (width - len(ids)) for ids in sequences]
        with self._inferring():
            logits = self.model(**self._inputs(filled)).logits
        return [_scored(logits[row, : len(ids) - 1], ids[1:]) for row, ids in enumerate(sequences)]

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        return self.generate_together([RoutedPrompt(prompt, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        import torch

        # A hook gives the logits before any penalty, in every release; `output_scores` gives them after.
        step_logits: list[Any] = []

        def note_logits(_module: Any, _inputs: Any, output: Any) -> None:
            step_logits.append(output.logits[:, -1].clone())

        sequences = [routed.prompt.ids for routed in prompts]
        hook = self.base.register_forward_hook(note_logits)
        try:
            outputs = self._continue(sequences, {"do_sample": False, **settings})
        finally:
            hook.remove()
        if len(outputs) > 1:
            outputs = [self._unpadded(new_ids) for new_ids in outputs]

        # The logits fit the outputs only if each step gave one token for each prompt, which beam search doesn't.
        if len(step_logits) < max(map(len, outputs)) or len(step_logits[0]) != len(outputs):
            return [{"ids": new_ids} for new_ids in outputs]
        logits = torch.stack(step_logits, dim=1)
        return [{"ids": ids, **_scored(logits[row, : len(ids)], ids)} for row, ids in enumerate(outputs)]

    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        most_rows = max(1, TOKENS_AT_ONCE // len(prompt.ids))
        for_one_token = {**settings, "do_sample": True, "max_new_tokens": 1}
        tokens = []
        for drawn in range(0, draws, most_rows):
            rows = min(most_rows, draws - drawn)
            outputs = self._continue([prompt.ids] * rows, for_one_token)
            tokens += [new_ids[0] for new_ids in outputs]
        return tokens

    def next_tokens_on_prefix(self, prompts: list[Prompt], adapter: str) -> list[TopTokens]:
        """Returns none at all for a model whose cache can't be handed on, as that is no fault of its scores."""
        import torch

        rows = [torch.tensor([prompt.ids], device=self.base.device) for prompt in prompts]
        try:
            with self._inferring():
                caches = [self.model(input_ids=row[:, :-1], use_cache=True).past_key_values for row in rows]
            self.use_adapter(adapter)
            answers = []
            for row, cache in zip(rows, caches):
                with self._inferring():
                    logits = self.model(input_ids=row[:, -1:], past_key_values=cache, use_cache=True).logits
                answers += _scored(logits[0], [0])["top"]
        except (AttributeError, IndexError, TypeError, ValueError):
            return []
        return answers

    def _continue(self, sequences: list[list[int]], settings: dict[str, Any]) -> list[list[int]]:
        """Calls the model's `generate`, and returns the new ids of each sequence."""
        import transformers

        self.calls["generate"] = {**self._trainers_settings, **settings}
        keywords = dict(settings)
        if self.call_style == "config":
            keywords = {"generation_config": transformers.GenerationConfig(**keywords)}
        if "stop_strings" in settings:
            keywords["tokenizer"] = self.tokenizer
        try:
            with self._inferring():
                output = self.model.generate(**self._inputs(sequences), **keywords)
        except ValueError as error:
            if "not used by the model" in str(error):
                raise Refusal(f"transformers refuses the settings: {error}") from error
            raise
        whole_sequences = getattr(output, "sequences", output)
        prompt_width = max(map(len, sequences))
        return list(whole_sequences[:, prompt_width:].tolist())

    def _unpadded(self, new_ids: list[int]) -> list[int]:
        """Returns a row up to its stop token. A row that stops before the others is filled up with one token."""
        for length, token in enumerate(new_ids, 1):
            if token in stop_ids(self.base) and len(set(new_ids[length:])) <= 1:
                return new_ids[:length]
        return new_ids


def _readable_shapes(adapter: str) -> dict[str, Any]:
    """Returns the shapes of an adapter's tensors, or none if its file can't be read, which peft will say better."""
    try:
        return tensor_shapes(adapter)
    except Exception:
        return {}


def _embedding_rows(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


def _resize_embeddings(model: Any, rows: int, reason: str) -> None:
    """Resizes the embeddings, and sets the new rows to the mean of the old ones.

    transformers would draw them at random, and each release in its own way.
    """
    import torch

    old_rows = _embedding_rows(model)
    parameters = inspect.signature(model.resize_token_embeddings).parameters
    keywords = {"mean_resizing": False} if "mean_resizing" in parameters else {}
    model.resize_token_embeddings(rows, **keywords)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if layer:
                layer.weight[old_rows:] = layer.weight[:old_rows].float().mean(0)
    warnings.warn(f"lora-parity resized the embeddings from {old_rows} to {rows} tokens, {reason}", stacklevel=1)


@contextlib.contextmanager
def _noting_unused(peft_model_class: Any, unused_keys: list[str]) -> Iterator[None]:
    """Adds an adapter's tensors that fit no module to `unused_keys`. peft's `from_pretrained` doesn't tell them."""
    load_adapter = peft_model_class.load_adapter

    def load_and_note(*args: Any, **kwargs: Any) -> Any:
        result = load_adapter(*args, **kwargs)
        unused_keys.extend(key.replace(".default", "") for key in getattr(result, "unexpected_keys", ()))
        return result

    peft_model_class.load_adapter = load_and_note
    try:
        yield
    finally:
        peft_model_class.load_adapter = load_adapter


def _scored(logits: Any, targets: list[int]) -> Item:
    """Returns the item for some tokens, given the row of logits that predicts each."""
    positions: list[ScoredPosition] = []
    for first in range(0, len(targets), POSITIONS_AT_ONCE):
        part = slice(first, first + POSITIONS_AT_ONCE)
        logprobs = logits[part].float().log_softmax(-1)
        target_logprobs = logprobs[list(range(len(logprobs))), targets[part]].tolist()
        top_logprobs, top_ids = logprobs.topk(TOP_TOKENS)
        for logprob, ids, values in zip(target_logprobs, top_ids.tolist(), top_logprobs.tolist()):
            positions.append((logprob, zip(ids, values)))
    return scored(positions)
