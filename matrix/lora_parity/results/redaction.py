"""Takes prompts, images, outputs and token ids out of results, for `--redact`."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, Final, TypeVar

from pydantic import ValidationError

from lora_parity.core.cache import digest
from lora_parity.results.causes import CAUSES
from lora_parity.results.cells import Cell
from lora_parity.results.command_values import CommandValue, with_values_changed
from lora_parity.results.findings import Diagnosis, Finding, Risk
from lora_parity.results.model import Boundary, Matrix
from lora_parity.results.searches import Search, SearchBoundary, SearchResult
from lora_parity.results.shapes import NeedKeys, PublicFields, PublicFigures, ReferenceKeys, RemedyKeys, SubjectKeys
from lora_parity.results.stored import StoredObject
from lora_parity.results.wording import LEFT_OUT, REASONS, coded_cause, reason_text

AnyMatrix = TypeVar("AnyMatrix", bound=Matrix)
Worded = TypeVar("Worded", Finding, Risk, Boundary)

# What `--redact` keeps of each dict that could hold a prompt, an output or a token id. Any other key is left out.
PUBLIC_FIGURES = frozenset(PublicFigures.__annotations__)
PUBLIC_FIELDS = frozenset(PublicFields.__annotations__)
PUBLIC_SUBJECT = frozenset(SubjectKeys.__annotations__)
PUBLIC_REFERENCE = {*ReferenceKeys.__annotations__, "lock", "packages", "settings", "script"}
PUBLIC_REMEDY: Final = ("removed", "served_as", "folder", "repairs")
PUBLIC_EVIDENCE = {"lock"}
PUBLIC_OF_GGUF = {"type", "bytes", "context"}
PUBLIC_LOADED = {
    "precision",
    "versions",
    "dtype",
    "cuda",
    "attention",
    "tokenizer",
    "padding_side",
    "autocast",
    "positions",
    "kernels",
}
#: Of the values in a server's command, names, numbers and paths are kept. A template, a sentence or JSON is not.
PUBLIC_VALUE = re.compile(r"([\w@%&+=:,./~<>-]|\$\{\w+\})*|[0-9. ]+", re.ASCII)
#: A need has all the values of its flag in one text. These are known to be names.
PUBLIC_LIST = re.compile(r"--[\w-]*modules [\w. ]+", re.ASCII)
#: A flag or a variable of such a name takes a prompt or token ids, however plain they look.
PRIVATE_NAME = re.compile(r"(?i)prompt$|system|stop|token[_-]ids?\b")
#: This stands for any other value. Its digits keep two commands apart that differ in nothing else.
REDACTED_VALUE = re.compile(r"<redacted-[0-9a-f]{4}>")
#: With these statuses no engine ran, so nothing that an engine said can be in the cell's reason.
BEFORE_ANY_CASE = ("unresolvable", "skipped", "build_failed")


def redacted(matrix: AnyMatrix) -> AnyMatrix:
    """Returns the matrix without prompts, images, outputs and token ids.

    Of the parts that could hold any, only what is known to be safe is kept.
    """
    # This comes first, since causes are worded again from their flags' values.
    matrix = with_values_changed(matrix, _public_value)
    changes: dict[str, Any] = {
        "cells": [_redacted_cell(cell) for cell in matrix.cells],
        "boundaries": [_redacted_boundary(boundary) for boundary in matrix.boundaries],
        "subject": _only(PUBLIC_SUBJECT, matrix.subject),
        "reference": _only(PUBLIC_REFERENCE, matrix.reference),
        "redacted": True,
    }
    if isinstance(matrix, SearchResult):
        changes["search"] = _redacted_search(matrix.search)
    public: AnyMatrix = _without_extra(dataclasses.replace(matrix, **changes))
    return public


def _public_value(value: CommandValue) -> str:
    """Returns a value in a server's command if it is known to be safe, and else what stands for it."""
    if REDACTED_VALUE.fullmatch(value.text):
        return value.text
    is_plain = PUBLIC_VALUE.fullmatch(value.text) or PUBLIC_LIST.fullmatch(f"{value.name} {value.text}")
    if is_plain and not PRIVATE_NAME.search(value.name):
        return value.text
    return f"<redacted-{digest(value.text)[:4]}>"


def _only(allowed: Collection[str], mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key in allowed}


def _left_out(text: str) -> str:
    """Returns what stands for a redacted text. An empty one stays empty."""
    return LEFT_OUT if text else ""


def _without_extra(value: Any) -> Any:
    """Returns a copy without the keys that a later release wrote, since nobody knows what those hold."""
    if isinstance(value, StoredObject):
        attributes = {name: _without_extra(item) for name, item in vars(value).items() if name != "extra"}
        return type(value)(**attributes)
    if isinstance(value, list):
        return [_without_extra(item) for item in value]
    return value


def _redacted_cause(cause: Diagnosis | None) -> Diagnosis | None:
    """Returns a cause worded again from its public fields. If its code is unknown, only its kind is kept."""
    if cause is None:
        return None
    if cause.code in CAUSES:
        return coded_cause(cause.code, **_only(PUBLIC_FIELDS, cause.fields))
    return Diagnosis(cause.kind, LEFT_OUT)


def _reworded(original: Worded) -> Worded:
    """Returns a copy with only its public fields and figures, whose reason and cause are worded again from those."""
    fields = _only(PUBLIC_FIELDS, original.fields)
    reason = reason_text(original.code, fields) if original.code in REASONS else _left_out(original.reason)
    changes: dict[str, Any] = {"reason": reason, "fields": fields, "cause": _redacted_cause(original.cause)}
    if isinstance(original, Finding | SearchBoundary):
        changes["figures"] = _only(PUBLIC_FIGURES, original.figures)
    return dataclasses.replace(original, **changes)


def _redacted_cell(cell: Cell) -> Cell:
    findings = {check: _reworded(finding) for check, finding in cell.checks.items()}
    return dataclasses.replace(
        cell,
        reason=_redacted_cell_reason(cell, findings),
        checks=findings,
        loaded=_redacted_loaded(cell.loaded),
        evidence=_only(PUBLIC_EVIDENCE, cell.evidence),
        cause=_redacted_cause(cell.cause),
        risks=[_redacted_risk(risk) for risk in cell.risks],
        outputs=[],
        images=[],
        needs=_redacted_needs(cell.needs),
        remedy=_redacted_remedy(cell.remedy) if cell.remedy else None,
        also=[_redacted_cell(other) for other in cell.also],
    )


def _redacted_needs(needs: list[NeedKeys]) -> list[NeedKeys]:
    return [NeedKeys(flag=need["flag"], value=need["value"], kind=need["kind"]) for need in needs]


def _redacted_remedy(remedy: RemedyKeys) -> RemedyKeys:
    """Returns a remedy without its reason, which may quote an answer, and with its causes worded again."""
    public = RemedyKeys(command=remedy["command"], proved=remedy["proved"])
    for key in PUBLIC_REMEDY:
        if key in remedy:
            public[key] = remedy[key]
    if "reason" in remedy:
        public["reason"] = LEFT_OUT
    if "added" in remedy:
        public["added"] = _redacted_needs(remedy["added"])
    if "causes" in remedy:
        public["causes"] = _redacted_stored_causes(remedy["causes"])
    return public


def _redacted_stored_causes(documents: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns causes that are held as JSON, redacted. What can't be read as a cause is left out."""
    redacted_documents = []
    for document in documents:
        with contextlib.suppress(ValidationError):
            if cause := _redacted_cause(Diagnosis.from_json(document)):
                redacted_documents.append(cause.to_json())
    return redacted_documents


def _redacted_cell_reason(cell: Cell, redacted_findings: dict[str, Finding]) -> str:
    """Returns what may be shown of a cell's reason.

    A cell has no code to word its reason from, so it takes the new words of the finding that its reason is a copy of.
    """
    if cell.status == "agree" or (cell.status in BEFORE_ANY_CASE and not cell.date):
        return cell.reason
    for check, finding in cell.checks.items():
        if finding.reason == cell.reason:
            return redacted_findings[check].reason
    return LEFT_OUT


def _redacted_loaded(loaded: dict[str, Any]) -> dict[str, Any]:
    redacted = _only(PUBLIC_LOADED, loaded)
    if "gguf" in loaded:
        redacted["gguf"] = _only(PUBLIC_OF_GGUF, loaded["gguf"])
    return redacted


def _redacted_risk(risk: Risk) -> Risk:
    risk = _reworded(risk)
    if risk.case is None and risk.cause:
        # A fault in the adapter's files has its cause's text as its reason.
        return dataclasses.replace(risk, reason=risk.cause.text)
    return risk


def _redacted_boundary(boundary: Boundary) -> Boundary:
    boundary = _reworded(boundary)
    if not isinstance(boundary, SearchBoundary):
        return boundary
    blame = boundary.blame
    if blame.cause == "unknown":
        blame = dataclasses.replace(blame, reason="Which package is to blame is not known.")
    return dataclasses.replace(boundary, hidden_by=dict.fromkeys(boundary.hidden_by, LEFT_OUT), blame=blame)


def _redacted_search(search: Search) -> Search:
    probes = [dataclasses.replace(probe, reason=_left_out(probe.reason)) for probe in search.tried]
    causes = [dataclasses.replace(cause, reason="agreement") for cause in search.causes]
    return dataclasses.replace(search, tried=probes, causes=causes)
