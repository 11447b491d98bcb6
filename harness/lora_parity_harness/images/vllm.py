"""vLLM's offline engine, with images."""

from __future__ import annotations

from typing import Any

from lora_parity_harness.engines.base import Lacking, LoadedEngine, RoutedPrompt
from lora_parity_harness.engines.chats import chat_parts, openai_messages
from lora_parity_harness.engines.generation import uses_beams
from lora_parity_harness.engines.recording import scored
from lora_parity_harness.engines.vllm import Vllm
from lora_parity_harness.images.base import ChatAndAnswer, ImageEngine
from lora_parity_harness.images.prompts import ImageChat
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.requests import Prompt, TextOrChat


def start(setup: Setup) -> LoadedEngine:
    return VllmWithImages(setup)


class VllmWithImages(ImageEngine, Vllm):
    """Has vLLM decode each image from its bytes, as its server does."""

    def read(self, chat: ImageChat) -> list[int]:
        messages, extras = chat_parts(chat.as_openai())
        parameters = self.vllm.SamplingParams(temperature=0, max_tokens=1)
        (output,) = self.llm.chat(openai_messages(messages), parameters, use_tqdm=False, **extras)
        return list(output.prompt_token_ids)

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        chat = ImageChat.from_openai(prompt)
        return self.folded_ids(chat) if chat else super().tokenize(prompt)

    def _vllm_prompt(self, prompt: ChatAndAnswer) -> dict[str, Any]:
        from vllm.multimodal.utils import fetch_image

        decoding = self.setup.options.get("media_io_kwargs", {}).get("image")
        images = [fetch_image(address, decoding) for address in prompt.chat.addresses]
        return {"prompt_token_ids": self.unexpanded_ids(prompt), "multi_modal_data": {"image": images}}

    def _generate(self, vllm_prompts: list[dict[str, Any]], folders: list[str | None], **parameters: Any) -> Any:
        self.calls["generate"] = parameters
        lora_requests = [self._lora_request(folder) for folder in folders]
        sampling = self.vllm.SamplingParams(**parameters)
        return self.llm.generate(vllm_prompts, sampling, lora_request=lora_requests, use_tqdm=False)

    def _run(self, prompts: list[RoutedPrompt], **parameters: Any) -> Any:
        chats = [self.chat_of(routed.prompt) for routed in prompts]
        if not any(chats):
            return super()._run(prompts, **parameters)
        vllm_prompts = []
        for (prompt, _), chat in zip(prompts, chats):
            as_text = {"prompt_token_ids": prompt.ids}
            vllm_prompts.append(self._vllm_prompt(self.taken_apart(prompt, chat)) if chat else as_text)
        outputs = self._generate(vllm_prompts, [routed.adapter for routed in prompts], **parameters)
        for (prompt, _), chat, output in zip(prompts, chats, outputs):
            if chat:
                self.check_read(list(output.prompt_token_ids), prompt, chat)
        return outputs

    def read_and_score(self, prompt: ChatAndAnswer) -> tuple[list[int], Item]:
        parameters = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": TOP_TOKENS}
        (output,) = self._generate([self._vllm_prompt(prompt)], [self.adapter], **parameters)
        read_ids = list(output.prompt_token_ids)
        positions = []
        for token, candidates in zip(read_ids[1:], output.prompt_logprobs[1:]):
            logprobs = {candidate: entry.logprob for candidate, entry in candidates.items()}
            positions.append((logprobs[token], logprobs.items()))
        return read_ids, scored(positions)

    def score(self, prompt: Prompt) -> Item:
        chat = self.chat_of(prompt)
        return self.image_scores(prompt, chat) if chat else super().score(prompt)

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        if uses_beams(settings) and self.chat_of(prompt):
            raise Lacking("this tool gives no images to vLLM's beam search")
        return super().generate(prompt, settings)

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        outputs = super().generate_together(prompts, settings)
        return [self.with_images(routed.prompt, output) for routed, output in zip(prompts, outputs)]
