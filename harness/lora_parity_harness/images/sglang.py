"""SGLang's offline engine, with images."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from lora_parity_harness.engines.base import LoadedEngine, RoutedPrompt
from lora_parity_harness.engines.recording import scored
from lora_parity_harness.engines.sglang import LOGPROB, TOKEN_ID, Sglang
from lora_parity_harness.images.base import ChatAndAnswer, ImageEngine
from lora_parity_harness.images.prompts import ImageChat
from lora_parity_harness.images.templates import lacks_bos
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.requests import Prompt, TextOrChat

#: With these, `Engine.generate` and the server's route /generate give the logprobs of a prompt.
SCORING = {
    "sampling_params": {"temperature": 0, "max_new_tokens": 1},
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": TOP_TOKENS,
}


def start(setup: Setup) -> LoadedEngine:
    return SglangWithImages(setup)


def read_in(output: Mapping[str, Any], given_ids: list[int], image_token: int) -> tuple[list[int], Item]:
    """Returns the ids that the model has read, and their scores, from the output for a request with `SCORING`.

    SGLang writes 0 for each token of an image. A run of those is told from text by being longer than any in the text.
    """
    entries = output["meta_info"]["input_token_logprobs"]
    text_runs = [len(list(run)) for token, run in itertools.groupby(given_ids) if token == 0]
    read_ids = []
    for token, run in itertools.groupby(entry[TOKEN_ID] for entry in entries):
        length = len(list(run))
        is_image = token == 0 and length > max(text_runs, default=1)
        read_ids += [image_token if is_image else token] * length
    positions = []
    for entry, top in zip(entries[1:], output["meta_info"]["input_top_logprobs"][1:]):
        positions.append((entry[LOGPROB], [(candidate[TOKEN_ID], candidate[LOGPROB]) for candidate in top]))
    return read_ids, scored(positions)


class SglangWithImages(ImageEngine, Sglang):
    """Has SGLang decode each image from its bytes, as its server does."""

    def read(self, chat: ImageChat) -> list[int]:
        # The offline engine takes no chats, so its text is made as a processor makes it.
        text = self.unexpanded_text(chat)
        ids = list(self.tokenizer.encode(text, add_special_tokens=lacks_bos(self.tokenizer, text)))
        output = self.engine.generate(input_ids=ids, image_data=chat.addresses, **SCORING)
        return read_in(output, ids, self.image_token)[0]

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        chat = ImageChat.from_openai(prompt)
        return self.folded_ids(chat) if chat else super().tokenize(prompt)

    def _run(self, prompts: list[RoutedPrompt], parameters: dict[str, Any], **keywords: Any) -> Any:
        chats = [self.chat_of(routed.prompt) for routed in prompts]
        if not any(chats):
            return super()._run(prompts, parameters, **keywords)
        unexpanded = []
        for (prompt, adapter), chat in zip(prompts, chats):
            ids = self.unexpanded_ids(self.taken_apart(prompt, chat)) if chat else prompt.ids
            unexpanded.append(RoutedPrompt(Prompt(ids), adapter))
        addresses: list[list[Any]] = [chat.addresses if chat else [None] for chat in chats]
        return super()._run(unexpanded, parameters, image_data=addresses, **keywords)

    def read_and_score(self, prompt: ChatAndAnswer) -> tuple[list[int], Item]:
        ids = self.unexpanded_ids(prompt)
        name = self._adapter_name(self.adapter)
        output = self.engine.generate(input_ids=ids, image_data=prompt.chat.addresses, lora_path=name, **SCORING)
        return read_in(output, ids, self.image_token)

    def score(self, prompt: Prompt) -> Item:
        chat = self.chat_of(prompt)
        return self.image_scores(prompt, chat) if chat else super().score(prompt)

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        outputs = super().generate_together(prompts, settings)
        return [self.with_images(routed.prompt, output) for routed, output in zip(prompts, outputs)]
