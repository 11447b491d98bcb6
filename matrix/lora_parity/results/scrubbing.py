"""Takes credentials, private addresses and home paths out of all that is written to a result folder."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from lora_parity.results.values import Matrix

T = TypeVar("T")

SECRET = "<secret>"
ADDRESS = "<url>"
HOST = "<host>"
SECRET_NAME = re.compile(r"(?i)(^|[_.-])(token|secret|pass(wd|word)?|key|apikey|credentials?|auth(orization)?)$")
#: Short values, and special tokens such as <|endoftext|>, are settings and not secrets.
SECRET_VALUE = re.compile(r"(?![<\[])(?!\d+$).{6,}")
ADDRESS_NAME = re.compile(r"(?i)index|proxy|endpoint|find_links|docker_host")
#: How the hub, forges, indexes, clouds and model servers start their tokens.
TOKEN_STARTS = ("hf_", "ghp_", "gho_", "ghs_", "ghu_", "github_pat_", "glpat-", "pypi-", "sk-", "AKIA")
TOKEN = re.compile(rf"\b(?:{'|'.join(TOKEN_STARTS)})(?=[\w-]*[A-Za-z0-9]{{16}})[\w-]+|(?<=Bearer )[\w.~+/=-]{{8,}}")
URL = re.compile(
    r"\b(?!file:)([a-z][a-z0-9]*://)(?:[^/\s\"'<>]*@)?([^/\s\"'<>`?#)]+)((?:/[^\s\"'<>`)]*)?)(?:\?[^\s\"'<>`)]*)?"
)
#: The end of an address that says which wheel or commit it is.
KEPT_END = re.compile(r"(/[^/]+\.whl|@[0-9a-f]{7,40})?[.,:;]?$")
PUBLIC_HOST = "github.com"
HOMES = r"/(?:home|Users)/[^/\s\"':]+"


class Scrubber:
    """Knows the secrets among this process's variables and a matrix's settings by their names."""

    def __init__(self, matrix: Matrix) -> None:
        named = [*os.environ.items(), *_settings(matrix)]
        secrets = {value for name, value in named if SECRET_NAME.search(name) and SECRET_VALUE.fullmatch(value)}
        addresses = (value for name, value in named if ADDRESS_NAME.search(name))
        hosts = {found[2].rsplit(":", 1)[0] for value in addresses for found in URL.finditer(value)}
        private = {host for host in hosts if "." in host and host not in (PUBLIC_HOST, "127.0.0.1")}
        known = dict.fromkeys(private, HOST) | dict.fromkeys(secrets - {SECRET}, SECRET)
        self._known = sorted(known.items(), key=lambda pair: -len(pair[0]))
        home = os.path.expanduser("~").rstrip("/")
        self._homes = re.compile(rf"(?<![\w.~-])(?:{HOMES}{f'|{re.escape(home)}' if home else ''})(?![\w.-])")
        # A known value is looked for by its longest piece that JSON writes as it is.
        pieces = (max(re.split(r'[^ -~]|["\\]', value), key=len) for value in (*known, home or "/home/"))
        self._marks = ("://", "/home/", "/Users/", "Bearer ", "host=", *TOKEN_STARTS, *pieces)
        self.text = functools.lru_cache(maxsize=1 << 14)(self._text)

    def suspects(self, text: str) -> bool:
        """A quick look, at text or at its JSON."""
        return any(mark in text for mark in self._marks)

    def _text(self, text: str) -> str:
        if not self.suspects(text):
            return text
        text = re.sub(r"(?<=\bhost=')[^']+", HOST, URL.sub(_address, text))
        for value, stand_in in self._known:
            text = text.replace(value, stand_in)
        return self._homes.sub("~", TOKEN.sub(SECRET, text))

    def value(self, value: T) -> T:
        """With all text in it scrubbed, at any depth."""
        found: Any = value
        if isinstance(value, str):
            found = self.text(value)
        elif isinstance(value, (list, tuple)):
            found = type(value)(map(self.value, value))
        elif isinstance(value, dict):
            found = {self.value(key): self.value(item) for key, item in value.items()}
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            found = type(value)(**{name: self.value(item) for name, item in vars(value).items()})
        return found  # type: ignore[no-any-return]


def _address(found: re.Match[str]) -> str:
    scheme, host, path = found[1], found[2], re.split(r"[?#]", found[3])[0]
    end = KEPT_END.search(path)
    return scheme + host + path if host == PUBLIC_HOST else ADDRESS + (end[0] if end else "")


def _settings(matrix: Matrix) -> Iterable[tuple[str, str]]:
    def named(values: Mapping[str, Any]) -> Iterable[tuple[str, str]]:
        for name, value in values.items():
            yield from named(value) if isinstance(value, dict) else [(name, value)] * isinstance(value, str)

    parts = (
        part for cell in matrix.measurements for part in (cell.axes, cell.settings["env"], cell.settings["options"])
    )
    return {pair for part in parts for pair in named(part)}
