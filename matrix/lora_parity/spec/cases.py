"""Case files: one JSON object a line."""

from __future__ import annotations

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.errors import InputError, nearest
from lora_parity.spec.document import read_text


@dataclass(frozen=True)
class Case:
    id: str
    #: Text, or chat messages.
    prompt: str | list[dict[str, Any]]
    expected: Any = None
    choices: list[str] | None = None


def read_cases(path: Path) -> list[Case]:
    cases: dict[str, Case] = {}
    # Not splitlines(): it also splits at characters that JSON allows inside a string.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", read_text(path)), 1):
        if not line.strip():
            continue
        try:
            case = _case(json.loads(line), f"case-{len(cases) + 1}")
            if case.id in cases:
                raise ValueError(f"the id `{case.id}` is used twice.")
        except json.JSONDecodeError as error:
            raise InputError(
                f"{path}:{number}: not valid JSON: {error.msg} at column {error.colno}. "
                'Write one object a line, like {"prompt": "..."}.'
            ) from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}:{number}: {error}") from error
        cases[case.id] = case
    if not cases:
        raise InputError(f"{path}:1: this file holds no case.")
    return list(cases.values())


def _case(row: Any, default_id: str) -> Case:
    if not isinstance(row, dict):
        raise ValueError('a case is one object on a line of its own, like {"prompt": "..."}.')
    # GSM8K's and MMLU's names.
    if "question" in row and "prompt" not in row and "messages" not in row:
        row = {"expected": row.get("answer"), **row, "prompt": row["question"]}
    prompt: Any = row.get("prompt")
    messages: Any = row.get("messages")
    if "prompt" not in row and "messages" not in row:
        hints = [
            f" Did you mean `{name}` for `{key}`?" for key in row if (name := nearest(key, ["prompt", "messages"]))
        ]
        raise ValueError(f"a case needs `prompt` or `messages`.{''.join(hints[:1])}")
    if prompt is not None and messages is not None:
        raise ValueError("a case has `prompt` or `messages`, not both.")
    if messages is None and not (isinstance(prompt, str) and prompt):
        raise ValueError("`prompt` must be text, and not empty.")
    if prompt is None and not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
        raise ValueError("`messages` must be a list of objects, each with text for `role` and `content`.")
    try:
        json.dumps(row, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("this case holds half of a surrogate pair, which no tokenizer accepts.") from error
    name = default_id if row.get("id") is None else str(row["id"])
    return Case(name, prompt or messages, row.get("expected"), _choices(row.get("choices")))


def _choices(given: Any) -> list[str] | None:
    if given is None:
        return None
    if not (isinstance(given, list) and given[1:] and all(type(c) in (str, int, float) and c != "" for c in given)):
        raise ValueError("`choices` must be a list of at least two texts, none of them empty.")
    return [str(choice) for choice in given]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def sample(cases: list[Case], most: int) -> list[Case]:
    """At most `most` cases, the same ones each time, in the file's order."""
    generator = random.Random(0)
    # random() is the one method whose sequence Python promises to keep.
    drawn = sorted(range(len(cases)), key=lambda _: generator.random())[:most]
    return [cases[index] for index in sorted(drawn)]
