"""Makes one prompt of a row, in any of the layouts of training data. No part of a prompt is dropped."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from lora_parity.core.errors import nearest
from lora_parity.spec.rows import loads

#: The columns that can hold a prompt. The first that a row has counts.
PROMPTS = ("prompt", "messages", "conversations", "instruction", "question", "text")
#: ShareGPT's names.
ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(("gpt", "chatgpt", "bard", "model"), "assistant")

PAIR = ("user", "assistant")

Messages = list[dict[str, Any]]
#: Text, chat messages, or `messages` with `tools`.
CasePrompt = str | Messages | dict[str, Any]


class Row(dict[str, Any]):
    """It knows which of its values have been used."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._taken: set[str] = set()

    def take(self, name: str) -> Any:
        self._taken.add(name)
        return self.get(name)

    def unused(self) -> list[str]:
        return [name for name, value in self.items() if name not in self._taken and value not in (None, "", [], {})]


def prompt_of(row: Row) -> tuple[CasePrompt, str | None]:
    """With the answer that ends a conversation. Raises ValueError."""
    there = [name for name in PROMPTS if name in row]
    if not there:
        hints = (f" Did you mean `{name}` for `{key}`?" for key in row if (name := nearest(key, PROMPTS[:2])))
        advice = next(hints, " Name your own under the spec's `cases`, as `columns` or in a `template`.")
        raise ValueError(f"a case needs `prompt` or `messages`.{advice}")
    filled = [name for name in there if row[name] is not None] or there
    # Datasets that have both repeat the first turn as `prompt`.
    name = next((name for name in ("messages", "conversations") if row.get(name)), filled[0])
    before, tools, answer = _earlier_turns(row), _tools(row.take("tools")), None
    if name in ("messages", "conversations") or (name == "prompt" and isinstance(row[name], list)):
        messages, answer = _conversation(name, row.take(name))
        if any(message["content"] == row.get("prompt") for message in messages):
            row.take("prompt")
    elif name == "instruction" or before or tools:
        messages = [{"role": "user", "content": _with_context(row, name)}]
    else:
        return _with_context(row, name), None
    messages = before[before[:1] == messages[:1] :] + messages
    return {"messages": messages, "tools": tools} if tools else messages, answer


def nonempty_text(name: str, value: Any) -> str:
    if not (isinstance(value, str) and value):
        raise ValueError(f"`{name}` must be text, and not empty.")
    return value


def answer_text(value: Any) -> Any:
    """An answer that is written as chat messages is the text of the last one."""
    turns = value if isinstance(value, list) else [value]
    is_chat = turns and all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in turns)
    return _message(turns[-1]).get("content") or None if is_chat else value


def _with_context(row: Row, name: str) -> str:
    """An instruction comes before what it is about, as in Alpaca and Dolly, and a question after it, as in SQuAD."""
    parts = [name, "input", "context"] if name == "instruction" else ["context", name]
    return "\n\n".join(nonempty_text(part, row[part]) for part in parts if row.take(part) or part == name)


def _earlier_turns(row: Row) -> Messages:
    names = (name for name in ("system", "system_prompt") if row.take(name))
    turns = [{"role": "system", "content": nonempty_text(name, row[name])} for name in names]
    history = row.take("history") or []
    for turn in history if isinstance(history, list) else [history]:
        # LLaMA-Factory writes each exchange as a pair.
        paired = isinstance(turn, list) and len(turn) == 2
        own = [{"role": role, "content": text} for role, text in zip(PAIR, turn, strict=True)] if paired else [turn]
        turns += _messages("history", own)
    return turns


def _messages(name: str, turns: Any) -> Messages:
    messages = list(map(_message, turns)) if isinstance(turns, list) else []
    if not (messages and all(isinstance(m.get(key), str) for m in messages for key in ("role", "content"))):
        keys = "`from` and `value`" if name == "conversations" else "`role` and `content`"
        raise ValueError(f"`{name}` must be a list of objects, each with text for {keys}.")
    return messages


def _conversation(name: str, turns: Any) -> tuple[Messages, str | None]:
    messages = _messages(name, turns)
    answered = messages[1:] and messages[-1]["role"] == "assistant"
    return (messages[:-1], messages[-1]["content"] or None) if answered else (messages, None)


def _message(turn: Any) -> dict[str, Any]:
    """As transformers' templates take it."""
    if not isinstance(turn, dict):
        return {}
    if turn.get("from") == "function_call":
        turn = {"role": "assistant", "tool_calls": _objects("function_call", turn.get("value"))}
    elif isinstance(turn.get("from"), str):
        turn = {"role": ROLES.get(turn["from"].lower(), turn["from"].lower()), "content": turn.get("value")}
    # A table gives every message all the keys that any has.
    message = {key: value for key, value in turn.items() if value is not None}
    if calls := _objects("tool_calls", message.pop("tool_calls", None)):
        message = {"content": ""} | message | {"tool_calls": list(map(_tool_call, calls))}
    if isinstance(parts := message.get("content"), list):
        message["content"] = "\n".join(map(_part_text, parts))
    return message


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        kind = part.get("type") if isinstance(part, dict) else None
        raise ValueError(f"a message has a part of the type `{kind}`, and this tool sends only text.")
    return text


def _objects(name: str, given: Any) -> list[dict[str, Any]]:
    """One or several, which may be written as JSON in a text."""
    with contextlib.suppress(json.JSONDecodeError):
        given = loads(given) if given and isinstance(given, str) else given
    found = [] if not given else given if isinstance(given, list) else [given]
    if not all(isinstance(one, dict) for one in found):
        raise ValueError(f"`{name}` must be a list of JSON objects.")
    return found


def _as_function(given: dict[str, Any]) -> dict[str, Any]:
    if isinstance(given.get("function"), dict):
        return {"type": "function", **given}
    return {"type": "function", "function": given}


def _tool_call(given: dict[str, Any]) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON in a text, and templates take a mapping."""
    call = _as_function(given)
    arguments = next(iter(_objects("arguments", call["function"].get("arguments"))), {})
    return call | {"function": call["function"] | {"arguments": arguments}}


def _tools(given: Any) -> list[dict[str, Any]]:
    return list(map(_as_function, _objects("tools", given)))
