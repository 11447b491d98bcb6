"""transformers with peft, and the model's processor."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from lora_parity_harness.engines.base import Lacking, LoadedEngine, RoutedPrompt, Unavailable
from lora_parity_harness.engines.hf import TOKENS_AT_ONCE, Transformers
from lora_parity_harness.engines.spec_settings import context_limit
from lora_parity_harness.images.base import ChatAndAnswer, ImageEngine
from lora_parity_harness.images.prompts import CAUSAL_IMAGES, PROCESSOR_CHANGES, PROCESSOR_OPTION, ImageChat
from lora_parity_harness.images.templates import lacks_bos
from lora_parity_harness.protocol import Item, Setup
from lora_parity_harness.requests import Prompt, TextOrChat

#: A processor gives one of these for each token. They tell an image's tokens from text, for which they are 0.
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")

#: A processor's output for one prompt. It is empty for text.
Prepared = dict[str, Any]


def start(setup: Setup) -> LoadedEngine:
    return TransformersWithImages(setup)


class TransformersWithImages(ImageEngine, Transformers):
    """Prepares images as the trainer did: with the image processor that was saved with the adapter, if there is one."""

    def __init__(self, setup: Setup) -> None:
        options = dict(setup.options)
        self._saved_settings = options.pop(PROCESSOR_OPTION, None)
        super().__init__(dataclasses.replace(setup, options=options))
        if "wrapper" not in self.calls:
            raise Unavailable("the cases have images, and this release of transformers loads the model for text alone")
        self.scores_together = False
        self.tokenizer.chat_template = self.tokenizer.chat_template or self.template
        #: The processors, by the JSON of the keywords that a trial changes.
        self._processors: dict[str, Any] = {}
        #: What the processor gave for each prompt of the call that is under way.
        self._prepared: list[Prepared] = []

    def _adapted(self, folder: str) -> Any:
        """Returns the model with an adapter applied. It keeps its tower even if the adapter is for its text class."""
        wrapper = self.base
        adapted = super()._adapted(folder)
        if self.base is wrapper:
            return adapted
        # peft has changed the layers in place, and the two classes share those.
        wrapper.set_output_embeddings(self.base.get_output_embeddings())
        wrapper.generation_config = self.base.generation_config
        self.base = wrapper
        return wrapper

    def _processor(self, changes: dict[str, Any]) -> Any:
        import transformers

        key = json.dumps(changes)
        if key not in self._processors:
            trust = {"trust_remote_code": self.setup.trust_remote_code}
            processor = transformers.AutoProcessor.from_pretrained(self.setup.model, **trust)
            image_processor = transformers.AutoImageProcessor.from_pretrained(self.setup.model, **trust, **changes)
            if self._saved_settings:
                image_processor = image_processor.from_dict({**self._saved_settings, **changes})
            processor.image_processor = image_processor
            processor.tokenizer = self.tokenizer
            self._processors[key] = processor
        return self._processors[key]

    def _prepare(self, chat: ImageChat) -> Prepared:
        """Returns the processor's output for a chat."""
        from transformers.image_utils import load_image

        text = self.unexpanded_text(chat)
        images = [load_image(address) for address in chat.addresses]
        trial = chat.chat if isinstance(chat.chat, dict) else {}
        processor = self._processor(trial.get(PROCESSOR_CHANGES, {}))
        keywords = {"add_special_tokens": lacks_bos(self.tokenizer, text), "return_tensors": "pt"}
        prepared = dict(processor(text=[text], images=[images], **keywords))
        if trial.get(CAUSAL_IMAGES) and "token_type_ids" in prepared:
            prepared["token_type_ids"].zero_()
        return prepared

    def read(self, chat: ImageChat) -> list[int]:
        return list(self._prepare(chat)["input_ids"][0].tolist())

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        chat = ImageChat.from_openai(prompt)
        return self.folded_ids(chat) if chat else super().tokenize(prompt)

    def _as_read(self, prompts: Sequence[Prompt | ChatAndAnswer]) -> list[Prompt]:
        """Returns the prompts as the model reads them, and keeps their images for the next call of `_inputs`."""
        self._prepared = []
        read_prompts = []
        for prompt in prompts:
            if isinstance(prompt, Prompt):
                self._prepared.append({})
                read_prompts.append(prompt)
            else:
                self._prepared.append(self._prepare(prompt.chat))
                read_prompts.append(Prompt(self._prepared[-1]["input_ids"][0].tolist() + prompt.answer))
        return read_prompts

    def _to_continue(self, prompt: Prompt) -> Prompt | ChatAndAnswer:
        chat = self.chat_of(prompt)
        return self.taken_apart(prompt, chat) if chat else prompt

    def _inputs(self, sequences: list[list[int]]) -> dict[str, Any]:
        import torch

        inputs = super()._inputs(sequences)
        prepared_prompts, self._prepared = self._prepared, []
        for module in self.base.modules():
            if hasattr(module, "rope_deltas"):
                # Qwen's models keep the positions of the last call's images.
                module.rope_deltas = None
        for name in {name for prepared in prepared_prompts for name in prepared} - inputs.keys():
            if name in TOKEN_TYPES:
                inputs[name] = self._token_types(name, sequences, prepared_prompts)
                continue
            tensors = [prepared[name] for prepared in prepared_prompts if name in prepared]
            if len({tensor.shape[1:] for tensor in tensors}) > 1:
                raise Lacking("this tool can't put images with different numbers of tiles into one batch")
            joined = torch.cat(tensors).to(self.base.device)
            inputs[name] = joined.to(self.base.dtype) if joined.is_floating_point() else joined
        return inputs

    def _token_types(self, name: str, sequences: list[list[int]], prepared_prompts: list[Prepared]) -> Any:
        rows = []
        for ids, prepared in zip(sequences, prepared_prompts):
            types = prepared[name][0].tolist() if name in prepared else []
            rows.append(types + [0] * (len(ids) - len(types)))
        return self._padded(rows, 0)

    def read_and_score(self, prompt: ChatAndAnswer) -> tuple[list[int], Item]:
        (read_prompt,) = self._as_read([prompt])
        return read_prompt.ids, super().score(read_prompt)

    def score(self, prompt: Prompt) -> Item:
        chat = self.chat_of(prompt)
        return self.image_scores(prompt, chat) if chat else super().score(prompt)

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        read_prompts = self._as_read([self._to_continue(routed.prompt) for routed in prompts])
        if any(self._prepared):
            self._check_room(max(len(prompt.ids) for prompt in read_prompts) + settings["max_new_tokens"])
        outputs = super().generate_together([RoutedPrompt(prompt, self.adapter) for prompt in read_prompts], settings)
        return [self.with_images(routed.prompt, output) for routed, output in zip(prompts, outputs)]

    def _check_room(self, tokens: int) -> None:
        """Raises Unavailable for a case that the other engines would have no room for, which is no fault of theirs."""
        room = context_limit(self.setup)
        if tokens >= room:
            self._prepared = []
            raise Unavailable(
                f"with its images and its answer, a case takes {tokens} tokens, and the engines have room for {room}. "
                "Give it fewer or smaller images"
            )

    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        (read_prompt,) = self._as_read([self._to_continue(prompt)])
        prepared = self._prepared
        most_rows = max(1, TOKENS_AT_ONCE // len(read_prompt.ids))
        tokens = []
        for drawn in range(0, draws, most_rows):
            rows = min(most_rows, draws - drawn)
            self._prepared = prepared * rows
            tokens += super().sample(read_prompt, settings, rows)
        return tokens
