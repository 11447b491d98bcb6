"""A server's command, taken apart into its flags, so that they can be read and changed."""

from __future__ import annotations

import dataclasses
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from lora_parity.core.errors import InputError
from lora_parity.core.servers import SECRET_FLAGS, SERVERS, ServerType
from lora_parity.core.versions import comparable
from lora_parity.spec.commands.written import WrittenCommand
from lora_parity.spec.serving.variables import SECRET, without_secrets

_FLAG_WORD = re.compile(r"--?(?P<name>[A-Za-z][\w-]*)(?:\.(?P<key>[\w.+-]+))?(?:=(?P<value>.*))?", re.DOTALL)
#: A flag whose name matches this takes no value.
_SWITCH = re.compile(r"^(enable|disable|no|enforce|trust|skip|allow|return|use)-")
#: This matches the name of a key in the JSON that a flag takes.
_NAME_OF_KEY = re.compile(r"(^|[._-])(key|secret|password|token|credentials?)$", re.IGNORECASE)
_USER_IN_ADDRESS = re.compile(r"://[^/@\s]+@")
#: A shorter start of a flag's name is not taken for the whole of it.
_SHORTEST_ABBREVIATION = 3


@dataclass(frozen=True)
class Flag:
    """One flag with its values."""

    #: Its usual name, without dashes in front, whichever spelling the user took.
    name: str
    values: tuple[str, ...] = ()
    #: The words as the user wrote them. There are none for a flag that the tool has made.
    written: tuple[str, ...] = ()
    #: For `--name.key value`, which sets one key of the flag's JSON, this is the key.
    key: str = ""

    @classmethod
    def of_keyword(cls, keyword: str, value: object) -> Flag:
        """Returns the flag that stands for a keyword argument of the engine's library."""
        name = keyword.replace("_", "-")
        if isinstance(value, bool):
            return cls(name if value else f"no-{name}")
        if isinstance(value, list):
            return cls(name, tuple(map(str, value)))
        return cls(name, (json.dumps(value) if isinstance(value, dict) else str(value),))

    @property
    def spelling(self) -> str:
        return f"--{self.name}.{self.key}" if self.key else f"--{self.name}"

    @property
    def words(self) -> tuple[str, ...]:
        return self.written or (self.spelling, *self.values)

    @property
    def text(self) -> str:
        return shlex.join(self.words)


@dataclass(frozen=True)
class ListedAdapter:
    """An adapter that a command gives its server."""

    name: str
    path: str
    #: The value of the flag that lists it.
    written: str


@dataclass(frozen=True)
class ServerCommand:
    """A command that starts one of the servers. It holds no key."""

    server: ServerType
    #: It has the program, the variables and the container. Its arguments are those below, as they were first read.
    source: WrittenCommand
    #: The model, if it stands before the flags and has none of its own.
    first_word: str | None
    flags: tuple[Flag, ...]

    @classmethod
    def parse(cls, written: WrittenCommand, where: str) -> ServerCommand:
        """Takes a command apart, and puts `<secret>` in the place of each key. Raises InputError."""
        program = " ".join([Path(written.program[0]).name, *written.program[1:]])
        server = next(server for server in SERVERS if server.package in program)
        loose_words, flags = _split(server, written.arguments)
        if len(loose_words) > 1:
            raise InputError(f"{where}: the command has {len(loose_words)} words that belong to no flag.")
        source = dataclasses.replace(written, arguments=(), variables=without_secrets(written.variables))
        command = cls(server, source, next(iter(loose_words), None), tuple(map(without_key, flags)))
        if not command.model:
            raise InputError(f"{where}: the command names no model.")
        # A key with a `$` in it leaves a part of itself among the names of unset variables.
        remaining_text = repr(dataclasses.replace(command.written, unset=frozenset()))
        unset = frozenset(name for name in written.unset if f"${{{name}}}" in remaining_text)
        return dataclasses.replace(command, source=dataclasses.replace(source, unset=unset))

    @classmethod
    def plain(cls, server: ServerType, model: str, folder: Path) -> ServerCommand:
        """Returns the command with which the server's docs serve a model. Its paths start from `folder`."""
        source = WrittenCommand(server.program, (), folder)
        if server.model_comes_first:
            return cls(server, source, model, ())
        return cls(server, source, None, (Flag(server.model_flag, (model,)),))

    def with_plain_adapter(self, name: str, path: str, version: str | None) -> ServerCommand:
        """Returns the command with one more adapter, as the docs of that release add it. None is the newest."""
        command = self
        for switch, releases in self.server.plain_switches.items():
            if is_among(version, releases) and not command.has(switch):
                command = command.with_flag(Flag(switch))
        listings = {adapter.name: adapter.written for adapter in self.adapters}
        listings[name] = self.listing(name, path)
        return command.with_flag(Flag(self.server.adapters_flag, tuple(listings.values())))

    def listing(self, name: str, path: str) -> str:
        """Returns the value that lists an adapter, with any further keys that the command has for that name."""
        before = next((_json_or_text(adapter.written) for adapter in self.adapters if adapter.name == name), None)
        further_keys = before if isinstance(before, dict) else {}
        # The servers would split the short form at a `,` or another `=`.
        if further_keys or re.search("[,=]", name + path):
            return json.dumps({**further_keys, **dict(zip(self.server.adapter_keys, (name, path), strict=True))})
        return f"{name}={path}"

    @property
    def arguments(self) -> list[str]:
        words = [self.first_word] if self.first_word else []
        for flag in self.flags:
            words += flag.words
        return words

    @property
    def words(self) -> list[str]:
        """The program and its arguments."""
        return [*self.source.program, *self.arguments]

    @property
    def written(self) -> WrittenCommand:
        return dataclasses.replace(self.source, arguments=tuple(self.arguments))

    def has(self, name: str) -> bool:
        return any(flag.name == name for flag in self.flags)

    def values(self, name: str) -> tuple[str, ...]:
        """Returns a flag's values. If it is given twice, the last counts, as it does for the server."""
        return next((flag.values for flag in reversed(self.flags) if flag.name == name), ())

    def value(self, name: str) -> str | None:
        return next(iter(self.values(name)), None)

    def mapping(self, name: str) -> dict[str, Any]:
        """Returns what a flag that takes JSON sets. The server itself says what is wrong with one that is no JSON."""
        mapping: dict[str, Any] = {}
        for flag in self.flags:
            if flag.name != name or not flag.values:
                continue
            content = _json_or_text(flag.values[0])
            if flag.key:
                mapping[flag.key] = content
            elif isinstance(content, dict):
                mapping.update(content)
        return mapping

    @property
    def model(self) -> str:
        return self.first_word or self.value(self.server.model_flag) or ""

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names under which the server answers with its base model."""
        return self.values("served-model-name") or (self.model,)

    @property
    def adapters(self) -> list[ListedAdapter]:
        return [self._listed(value) for value in self.values(self.server.adapters_flag)]

    def _listed(self, value: str) -> ListedAdapter:
        content = _json_or_text(value)
        name_key, path_key = self.server.adapter_keys
        if isinstance(content, dict):
            return ListedAdapter(str(content.get(name_key)), str(content.get(path_key)), value)
        name, has_name, path = value.partition("=")
        return ListedAdapter(name, path if has_name else name, value)

    def request_name(self, adapter: str) -> str:
        """Returns the `model` with which a request gets the adapter that is listed under this name."""
        return self.server.request_name.format(model=self.model_names[0], adapter=adapter)

    def with_flag(self, new: Flag) -> ServerCommand:
        """Returns the command with the flag in the place of any of its name, or else at the end."""
        place = next((index for index, flag in enumerate(self.flags) if flag.name == new.name), len(self.flags))
        others = self.without(new.name).flags
        return dataclasses.replace(self, flags=(*others[:place], new, *others[place:]))

    def without(self, *names: str) -> ServerCommand:
        return dataclasses.replace(self, flags=tuple(flag for flag in self.flags if flag.name not in names))

    def without_lora(self) -> ServerCommand:
        """Returns the command with no flag about adapters. SGLang doesn't start with some of those and no adapter."""
        return self.without(*(flag.name for flag in self.flags if "lora" in flag.name))

    def with_model(self, model: str) -> ServerCommand:
        command = self.without("revision")
        if self.first_word is not None:
            return dataclasses.replace(command, first_word=model)
        return command.with_flag(Flag(self.server.model_flag, (model,)))


def is_among(version: str | None, releases: str) -> bool:
    """Returns whether a version is in a range of releases. None stands for the newest."""
    return SpecifierSet(releases).contains(comparable(version or "0"), prereleases=True)


def flags_in(server: ServerType, words: Sequence[str]) -> list[Flag]:
    """Returns the flags among some words."""
    return _split(server, words)[1]


def _split(server: ServerType, words: Sequence[str]) -> tuple[list[str], list[Flag]]:
    """Returns the words that belong to no flag, and the flags."""
    loose_words: list[str] = []
    flags: list[Flag] = []
    takes_more = False
    for word in words:
        if match := _FLAG_WORD.fullmatch(word):
            name = _usual_name(server, match["name"])
            values = () if match["value"] is None else (match["value"],)
            flags.append(Flag(name, values, (word,), match["key"] or ""))
            # Once the model is known, any word belongs to the flag before it.
            takes_more = not values and (bool(loose_words) or not _SWITCH.search(name))
        elif takes_more:
            last = flags[-1]
            flags[-1] = dataclasses.replace(last, values=(*last.values, word), written=(*last.written, word))
            has_model = loose_words or any(flag.name == server.model_flag for flag in flags)
            takes_more = bool(has_model) or last.name in server.list_flags
        else:
            loose_words.append(word)
    return loose_words, flags


def _usual_name(server: ServerType, spelling: str) -> str:
    """Returns the name of a flag that may have underscores, be an alias, or be cut short."""
    name = spelling.replace("_", "-")
    name = server.aliases.get(name, name)
    if name in server.known_flags or len(name) < _SHORTEST_ABBREVIATION:
        return name
    whole_names = {known for known in server.known_flags if known.startswith(name)}
    whole_names |= {known for alias, known in server.aliases.items() if alias.startswith(name)}
    return whole_names.pop() if len(whole_names) == 1 else name


def without_key(flag: Flag) -> Flag:
    """Returns the flag with `<secret>` in the place of any key among its values."""
    if flag.values and (re.search(SECRET_FLAGS, flag.name) or _NAME_OF_KEY.search(flag.key)):
        return Flag(flag.name, (SECRET,), key=flag.key)
    values = tuple(map(_value_without_key, flag.values))
    return flag if values == flag.values else Flag(flag.name, values, key=flag.key)


def _value_without_key(value: str) -> str:
    """Returns a flag's value without the user and password of an address, and without the keys in its JSON."""
    content = _json_or_text(value)
    if (masked := _json_without_keys(content)) != content and isinstance(content, dict | list):
        value = json.dumps(masked)
    return _USER_IN_ADDRESS.sub(f"://{SECRET}@", value)


def _json_without_keys(content: Any) -> Any:
    if isinstance(content, list):
        return [_json_without_keys(item) for item in content]
    if not isinstance(content, dict):
        return content
    return {name: SECRET if _is_key(name, item) else _json_without_keys(item) for name, item in content.items()}


def _is_key(name: str, content: Any) -> bool:
    """Returns whether JSON holds a key under that name. A tokenizer's `eos_token` and its like are none."""
    is_special_token = re.fullmatch(r"(bos|eos|pad|unk|sep|cls|mask|image|stop)_token", name)
    return bool(_NAME_OF_KEY.search(name)) and not is_special_token and not isinstance(content, bool | None)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
