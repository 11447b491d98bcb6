"""Results without prompts, outputs and token ids. Only text that is known to quote none of them is kept."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, TypeVar

from lora_parity.results.searches import Located, SearchResult
from lora_parity.results.values import Boundary, Cell, Diagnosis, Finding, Matrix, Risk

M = TypeVar("M", bound=Matrix)

LEFT_OUT = "the details are redacted"
#: The checks whose reasons hold only figures, unless they pass an engine's own words on.
IN_FIGURES = ("base", "adapter", "batch", "sampling", "task")
#: No engine ran, so nothing that it said can be in the reason.
BEFORE_ANY_CASE = ("unresolvable", "skipped", "build_failed", "agree")
#: The figures that are names, of cases or of the tool's own.
NAMES = ("differing", "near_ties", "worst_case", "stress_case", "unlike_tokenizer_file", "ways", "failed_ways", "match")
#: These causes quote text or ids, so they are told in other words.
RETOLD = {
    "template": "the chat templates differ",
    "bos_doubled": "one side starts with BOS twice",
    "bos_missing": "BOS is missing on one side",
    "bos_different": "the two start with different tokens",
    "stop_token": "one side runs on where the other stops",
    "generation_default": "only one side applies a generation default",
    "settings": "the two sides are given different models, adapters or settings",
}
LOADED = ("versions", "dtype", "cuda", "attention", "tokenizer", "padding_side", "autocast", "positions")


def redacted(matrix: M) -> M:
    changes: dict[str, Any] = {"cells": list(map(_cell, matrix.cells)), "redacted": True}
    changes["boundaries"] = list(map(_boundary, matrix.boundaries))
    if isinstance(matrix, SearchResult):
        search = matrix.search
        changes["search"] = dataclasses.replace(
            search,
            tried=[dataclasses.replace(probe, reason=probe.reason and LEFT_OUT) for probe in search.tried],
            causes=[dataclasses.replace(cause, reason="agreement") for cause in search.causes],
        )
    return dataclasses.replace(matrix, **changes)


def _cause(cause: Diagnosis | None) -> Diagnosis | None:
    if cause is None or cause.kind not in RETOLD:
        return cause
    return Diagnosis(cause.kind, RETOLD[cause.kind], "" if cause.kind == "stop_token" else cause.advice)


def _reason(check: str, reason: str) -> str:
    if not reason or (check in IN_FIGURES and "the engine " not in reason):
        return reason
    counted = re.match(
        r"(?:on the stress case [\w-]+, )?([a-z ]*\d+ of \d+ (?:answers change|cases)|logprobs while [\w ,.+-]*$)",
        reason,
    )
    return counted[0] if counted else LEFT_OUT


def _figures(figures: dict[str, Any]) -> dict[str, Any]:
    def is_kept(name: str, value: Any) -> bool:
        return name in (*NAMES, "tolerance") or name.endswith(("_interval", "_band")) or isinstance(value, (int, float))

    return {name: value for name, value in figures.items() if is_kept(name, value)}


def _finding(check: str, finding: Finding) -> Finding:
    judged = finding.status not in ("unsupported", "not_run")
    reason = _reason(check, finding.reason) if judged else finding.reason and LEFT_OUT
    return Finding(finding.status, reason, _figures(finding.figures), _cause(finding.cause))


def _cell(cell: Cell) -> Cell:
    checks = {name: _finding(name, finding) for name, finding in cell.checks.items()}
    own = (checks[name].reason for name, finding in cell.checks.items() if finding.reason == cell.reason)
    return dataclasses.replace(
        cell,
        reason=cell.reason if cell.status in BEFORE_ANY_CASE else next(own, LEFT_OUT),
        checks=checks,
        loaded={name: value for name, value in cell.loaded.items() if name in LOADED},
        evidence={name: path for name, path in cell.evidence.items() if name == "lock"},
        cause=_cause(cell.cause),
        risks=[
            Risk(risk.case, risk.check, _reason(risk.check, risk.reason), _cause(risk.cause)) for risk in cell.risks
        ],
        outputs=[],
        also=list(map(_cell, cell.also)),
    )


def _boundary(boundary: Boundary) -> Boundary:
    found = dataclasses.replace(boundary, reason=_reason(boundary.check, boundary.reason), cause=_cause(boundary.cause))
    if isinstance(found, Located):
        hidden = dict.fromkeys(found.hidden_by, LEFT_OUT)
        unknown = found.blame.cause == "unknown"
        blame = (
            dataclasses.replace(found.blame, reason="Which package is to blame is not known.")
            if unknown
            else found.blame
        )
        return dataclasses.replace(found, figures=_figures(found.figures), hidden_by=hidden, blame=blame)
    return found
