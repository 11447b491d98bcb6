"""What all engines that take images share: reading a chat once, and fitting their answers to a prompt's ids."""

from __future__ import annotations

import functools
import itertools
import json
from abc import abstractmethod
from dataclasses import dataclass

from lora_parity_harness.engines.base import EngineWithTokenizer, Lacking, Unavailable
from lora_parity_harness.images.folding import Folded, image_token, media_tokens
from lora_parity_harness.images.prompts import (
    IMAGE_TEXT,
    ImageChat,
    ImageItem,
    ReadImage,
    has_images,
    is_image,
    stand_in,
)
from lora_parity_harness.images.sizes import noting_sizes
from lora_parity_harness.images.templates import chat_text, image_template
from lora_parity_harness.model_files import stored_config
from lora_parity_harness.protocol import Item, Setup
from lora_parity_harness.requests import Prompt

NO_TEMPLATE = "the cases have images, and the chat template leaves images out"
OTHER_IDS = "the engine takes images only in a chat, and makes other ids of that chat than it is to be given"


@dataclass(frozen=True)
class Reading:
    """What an engine makes of a chat with images."""

    folded: Folded
    images: list[ReadImage]


@dataclass(frozen=True)
class ChatAndAnswer:
    """A prompt with images, taken apart as engines take it."""

    chat: ImageChat
    #: The ids that follow those of the chat.
    answer: list[int]


class ImageEngine(EngineWithTokenizer):
    """The part of an engine that deals with images. An engine's class has this one as its first base."""

    takes_media = True
    #: Whether images are prepared in this process, where their sizes can be seen.
    prepares_images_here = True
    setup: Setup
    #: `choose` tokenizes a chat, and then has its ids scored without saying whose they are.
    _last_tokenized: ImageChat | None = None

    @abstractmethod
    def read(self, chat: ImageChat) -> list[int]:
        """Returns the ids that the engine gives its model for a chat, with all the tokens of each image."""

    @abstractmethod
    def read_and_score(self, prompt: ChatAndAnswer) -> tuple[list[int], Item]:
        """Returns the ids that the model has read of the prompt, and the scores of all of them but the first."""

    @functools.cached_property
    def image_token(self) -> int:
        token = image_token(stored_config(self.setup.model) or stored_config(self.setup.tokenizer))
        if token is None:
            raise Unavailable("this tool gives images only to a model whose config.json names its image token")
        return token

    @functools.cached_property
    def template(self) -> str | None:
        """The chat template that places images, if the engine's files have one."""
        return image_template(self.tokenizer, self.setup)

    @functools.cached_property
    def _readings(self) -> dict[str, Reading]:
        return {}

    def fold(self, read_ids: list[int], chat: ImageChat) -> Folded:
        return Folded.of(read_ids, self.image_token, chat.media)

    def reading(self, chat: ImageChat) -> Reading:
        """Returns what the engine makes of a chat. It is asked only once for each."""
        key = json.dumps([chat.chat, [stand_in(media) for media in chat.media]])
        if key not in self._readings:
            sizes: list[list[int]] = []
            if self.prepares_images_here:
                with noting_sizes() as sizes:
                    read_ids = self.read(chat)
            else:
                read_ids = self.read(chat)
            folded = self.fold(read_ids, chat)
            is_sized = len(sizes) == len(folded.image_tokens)
            images = []
            for index, tokens in enumerate(folded.image_tokens):
                images.append(ReadImage(tokens=tokens, size=sizes[index] if is_sized else None))
            self._readings[key] = Reading(folded, images)
        return self._readings[key]

    def folded_ids(self, chat: ImageChat) -> list[int]:
        """Returns what `tokenize` does for a chat with images."""
        self._last_tokenized = chat
        return self.reading(chat).folded.ids

    def chat_of(self, prompt: Prompt) -> ImageChat | None:
        """Returns the chat that a prompt's images are in, or None if it is only text."""
        if prompt.media and prompt.chat:
            return ImageChat(prompt.chat, prompt.media)
        return self._last_tokenized if has_images(prompt.ids) else None

    def taken_apart(self, prompt: Prompt, chat: ImageChat) -> ChatAndAnswer:
        """Returns a prompt that is to be continued as its chat and what follows that. Raises Lacking if it isn't so."""
        folded = self.reading(chat).folded
        if folded.shared_length(prompt.ids) < len(folded.ids):
            raise Lacking(OTHER_IDS)
        return ChatAndAnswer(chat, prompt.ids[len(folded.ids) :])

    def unexpanded_text(self, chat: ImageChat) -> str:
        """Returns a chat's text with only the template's mark for each image, which the engine then expands."""
        if self.template is None:
            raise Lacking(NO_TEMPLATE)
        return chat_text(self.tokenizer, self.template, chat.chat)

    def unexpanded_ids(self, prompt: ChatAndAnswer) -> list[int]:
        """Returns the ids of that text and of the answer. They start with BOS if the engine starts the chat so."""
        ids = self.encode(self.unexpanded_text(prompt.chat))
        first_id = self.reading(prompt.chat).folded.ids[0]
        if first_id == self.tokenizer.bos_token_id != ids[0]:
            ids.insert(0, first_id)
        return ids + prompt.answer

    def check_read(self, read_ids: list[int], prompt: Prompt, chat: ImageChat) -> None:
        """Raises Lacking unless the model has read just the prompt's ids."""
        folded = self.fold(read_ids, chat)
        if not len(folded.ids) == len(prompt.ids) == folded.shared_length(prompt.ids):
            raise Lacking(OTHER_IDS)

    def image_scores(self, prompt: Prompt, chat: ImageChat) -> Item:
        """Returns what `score` does for a prompt with images. The prompt may end before its chat does."""
        chat_ids = self.reading(chat).folded
        needed_length = min(len(chat_ids.ids), len(prompt.ids))
        if chat_ids.shared_length(prompt.ids) < needed_length:
            raise Lacking(OTHER_IDS)
        # A model can generate a token that marks an image. Read back, that would ask for one more image.
        marks = media_tokens(stored_config(self.setup.model))
        answer = list(itertools.takewhile(lambda token: token not in marks, prompt.ids[len(chat_ids.ids) :]))
        # An engine that takes the answer as text may join its start to the chat's end.
        for ending in (answer, []) if answer else ([],):
            read_ids, scores = self.read_and_score(ChatAndAnswer(chat, ending))
            folded = self.fold(read_ids, chat)
            if folded.shared_length(prompt.ids) >= needed_length:
                return folded.scores_of(prompt.ids, scores)
        raise Lacking(OTHER_IDS)

    def with_images(self, prompt: Prompt, generated: Item) -> Item:
        """Returns what was generated for a prompt, with what the engine has made of that prompt's images."""
        chat = self.chat_of(prompt)
        if chat is None:
            return generated
        item: ImageItem = {**generated, "images": self.reading(chat).images}
        return item

    def decode(self, ids: list[int]) -> str:
        return super().decode([token for token in ids if not is_image(token)])

    def spell(self, ids: list[int]) -> str:
        text = ""
        for are_images, group in itertools.groupby(ids, is_image):
            members = list(group)
            text += IMAGE_TEXT * len(members) if are_images else super().spell(members)
        return text
