"""How images travel in a request. The orchestrator and the harness share this.

An engine gives its model a run of image tokens for each image, and two engines may give runs of different lengths. So
in the ids of prompts and records, each run is *folded* into one *stand-in*: a negative number that follows from the
image's bytes. Both sides then have the same ids for the same chat, and two chats that differ only in an image don't.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import Chat, Media, Prompt, TextOrChat

#: This marks an image's place among the parts of a message.
IMAGE_PART = {"type": "image"}
#: How a stand-in is spelt.
IMAGE_TEXT = "<image>"
#: In an entry's options, this holds the settings that the trainer's image processor was saved with.
PROCESSOR_OPTION = "saved_processor"
#: Beside a chat's `messages`, this holds keywords with which the reference loads its image processor for a trial.
PROCESSOR_CHANGES = "processor_changes"
#: There too, this has the reference let an image's tokens attend only to earlier ones, as text does.
CAUSAL_IMAGES = "causal_images"
#: A stand-in has this many hexadecimal digits of its image's hash.
_STAND_IN_DIGITS = 12


class ReadImage(TypedDict):
    """What an engine has made of one image."""

    tokens: int
    #: The width and the height that it was resized to. A server doesn't tell them.
    size: list[int] | None


class ImageItem(Item, total=False):
    """What was generated for a prompt that may have images."""

    images: list[ReadImage]


def stand_in(media: Media) -> int:
    """Returns the number that stands for an image among token ids."""
    return -1 - int(hashlib.sha256(media.base64.encode()).hexdigest()[:_STAND_IN_DIGITS], 16)


def is_image(token: int) -> bool:
    """Returns whether one of a prompt's ids is a stand-in."""
    return token < 0


def has_images(ids: Iterable[int]) -> bool:
    return any(map(is_image, ids))


def _first_image(ids: Iterable[int]) -> int | None:
    return next(filter(is_image, ids), None)


def data_address(media: Media) -> str:
    """Returns the `data:` address that holds an image."""
    return f"data:{media.mime_type};base64,{media.base64}"


def messages_of(chat: Chat) -> list[dict[str, Any]]:
    return list(chat["messages"] if isinstance(chat, dict) else chat)


def with_images_changed(chat: Chat, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Chat:
    """Returns a copy of a chat with each part that is not text replaced, from the first message on."""
    messages = []
    for message in messages_of(chat):
        content = message["content"]
        if isinstance(content, list):
            content = [part if part["type"] == "text" else change(part) for part in content]
        messages.append({**message, "content": content})
    return {**chat, "messages": messages} if isinstance(chat, dict) else messages


@dataclass(frozen=True)
class ImageChat:
    """A chat in which `IMAGE_PART` marks the place of each image, with those images in their order."""

    chat: Chat
    media: tuple[Media, ...]

    @classmethod
    def from_openai(cls, prompt: TextOrChat) -> ImageChat | None:
        """Returns the chat that `as_openai` wrote, or None if the prompt has no image."""
        if isinstance(prompt, str):
            return None
        media = []

        def take_out(part: dict[str, Any]) -> dict[str, Any]:
            mime_type, _, content = part["image_url"]["url"].removeprefix("data:").partition(";base64,")
            media.append(Media(mime_type, content))
            return dict(IMAGE_PART)

        chat = with_images_changed(prompt, take_out)
        return cls(chat, tuple(media)) if media else None

    def as_openai(self) -> Chat:
        """Returns the chat with its images in it, as OpenAI's API takes them. A `TokenizeRequest` has this form."""
        addresses = iter(self.addresses)
        return with_images_changed(self.chat, lambda _: {"type": "image_url", "image_url": {"url": next(addresses)}})

    @property
    def addresses(self) -> list[str]:
        return [data_address(media) for media in self.media]

    def prompt(self, ids: list[int]) -> Prompt:
        """Returns the prompt for the ids of this chat, which may be followed by those of an answer."""
        return Prompt(ids, self.media, self.chat)


@dataclass(frozen=True)
class _KnownChat:
    ids: list[int]
    chat: ImageChat


class KnownChats:
    """Finds the images of any ids that start like one of these chats' own, or that are a start of those."""

    def __init__(self, chats: Iterable[tuple[Sequence[int], ImageChat]] = ()) -> None:
        #: The chats with their ids, by their first image's stand-in.
        self._by_first_image: dict[int | None, list[_KnownChat]] = {}
        for ids, chat in chats:
            self._by_first_image.setdefault(_first_image(ids), []).append(_KnownChat(list(ids), chat))

    def __bool__(self) -> bool:
        """Returns whether there is any chat with images."""
        return bool(self._by_first_image)

    def _find(self, ids: list[int]) -> _KnownChat | None:
        """Returns the longest chat that the ids start with, or else one that they are the start of."""
        if not self or not has_images(ids):
            return None
        candidates = self._by_first_image.get(_first_image(ids), [])
        fitting = [known for known in candidates if known.ids[: len(ids)] == ids[: len(known.ids)]]
        return max(fitting, key=lambda known: (len(known.ids) <= len(ids), len(known.ids)), default=None)

    def prompt(self, ids: list[int]) -> Prompt:
        """Returns the prompt for some ids, with its images if they have any."""
        known = self._find(ids)
        return known.chat.prompt(ids) if known else Prompt(ids)

    def prompts(self, sequences: Iterable[list[int]]) -> list[Prompt]:
        return [self.prompt(ids) for ids in sequences]

    def can_be_continued(self, ids: list[int]) -> bool:
        """Returns whether an engine can generate after these ids. It can't in the middle of a chat with images."""
        known = self._find(ids)
        return known is None or len(known.ids) <= len(ids)


def shows_images(render: Callable[[list[dict[str, Any]]], str | None]) -> bool:
    """Returns whether a chat template writes something for an image. `render` applies it, or gives None."""
    question = {"type": "text", "text": "Hello"}
    with_image = render([{"role": "user", "content": [IMAGE_PART, question]}])
    without_image = render([{"role": "user", "content": [question]}])
    # A template that expects only text writes the list of parts as Python prints it.
    return with_image is not None and with_image != without_image and "'type'" not in with_image
