"""Keeps secrets, private addresses and home folders out of all results."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from lora_parity.core.cache import digest
from lora_parity.results.command_values import CommandValue, with_values_changed
from lora_parity.results.model import Matrix
from lora_parity.results.stored import StoredObject

Value = TypeVar("Value")


# These stand where something private was.
SECRET = "<secret>"
ADDRESS = "<url>"
HOST = "<host>"

#: The name of a variable or a setting whose value is a secret.
SECRET_NAME = re.compile(r"(?i)(^|[_.-])(token|secret|pass(wd|word)?|key|apikey|credentials?|auth(orization)?)$")
#: Short values, and special tokens such as <|endoftext|>, are settings and not secrets.
SECRET_VALUE = re.compile(r"(?![<\[])(?!\d+$).{6,}")
#: In a server's command, a flag or a variable of such a name takes a key, however short that is.
KEY_NAME = re.compile(r"(?i)(api[_-]?key|(hf|hub|access|auth)[_-]token|password|secret)$")
#: vLLM takes several keys after this flag.
SEVERAL_KEYS = re.compile(r"--api[_-]key")
#: What stands in a key's place already: the stand-in, or a variable that has no value.
NO_KEY = re.compile(rf"('?{SECRET}'? ?)*|\$\{{\w+\}}")
#: A name and its text, in JSON that a flag takes.
JSON_SETTING = re.compile(r'"([\w.-]+)"\s*:\s*"([^"]+)"')
#: The name of a variable or a setting whose value may name a private host.
ADDRESS_NAME = re.compile(r"(?i)index|proxy|endpoint|find_links|docker_host")
#: How the hub, forges, indexes, clouds and model servers start their tokens.
TOKEN_STARTS = ("hf_", "ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "pypi-", "sk-", "AKIA")
TOKEN = re.compile(rf"\b(?:{'|'.join(TOKEN_STARTS)})(?=[\w-]*[A-Za-z0-9]{{16}})[\w-]+|(?<=Bearer )[\w.~+/=-]{{8,}}")
URL = re.compile(
    r"\b(?!file:)(?P<scheme>[a-z][a-z0-9]*://)"
    r"(?:[^/\s\"'<>]*@)?"  # A user and a password.
    r"(?P<host>[^/\s\"'<>`?#)]+)"
    r"(?P<path>(?:/[^\s\"'<>`)]*)?)"
    r"(?:\?[^\s\"'<>`)]*)?"  # A query.
)
#: A host as urllib3 names it in an error.
QUOTED_HOST = re.compile(r"(?<=\bhost=')[^']+")
#: The end of an address that says which wheel or commit it is.
KEPT_END = re.compile(r"(/[^/]+\.whl|@[0-9a-f]{7,40})?[.,:;]?$")
PUBLIC_HOST = "github.com"
HOMES = r"/(?:home|Users)/[^/\s\"':]+"


class Scrubber:
    """Takes secrets, private addresses and home folders out of text.

    Beside what looks like one, it knows the values of those of this process's variables, and of the matrix's settings
    and flags, whose names say that they are secrets or addresses.
    """

    def __init__(self, matrix: Matrix) -> None:
        command_values = _command_values(matrix)
        stand_ins = _stand_ins([*os.environ.items(), *_text_settings(matrix), *_command_settings(command_values)])
        home = os.path.expanduser("~").rstrip("/")
        # The longest go first, since one value may hold another.
        self._server_urls = sorted(_server_urls(matrix), key=len, reverse=True)
        self._stand_ins = {value: stand_ins[value] for value in sorted(stand_ins, key=len, reverse=True)}
        self._homes = _home_pattern(home)
        self._marks = ["://", "/home/", "/Users/", "Bearer ", "host=", "--api-key", "--hf-token", *TOKEN_STARTS]
        self._marks += {value.name for value in command_values if _is_key(value)}
        for value in (*stand_ins, home or "/home/"):
            self._marks.append(_longest_unescaped_piece(value))
        #: Returns a text scrubbed. It remembers, since a matrix repeats the same texts in many cells.
        self.text = functools.lru_cache(maxsize=1 << 14)(self._scrub)

    def suspects(self, text: str) -> bool:
        """Returns whether a text, or its JSON, may hold something to scrub. This is much faster than scrubbing."""
        return any(mark in text for mark in self._marks)

    def value(self, value: Value) -> Value:
        """Returns a copy of a value in which every text is scrubbed, and no server's command has a key."""
        return with_text_changed(with_values_changed(value, _without_key), self.text)

    def _scrub(self, text: str) -> str:
        if not self.suspects(text):
            return text
        for url in self._server_urls:
            text = text.replace(url, server_name(url))
        text = URL.sub(_public_part, text)
        text = QUOTED_HOST.sub(HOST, text)
        for value, stand_in in self._stand_ins.items():
            text = text.replace(value, stand_in)
        text = TOKEN.sub(SECRET, text)
        return self._homes.sub("~", text)


def server_name(url: str) -> str:
    """Returns what stands for a running server's address. It is the same in all results, and tells servers apart."""
    return f"<url-{digest(url)[:4]}>"


def with_text_changed(value: Value, change: Callable[[str], str]) -> Value:
    """Returns a copy of a value with `change` applied to every text in it, at any depth, and to the keys of dicts."""
    changed: Value = _change_texts(value, change)
    return changed


def _change_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, (list, tuple)):
        return type(value)(_change_texts(item, change) for item in value)
    if isinstance(value, dict):
        return {_change_texts(key, change): _change_texts(item, change) for key, item in value.items()}
    if isinstance(value, StoredObject):
        attributes = {name: _change_texts(item, change) for name, item in vars(value).items()}
        return type(value)(**attributes)
    return value


def _text_settings(matrix: Matrix) -> set[tuple[str, str]]:
    """Returns the name and value of each text among the cells' axes, variables and options."""
    settings: set[tuple[str, str]] = set()
    for cell in matrix.measurements:
        for mapping in (cell.axes, cell.settings["env"], cell.settings["options"], cell.setup.get("variables", {})):
            settings.update(_named_texts(mapping))
    return settings


def _command_values(matrix: Matrix) -> set[CommandValue]:
    """Returns each value in the cells' commands, needs and remedies."""
    values = set()

    def note(value: CommandValue) -> str:
        values.add(value)
        return value.text

    for cell in matrix.measurements:
        parts = {"command": cell.command, "not_measured": cell.not_measured}
        with_values_changed([parts, cell.axes, cell.needs, cell.remedy], note)
    return values


def _command_settings(values: set[CommandValue]) -> Iterator[tuple[str, str]]:
    """Yields the names and texts that may have to go from other texts too, such as a log that repeats a key."""
    for value in values:
        if _is_key(value):
            yield "key", value.text
        elif value.first and ADDRESS_NAME.search(value.name):
            yield value.name, value.text
        yield from JSON_SETTING.findall(value.text)


def _is_key(value: CommandValue) -> bool:
    """Tells whether a value in a server's command is a key."""
    if NO_KEY.fullmatch(value.text) or not (value.first or SEVERAL_KEYS.fullmatch(value.name)):
        return False
    if KEY_NAME.search(value.name):
        return True
    # Other such names may take numbers, as `--bucket-time-to-first-token` does.
    has_letter = re.search("[A-Za-z]", value.text)
    return bool(SECRET_NAME.search(value.name) and SECRET_VALUE.fullmatch(value.text) and has_letter)


def _without_key(value: CommandValue) -> str:
    return SECRET if _is_key(value) else value.text


def _named_texts(mapping: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yields each key whose value is a text, with that text, from nested dicts too."""
    for name, value in mapping.items():
        if isinstance(value, dict):
            yield from _named_texts(value)
        elif isinstance(value, str):
            yield name, value


def _stand_ins(settings: list[tuple[str, str]]) -> dict[str, str]:
    """Returns what is to replace each private host and each secret among these names and values."""
    hosts: list[str] = []
    secrets = []
    for name, value in settings:
        if ADDRESS_NAME.search(name):
            hosts.extend(_private_hosts(value))
        # The word `secret` must stay, or every stand-in would be replaced in its turn.
        if SECRET_NAME.search(name) and SECRET_VALUE.fullmatch(value) and value not in SECRET:
            secrets.append(value)
    return dict.fromkeys(hosts, HOST) | dict.fromkeys(secrets, SECRET)


def _private_hosts(text: str) -> Iterator[str]:
    """Yields the host of each address in a text, without its port, unless it gives nothing away."""
    for url in URL.finditer(text):
        host = url["host"].rsplit(":", 1)[0]
        if "." in host and host not in (PUBLIC_HOST, "127.0.0.1"):
            yield host


def _server_urls(matrix: Matrix) -> set[str]:
    """Returns the addresses of the running servers that the matrix measured."""
    urls = (cell.axes.get("url") for cell in matrix.measurements)
    return {url for url in urls if isinstance(url, str) and URL.match(url)}


def _home_pattern(home: str) -> re.Pattern[str]:
    """Returns a pattern for anyone's home folder in the usual places, and for this user's wherever it is."""
    homes = f"{HOMES}|{re.escape(home)}" if home else HOMES
    return re.compile(rf"(?<![\w.~-])(?:{homes})(?![\w.-])")


def _longest_unescaped_piece(value: str) -> str:
    """Returns the longest piece of a value that JSON writes as it is, by which the value can be looked for in JSON."""
    return max(re.split(r'[^ -~]|["\\]', value), key=len)


def _public_part(url: re.Match[str]) -> str:
    """Returns what may be shown of an address: of a private one, only the wheel or the commit that it names."""
    path = re.split(r"[?#]", url["path"])[0]
    if url["host"] == PUBLIC_HOST:
        return url["scheme"] + url["host"] + path
    end = KEPT_END.search(path)
    return ADDRESS + end[0] if end else ADDRESS
