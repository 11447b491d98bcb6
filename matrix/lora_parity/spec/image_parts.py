"""Finds the images of a row, and their places in its chat. A row that can't be read raises ValueError."""

import re
from typing import Any

from lora_parity.core.text import counted
from lora_parity_harness.images.prompts import IMAGE_PART, messages_of, with_images_changed
from lora_parity_harness.requests import Chat, TextOrChat

#: A row may have its images in one of these columns, as Hugging Face's datasets do.
IMAGE_COLUMNS = ("images", "image")
#: LLaVA's and LLaMA-Factory's data have this in a message's text, where an image from such a column belongs.
_MARK = "<image>"
_IMAGE_TYPES = ("image", "image_url", "input_image")
#: A part of a message names its image under one of these keys.
_NAME_KEYS = ("image", "image_url", "url", "path", "base64")
#: With these keys of a part, Qwen's helper resizes one image before the processor does.
_RESIZING_KEYS = ("resized_width", "resized_height", "min_pixels", "max_pixels")


def image_part(part: object) -> dict[str, Any] | None:
    """Returns a message's part with its image's `name`, which is None if it only marks a place. Text gives None."""
    if not isinstance(part, dict):
        return None
    name = next((part[key] for key in _NAME_KEYS if part.get(key)), None)
    is_image = part["type"] in _IMAGE_TYPES if part.get("type") else bool(part.get("image"))
    if not is_image:
        return None
    for key in _RESIZING_KEYS:
        if part.get(key):
            raise ValueError(f"an image has `{key}`, which no server is sent. Resize the image, and remove that key.")
    return {**IMAGE_PART, "name": name}


def with_images_placed(prompt: TextOrChat, in_column: list[object]) -> tuple[TextOrChat, list[object]]:
    """Returns the prompt with `IMAGE_PART` in each image's place, and what names each image, in their order.

    The images `in_column` go where the chat marks their places. If it marks none, they start the user's first message.
    """
    if isinstance(prompt, str):
        if not in_column:
            return prompt, []
        prompt = [{"role": "user", "content": prompt}]
    names: list[object] = []

    def take_name(part: dict[str, Any]) -> dict[str, Any]:
        names.append(part["name"])
        return dict(IMAGE_PART)

    chat = with_images_changed(prompt, take_name)
    if not in_column:
        if None in names:
            raise ValueError("a message marks the place of an image, and the row has no `images`.")
        return chat, names
    places = len(names)
    if not places:
        chat, places = _with_places_made(chat, len(in_column))
    if places != len(in_column):
        raise ValueError(
            f"the row has {counted(len(in_column), 'image')}, and its chat {counted(places, 'place')} for one."
        )
    return chat, in_column


def _with_places_made(chat: Chat, count: int) -> tuple[Chat, int]:
    """Returns the chat with a part for each mark in its texts, or else with `count` parts; and how many it has."""
    messages = messages_of(chat)
    marks = sum(message["content"].count(_MARK) for message in messages)
    if not marks:
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        messages[first] = {**messages[first], "content": _MARK * count + messages[first]["content"]}
    placed = [_split_at_marks(message) for message in messages]
    return {**chat, "messages": placed} if isinstance(chat, dict) else placed, marks or count


def _split_at_marks(message: dict[str, Any]) -> dict[str, Any]:
    if _MARK not in message["content"]:
        return message
    parts = []
    for piece in filter(None, re.split(f"({_MARK})", message["content"])):
        parts.append(dict(IMAGE_PART) if piece == _MARK else {"type": "text", "text": piece})
    return {**message, "content": parts}
