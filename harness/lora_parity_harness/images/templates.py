"""Finds the chat template that places images, and applies it."""

from __future__ import annotations

import functools
from typing import Any

from lora_parity_harness.engines.chats import chat_parts
from lora_parity_harness.images.prompts import shows_images
from lora_parity_harness.model_files import json_in
from lora_parity_harness.protocol import Setup
from lora_parity_harness.requests import Chat


def image_template(tokenizer: Any, setup: Setup) -> str | None:
    """Returns the tokenizer's template if it places images, or else the processor's. It is None if neither does."""
    in_files = [json_in(folder, "chat_template.json").get("chat_template") for folder in (setup.tokenizer, setup.model)]
    for template in (getattr(tokenizer, "chat_template", None), *in_files):
        if isinstance(template, dict):
            template = template.get("default")
        if isinstance(template, str) and shows_images(functools.partial(_text_or_none, tokenizer, template)):
            return template
    return None


def chat_text(tokenizer: Any, template: str, chat: Chat) -> str:
    """Returns the text of a chat, with a mark for each image. Every message gets a list of parts, as trainers do."""
    messages, extras = chat_parts(chat)
    in_parts = []
    for message in messages:
        content = message["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        in_parts.append({**message, "content": parts})
    keywords = {**extras.get("chat_template_kwargs", {}), "add_generation_prompt": True, "tokenize": False}
    if "tools" in extras:
        keywords["tools"] = extras["tools"]
    return str(tokenizer.apply_chat_template(in_parts, chat_template=template, **keywords))


def lacks_bos(tokenizer: Any, text: str) -> bool:
    """Returns whether a processor has the tokenizer add its special tokens to a chat's text."""
    return not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))


def _text_or_none(tokenizer: Any, template: str, messages: list[dict[str, Any]]) -> str | None:
    try:
        return chat_text(tokenizer, template, messages)
    except Exception:  # A template is a program, and can raise anything.
        return None
