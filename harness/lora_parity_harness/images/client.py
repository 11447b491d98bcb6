"""Gives images to a server. Its OpenAI-compatible API takes them only in a chat."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lora_parity_harness.engines.base import Lacking, Refusal, RoutedPrompt
from lora_parity_harness.engines.client import Client, _as_completion, _prompt_ids_in
from lora_parity_harness.engines.http_api import Rejected
from lora_parity_harness.engines.recording import scored
from lora_parity_harness.images.base import ChatAndAnswer, ImageEngine
from lora_parity_harness.images.prompts import ImageChat
from lora_parity_harness.images.sglang import SCORING, read_in
from lora_parity_harness.protocol import TOP_TOKENS, Item
from lora_parity_harness.requests import Prompt, TextOrChat

NO_IDS = "the server doesn't say which ids it makes of a chat with images"


class ImageClient(ImageEngine, Client):
    """Asks a server of vLLM or of SGLang, or one that has the additions of either to OpenAI's API."""

    prepares_images_here = False
    #: SGLang gives the logprobs of a prompt with images only through a route of its own.
    is_sglang = False

    def _chat(self, chat: ImageChat, adapter: str | None, ending: str = "", **fields: Any) -> Any:
        """Returns the server's reply to a chat. With an `ending`, the assistant has said that much already."""
        route, body = self._route_and_body(chat.as_openai(), adapter)
        if ending:
            body["messages"].append({"role": "assistant", "content": ending})
            body.update(continue_final_message=True, add_generation_prompt=False)
        try:
            reply = self._ask(route, {**body, **fields}, self.fields_for_ids)
        except Rejected as error:
            raise Refusal(f"the server refuses a chat with images: {error}") from error
        if not _prompt_ids_in(reply):
            raise Lacking(NO_IDS)
        return reply

    def read(self, chat: ImageChat) -> list[int]:
        return _prompt_ids_in(self._chat(chat, self.tokenizing_adapter, max_tokens=1))

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        chat = ImageChat.from_openai(prompt)
        return self.folded_ids(chat) if chat else super().tokenize(prompt)

    def complete(self, routed: RoutedPrompt, **fields: Any) -> Any:
        if self.chat_of(routed.prompt):
            raise Lacking("the server takes images only in a chat, for which this tool has no beam search")
        return super().complete(routed, **fields)

    def _answer(self, routed: RoutedPrompt, **fields: Any) -> Any:
        chat = self.chat_of(routed.prompt)
        if chat is None:
            return super()._answer(routed, **fields)
        if self.taken_apart(routed.prompt, chat).answer:
            raise Lacking("the server takes images only in a chat, and so can't be given the start of an answer as ids")
        reply = self._chat(chat, routed.adapter, **{**fields, "logprobs": True, "top_logprobs": fields["logprobs"]})
        self.check_read(_prompt_ids_in(reply), routed.prompt, chat)
        choice = reply["choices"][0]
        new_ids = choice.get("token_ids") or choice.get("response_token_ids")
        if not new_ids:
            raise Lacking("the server doesn't say which tokens it generates")
        return _as_completion(choice, new_ids)

    def read_and_score(self, prompt: ChatAndAnswer) -> tuple[list[int], Item]:
        if self.is_sglang:
            return self._score_in_sglang(prompt)
        scoring = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": TOP_TOKENS}
        reply = self._chat(prompt.chat, self.adapter, self.decode(prompt.answer), **scoring)
        if not reply.get("prompt_logprobs"):
            raise Lacking("the server gives no logprobs for a chat with images")
        read_ids = _prompt_ids_in(reply)
        return read_ids, _scored(read_ids[1:], reply["prompt_logprobs"][1:])

    def _score_in_sglang(self, prompt: ChatAndAnswer) -> tuple[list[int], Item]:
        ids = self.unexpanded_ids(prompt)
        body = {"input_ids": ids, "image_data": prompt.chat.addresses, **SCORING}
        body["lora_path"] = self.adapter_fields(self.adapter).get("lora_path")
        try:
            return read_in(self.api.call("/generate", body), ids, self.image_token)
        except Rejected as error:
            raise Lacking(f"the server can't score a prompt with images ({error})") from error

    def score(self, prompt: Prompt) -> Item:
        chat = self.chat_of(prompt)
        return self.image_scores(prompt, chat) if chat else super().score(prompt)

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        outputs = super().generate_together(prompts, settings)
        return [self.with_images(routed.prompt, output) for routed, output in zip(prompts, outputs)]


def _scored(ids: list[int], candidates_by_position: list[Mapping[str, Any]]) -> Item:
    """Returns the item for some tokens, from the `prompt_logprobs` of vLLM's reply."""
    positions = []
    for token, candidates in zip(ids, candidates_by_position):
        logprobs = {int(candidate): entry["logprob"] for candidate, entry in candidates.items()}
        positions.append((logprobs[token], logprobs.items()))
    return scored(positions)
