"""Writes a chat template in Go's syntax, which Ollama takes, to match one in Jinja's.

Jinja can't be translated in general. But most templates only put fixed text between the messages, and that text shows
when sample chats are rendered.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lora_parity.models.tokenizer_facts import rendered

#: A sample message's content is its number between two characters that no template has.
_CONTENT = re.compile("\ue000\\d+\ue001")
_TURNS = ("user", "assistant", "user")


@dataclass(frozen=True)
class _Gaps:
    """The text that stands before each kind of message, and at the end."""

    first_user: str
    assistant: str
    later_user: str
    end: str
    #: They are None if the template takes no system message.
    system: str | None
    user_after_system: str | None

    def around(self, roles: Sequence[str]) -> list[str | None]:
        """Returns the texts around the messages of a chat with these roles."""
        before = {
            ("", "user"): self.first_user,
            ("", "system"): self.system,
            ("system", "user"): self.user_after_system,
            ("user", "assistant"): self.assistant,
            ("assistant", "user"): self.later_user,
        }
        return [*(before[pair] for pair in zip(["", *roles], roles, strict=False)), self.end]


def go_template(jinja: str, variables: Mapping[str, object], added_start: str = "") -> str | None:
    """Returns the template for chats without tools, or None if the text between messages is not fixed.

    `added_start` is the BOS token if Ollama adds one, which the template must then leave out.
    """

    def texts_around(roles: Sequence[str]) -> list[str] | None:
        contents = [f"\ue000{number}\ue001" for number in range(len(roles))]
        chat = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        text = rendered(jinja, chat, variables)
        if text is None or _CONTENT.findall(text) != contents:
            return None
        return _CONTENT.split(text.removeprefix(added_start))

    turns = texts_around(_TURNS)
    if turns is None:
        return None
    first_user, assistant, later_user, end = turns
    with_system = texts_around(("system", "user"))
    gaps = _Gaps(first_user, assistant, later_user, end, *(with_system[:2] if with_system else (None, None)))

    samples = [("user",), (*_TURNS, *_TURNS[1:])]
    if with_system:
        samples += [("system", "user"), ("system", *_TURNS)]
    if any(texts_around(roles) != gaps.around(roles) for roles in samples):
        return None
    return _written(gaps)


def _written(gaps: _Gaps) -> str:
    branches = [('eq .Role "assistant"', gaps.assistant), ('eq $last "assistant"', gaps.later_user)]
    if gaps.system is not None and gaps.user_after_system is not None:
        branches += [('eq .Role "system"', gaps.system), ('eq $last "system"', gaps.user_after_system)]
    template = '{{ $last := "" }}{{ range .Messages }}'
    for number, (condition, text) in enumerate(branches):
        keyword = "else if" if number else "if"
        template += "{{ " + f"{keyword} {condition}" + " }}" + _literal(text)
    template += "{{ else }}" + _literal(gaps.first_user) + "{{ end }}"
    return template + "{{ .Content }}{{ $last = .Role }}{{ end }}" + _literal(gaps.end)


def _literal(text: str) -> str:
    """Returns text that stays as it is in a template, and can't end the Modelfile's quotes."""
    escapes = {"{": '{{ "{" }}', '"': '{{ "\\x22" }}', "\r": '{{ "\\r" }}'}
    return re.sub(r'\{(?=\{|$)|"(?=""|"?$)|\r', lambda match: escapes[match[0]], text)
