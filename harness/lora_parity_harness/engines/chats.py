"""Puts a chat into the forms that tokenizers and OpenAI-compatible APIs take."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.engines.releases import require
from lora_parity_harness.requests import Chat, TextOrChat


def require_template(tokenizer: Any) -> None:
    """Refuses a chat unless the tokenizer has a chat template."""
    if not hasattr(tokenizer, "apply_chat_template"):
        raise Refusal("this transformers release has no chat templates")
    if not (getattr(tokenizer, "chat_template", True) or getattr(tokenizer, "default_chat_template", None)):
        raise Refusal("the tokenizer has no chat template")


def chat_parts(chat: Chat) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns a chat's messages, and those of `tools` and `chat_template_kwargs` that it has."""
    if isinstance(chat, dict):
        return chat["messages"], {key: value for key, value in chat.items() if key != "messages"}
    return chat, {}


def openai_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the messages in OpenAI's form, where a tool call has an id and its arguments are JSON in a text."""
    return [_openai_message(message) for message in messages]


def _openai_message(message: dict[str, Any]) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        function = {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}
        calls.append({"id": "call", **call, "function": function})
    return {**message, "tool_calls": calls}


def chat_ids(tokenizer: Any, chat: Chat) -> list[int]:
    """Returns the ids that the tokenizer's template makes of a chat, up to where the assistant's answer starts."""
    require_template(tokenizer)
    messages, extras = chat_parts(chat)
    keywords = {**extras.get("chat_template_kwargs", {}), "add_generation_prompt": True, "tokenize": True}
    if "chat_template_kwargs" in extras:
        require("transformers", "4.39.0", "giving options to a chat template")
    if "tools" in extras:
        require("transformers", "4.42.0", "a chat with tools")
        keywords["tools"] = extras["tools"]
    encoded = tokenizer.apply_chat_template(messages, **keywords)
    if isinstance(encoded, Mapping):
        return list(encoded["input_ids"])
    return list(encoded)


def text_or_chat_ids(tokenizer: Any, prompt: TextOrChat) -> list[int]:
    """Returns the ids that a tokenizer of transformers makes of a text or a chat."""
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    return chat_ids(tokenizer, prompt)
