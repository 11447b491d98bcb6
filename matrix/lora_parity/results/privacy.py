"""Keeps secrets out of all results, and with `--redact` also prompts, outputs and token ids."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar, cast

from lora_parity.core.cache import digest
from lora_parity.results.causes import CAUSES
from lora_parity.results.json_object import JsonObject
from lora_parity.results.mappings import PUBLIC_FIGURES, PublicFields, ReferenceKeys, SubjectKeys
from lora_parity.results.model import Boundary, Cell, Diagnosis, Finding, Matrix, Risk
from lora_parity.results.searches import SearchBoundary, SearchResult
from lora_parity.results.wording import LEFT_OUT, REASONS, coded_cause, reason_text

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
        urls = (cell.axes.get("url") for cell in matrix.measurements)
        self._servers = sorted({url for url in urls if isinstance(url, str) and URL.match(url)}, key=len, reverse=True)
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
        for url in self._servers:
            text = text.replace(url, server_name(url))
        text = re.sub(r"(?<=\bhost=')[^']+", HOST, URL.sub(_address, text))
        for value, stand_in in self._known:
            text = text.replace(value, stand_in)
        return self._homes.sub("~", TOKEN.sub(SECRET, text))

    def value(self, value: T) -> T:
        return with_text_changed(value, self.text)


def server_name(url: str) -> str:
    """What stands for a running server's address. It is the same in all results, and keeps two servers apart."""
    return f"<url-{digest(url)[:4]}>"


def with_text_changed(value: T, change: Callable[[str], str]) -> T:
    """At any depth."""
    found: Any = value
    if isinstance(value, str):
        found = change(value)
    elif isinstance(value, (list, tuple)):
        found = type(value)(with_text_changed(item, change) for item in value)
    elif isinstance(value, dict):
        found = {with_text_changed(key, change): with_text_changed(item, change) for key, item in value.items()}
    elif isinstance(value, JsonObject):
        found = type(value)(**{name: with_text_changed(item, change) for name, item in vars(value).items()})
    return cast(T, found)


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


M = TypeVar("M", bound=Matrix)
Worded = TypeVar("Worded", Finding, Risk, Boundary)

#: No engine ran, so nothing that it said can be in the reason.
BEFORE_ANY_CASE = ("unresolvable", "skipped", "build_failed")
SUBJECT = tuple(SubjectKeys.__annotations__)
REFERENCE = (*ReferenceKeys.__annotations__, "lock", "packages", "settings", "script")
LOADED = ("versions", "dtype", "cuda", "attention", "tokenizer", "padding_side", "autocast", "positions", "kernels")


def redacted(matrix: M) -> M:
    """Without prompts, outputs and token ids. Of what could hold any, only what is known to be safe is kept."""
    changes: dict[str, Any] = {"cells": list(map(_redacted_cell, matrix.cells)), "redacted": True}
    changes["boundaries"] = list(map(_redacted_boundary, matrix.boundaries))
    changes["subject"] = _only(SUBJECT, matrix.subject)
    changes["reference"] = _only(REFERENCE, matrix.reference)
    if isinstance(matrix, SearchResult):
        search = matrix.search
        changes["search"] = dataclasses.replace(
            search,
            tried=[dataclasses.replace(probe, reason=probe.reason and LEFT_OUT) for probe in search.tried],
            causes=[dataclasses.replace(cause, reason="agreement") for cause in search.causes],
        )
    return cast(M, _without_extra(dataclasses.replace(matrix, **changes)))


def _only(names: Collection[str], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _without_extra(value: Any) -> Any:
    """Nobody knows what the keys of a later release hold."""
    if isinstance(value, JsonObject):
        return type(value)(**{name: _without_extra(item) for name, item in vars(value).items() if name != "extra"})
    return list(map(_without_extra, value)) if isinstance(value, list) else value


def _redacted_cause(cause: Diagnosis | None) -> Diagnosis | None:
    if cause and cause.code in CAUSES:
        return coded_cause(cause.code, **_only(PublicFields.__annotations__, cause.fields))
    return cause and Diagnosis(cause.kind, LEFT_OUT)


def _reworded(found: Worded) -> Worded:
    """Its reason and cause, worded again from their public fields alone."""
    fields = _only(PublicFields.__annotations__, found.fields)
    reason = reason_text(found.code, fields) if found.code in REASONS else found.reason and LEFT_OUT
    changes: dict[str, Any] = {"reason": reason, "fields": fields, "cause": _redacted_cause(found.cause)}
    if isinstance(found, Finding | SearchBoundary):
        changes["figures"] = _only(PUBLIC_FIGURES, found.figures)
    return dataclasses.replace(found, **changes)


def _redacted_cell(cell: Cell) -> Cell:
    checks = {name: _reworded(finding) for name, finding in cell.checks.items()}
    own = (checks[name].reason for name, finding in cell.checks.items() if finding.reason == cell.reason)
    risks = map(_reworded, cell.risks)
    return dataclasses.replace(
        cell,
        reason=cell.reason
        if cell.status == "agree" or (cell.status in BEFORE_ANY_CASE and not cell.date)
        else next(own, LEFT_OUT),
        checks=checks,
        loaded=_only(LOADED, cell.loaded),
        evidence=_only(["lock"], cell.evidence),
        cause=_redacted_cause(cell.cause),
        risks=[dataclasses.replace(r, reason=r.cause.text) if r.case is None and r.cause else r for r in risks],
        outputs=[],
        also=list(map(_redacted_cell, cell.also)),
    )


def _redacted_boundary(boundary: Boundary) -> Boundary:
    found = _reworded(boundary)
    if not isinstance(found, SearchBoundary):
        return found
    blame = found.blame
    if blame.cause == "unknown":
        blame = dataclasses.replace(blame, reason="Which package is to blame is not known.")
    return dataclasses.replace(found, hidden_by=dict.fromkeys(found.hidden_by, LEFT_OUT), blame=blame)
