"""Makes one prompt of a row, in any of the common layouts of training data. No part of a prompt is dropped.

A row that can't be read raises ValueError, with a message for the user.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

from lora_parity.core.errors import nearest
from lora_parity.core.text import some
from lora_parity.spec.case_source import Advice
from lora_parity.spec.image_parts import IMAGE_COLUMNS, image_part
from lora_parity.spec.strict_json import parse_json

#: These columns can hold a prompt. The first that a row has filled counts, unless the row has a conversation.
PROMPT_COLUMNS = ("prompt", "messages", "conversations", "instruction", "question", "text", "input")
_CONVERSATION_COLUMNS = ("messages", "conversations")
_USUAL_ROLES = ("system", "user", "assistant", "tool")
#: This gives the role for each of ShareGPT's names for a speaker.
_SHAREGPT_ROLES = {
    "human": "user",
    "observation": "tool",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "model": "assistant",
}

#: A chat message has `role` and `content`, and may have any other key that a chat template reads.
ChatMessage = dict[str, Any]
#: A prompt is text, chat messages, or a mapping of `messages` with `tools`, `chat_template_kwargs` or both.
CasePrompt = str | list[ChatMessage] | dict[str, Any]


class Row(dict[str, Any]):
    """A row's values by column. It knows which have been used, so that the user can be told of the others."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._taken: set[str] = set()

    def take(self, column: str) -> Any:
        """Returns a column's value, or None if there is no such column, and counts it as used."""
        self._taken.add(column)
        return self.get(column)

    def unused(self) -> list[str]:
        """Returns the columns that are not empty and were never taken."""
        not_taken = [column for column in self if column not in self._taken]
        return [column for column in not_taken if not is_empty(self[column])]


def is_empty(value: object) -> bool:
    """Returns whether a value stands for nothing. White space is text like any other."""
    return value in (None, "", [], {})


def is_a_chat(value: object) -> bool:
    """Returns whether a value is a list of messages."""
    return isinstance(value, list) and bool(value) and all(map(_has_a_speaker, value))


def prompt_of(row: Row, advice: Advice) -> tuple[CasePrompt, str | None]:
    """Returns a row's prompt, and the assistant's answer if the row is a conversation that ends with one."""
    column = _prompt_column(row, advice)
    earlier_messages = _earlier_messages(row)
    tools = [_as_function(tool) for tool in _json_objects("tools", row.take("tools"))]
    prompt_is_a_list = column in ("prompt", "input") and isinstance(row[column], list)
    answer = None
    if column in _CONVERSATION_COLUMNS or prompt_is_a_list:
        messages, answer = _split_off_answer(_messages(column, row.take(column)))
        if any(message["content"] == row.get("prompt") for message in messages):
            # `prompt` only repeats a turn, so it doesn't count as unused.
            row.take("prompt")
    elif _is_an_instruction(row, column) or earlier_messages or tools:
        messages = [{"role": "user", "content": _with_context(row, column)}]
    else:
        return _with_context(row, column), None

    if earlier_messages and earlier_messages[0] == messages[0]:
        # A system prompt may be both in a column of its own and in the conversation.
        earlier_messages = earlier_messages[1:]
    messages = earlier_messages + messages
    for_the_template: dict[str, object] = {}
    if tools:
        for_the_template["tools"] = tools
    if template_kwargs := _chat_template_kwargs(row):
        for_the_template["chat_template_kwargs"] = template_kwargs
    if for_the_template:
        return {"messages": messages, **for_the_template}, answer
    return messages, answer


def misspelt_roles(prompt: CasePrompt) -> list[str]:
    """Returns a chat's roles that are a usual one but for letter case, spaces or a full stop."""
    if isinstance(prompt, str):
        return []
    messages = prompt["messages"] if isinstance(prompt, dict) else prompt
    roles = [message["role"] for message in messages if message["role"] not in _USUAL_ROLES]
    return [role for role in roles if role.casefold().strip(" .") in _USUAL_ROLES]


def _is_an_instruction(row: Row, column: str) -> bool:
    """Returns whether a row has Alpaca's layout, in which either of the two parts may be empty."""
    return column == "instruction" or (column == "input" and "instruction" in row)


def _chat_template_kwargs(row: Row) -> dict[str, Any]:
    """Returns the variables that a row sets in the chat template."""
    value = _parsed_if_json(row.take("chat_template_kwargs"))
    if is_empty(value):
        return {}
    if not isinstance(value, dict):
        raise ValueError('`chat_template_kwargs` must be an object, like {"enable_thinking": false}.')
    # Parquet gives every row all the keys that any has, and a template tells a null from a variable that is not set.
    return {name: setting for name, setting in value.items() if setting is not None}


def nonempty_text(name: str, value: object) -> str:
    """Returns the value if it is text and not empty. The error for any other calls it `name`."""
    if not isinstance(value, str) or not value:
        raise ValueError(f"`{name}` must be text, and not empty.")
    return value


def answer_text(value: Any) -> Any:
    """Returns the text of the last message, for an answer that is written as chat messages. Others stay as they are."""
    turns = value if isinstance(value, list) else [value]
    if is_a_chat(turns):
        return _text_of(_message(turns[-1]))
    return value


def _text_of(message: ChatMessage) -> Any:
    """Returns a message's content without its images, or None if that is empty."""
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(part["text"] for part in content if part["type"] == "text")
    return content or None


def _has_a_speaker(turn: object) -> bool:
    return isinstance(turn, dict) and ("role" in turn or "from" in turn)


def _prompt_column(row: Row, advice: Advice) -> str:
    """Returns the column that a row's prompt is taken from."""
    present = [column for column in PROMPT_COLUMNS if column in row]
    if not present:
        raise ValueError(f"a case needs `prompt` or `messages`. {_advice_for_no_prompt(row, advice)}")
    # Datasets that have both a conversation and `prompt` repeat the first turn there.
    for column in _CONVERSATION_COLUMNS:
        if row.get(column):
            return column
    for column in present:
        if not is_empty(row[column]):
            return column
    return present[0]


def _advice_for_no_prompt(row: Row, advice: Advice) -> str:
    how = f"Name the prompt's column with {advice.column_example}, or join several with {advice.template}."
    for column in row:
        if column not in IMAGE_COLUMNS and (meant := nearest(column, ("prompt", "messages"))):
            return f"Did you mean `{meant}` for `{column}`? {how}"
    names = [f"`{column}`" for column in row]
    return f"This one has {some(names, 8) if names else 'no column'}. {how}"


def _with_context(row: Row, column: str) -> str:
    """Returns a column's text, joined with the text that it is about if the row has that.

    An instruction comes before what it is about, as in Alpaca and Dolly, and a question after it, as in SQuAD.
    """
    parts = [column, "input", "context"] if column == "instruction" else ["context", column]
    texts = []
    for part in parts:
        value = row.take(part)
        if value or part == column:
            texts.append(nonempty_text(part, value))
    return "\n\n".join(texts)


def _earlier_messages(row: Row) -> list[ChatMessage]:
    """Returns the messages that come before the prompt: the row's system prompt and its `history`."""
    messages = []
    for column in ("system", "system_prompt"):
        if system_prompt := row.take(column):
            messages.append({"role": "system", "content": nonempty_text(column, system_prompt)})
    for item in _as_list(row.take("history")):
        if isinstance(item, list) and len(item) == 2:
            # LLaMA-Factory writes each exchange as a pair.
            question, answer = item
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        else:
            turns = [item]
        messages += _messages("history", turns)
    return messages


def _as_list(value: Any) -> list[Any]:
    """Returns a value that may be nothing, one item or a list as a list."""
    if not value:
        return []
    return value if isinstance(value, list) else [value]


def _messages(column: str, turns: object) -> list[ChatMessage]:
    """Returns the messages for a column's list of turns, which must have at least one."""
    messages = []
    if isinstance(turns, list):
        messages = [_message(turn) for turn in turns]
    if not messages or not all(map(_has_role_and_content, messages)):
        keys = "`from` and `value`" if column == "conversations" else "`role` and `content`"
        raise ValueError(f"`{column}` must be a list of objects, each with text for {keys}.")
    return messages


def _has_role_and_content(message: ChatMessage) -> bool:
    role = message.get("role")
    return isinstance(role, str) and bool(role.strip()) and isinstance(message.get("content"), str | list)


def _split_off_answer(messages: list[ChatMessage]) -> tuple[list[ChatMessage], str | None]:
    """Returns a conversation without the assistant's message that ends it, and that message's text if it has any."""
    *earlier, last = messages
    if earlier and last["role"] == "assistant":
        return earlier, _text_of(last)
    return messages, None


def _message(turn: object) -> ChatMessage:
    """Returns a turn as transformers' chat templates take it. What is not an object gives an empty message."""
    turn = _parsed_if_json(turn)
    if not isinstance(turn, dict):
        return {}
    # A table gives every message all the keys that any has.
    message = {key: value for key, value in _from_sharegpt(turn).items() if value is not None}
    if calls := _json_objects("tool_calls", message.pop("tool_calls", None)):
        message = {"content": "", **message}
        message["tool_calls"] = [_tool_call(call) for call in calls]
    content = message.get("content")
    if isinstance(content, list):
        message["content"] = _content_of_parts(content)
    return message


def _content_of_parts(given_parts: list[object]) -> str | list[dict[str, Any]]:
    """Returns a message's content as one text, or as parts if some of those are images."""
    parts = [image_part(part) or {"type": "text", "text": _part_text(part)} for part in given_parts]
    if all(part["type"] == "text" for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _from_sharegpt(turn: dict[str, Any]) -> ChatMessage:
    """Returns a turn that has ShareGPT's `from` and `value` with a role instead. Any other stays as it is."""
    speaker = turn.get("from")
    if not isinstance(speaker, str):
        return turn
    if speaker == "function_call":
        return {"role": "assistant", "tool_calls": _json_objects("function_call", turn.get("value"))}
    speaker = speaker.lower()
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}


def _part_text(part: object) -> str:
    """Returns the text of one part of a message whose content is a list."""
    text = part
    part_type = None
    if isinstance(part, dict):
        text = part.get("text")
        part_type = part.get("type")
    if not isinstance(text, str):
        raise ValueError(f"a message has a part of the type `{part_type}`, and this tool sends only text and images.")
    return text


def _parsed_if_json(value: Any) -> Any:
    """Returns what a text holds as JSON, which is how `datasets` stores objects of differing keys, or the value."""
    if isinstance(value, str):
        with contextlib.suppress(json.JSONDecodeError):
            return parse_json(value)
    return value


def _json_objects(name: str, value: Any) -> list[dict[str, Any]]:
    """Returns a list of objects for a value that is none, one or several, and may be written as JSON in a text."""
    objects = [_parsed_if_json(item) for item in _as_list(_parsed_if_json(value))]
    if not all(isinstance(item, dict) for item in objects):
        raise ValueError(f"`{name}` must be a list of JSON objects.")
    return objects


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool, or a call of one, in OpenAI's form: `{"type": "function", "function": {...}}`."""
    tool = _with_nested_json_parsed(tool)
    if isinstance(tool.get("function"), dict):
        return {"type": "function", **tool}
    return {"type": "function", "function": tool}


def _with_nested_json_parsed(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool with an object wherever one belongs and `datasets` has written JSON in a text instead."""
    parsed = dict(schema)
    for key in ("function", "parameters", "properties"):
        value = _parsed_if_json(schema.get(key))
        if not isinstance(value, dict):
            continue
        if key == "properties":
            parsed[key] = _tool_properties(value)
        else:
            parsed[key] = _with_nested_json_parsed(value)
    return parsed


def _tool_properties(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool's parameters by name, without the nulls that Arrow gives it for those of other tools."""
    properties = {}
    for name, stored_schema in stored.items():
        schema = _parsed_if_json(stored_schema)
        if isinstance(schema, dict):
            schema = _with_nested_json_parsed(schema)
        if schema is not None:
            properties[name] = schema
    return properties


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a call with its arguments as a mapping, which templates take. OpenAI writes them as JSON in a text."""
    call = _as_function(call)
    objects = _json_objects("arguments", call["function"].get("arguments"))
    arguments = objects[0] if objects else {}
    function = call["function"] | {"arguments": arguments}
    return call | {"function": function}
