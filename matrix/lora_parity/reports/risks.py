"""Puts latent risks into words. Those are faults that the spec's cases don't show, and they change no status."""

from collections import defaultdict
from collections.abc import Hashable

from lora_parity.core.text import counted, some
from lora_parity.reports import verdict
from lora_parity.reports.statement import MOST_NAMED, Statement, noun_for
from lora_parity.reports.tables import name_of
from lora_parity.results.cells import Cell
from lora_parity.results.findings import Risk

RISKS_TITLE = "Latent risks, which change no status:"


def risk_statements(cells: list[Cell]) -> list[Statement]:
    """Returns one statement for all the risks that have one cause, whichever cases and runs show it."""
    groups: dict[Hashable, list[tuple[Cell, Risk]]] = defaultdict(list)
    for cell in cells:
        for risk in cell.risks:
            groups[_risk_identity(risk, cell)].append((cell, risk))
    return [_group_statement(sightings) for sightings in groups.values()]


def _risk_identity(risk: Risk, cell: Cell) -> Hashable:
    """Returns a key that is equal for risks that one statement can speak for."""
    # Results of the first release have no codes.
    reason = (risk.code, risk.fields.get("message")) if risk.code else risk.reason
    cause_kind = risk.cause.kind if risk.cause else None
    if risk.case is None:
        return risk.check, cause_kind, reason, cell.adapter
    return risk.check, cause_kind, reason


def _group_statement(sightings: list[tuple[Cell, Risk]]) -> Statement:
    first_cell, first_risk = sightings[0]
    if first_risk.case is None:
        advice = verdict.advice_sentences(first_risk.cause)
        return Statement(f"Adapter {first_cell.adapter}", first_risk.reason, tuple(advice))
    runs = list(dict.fromkeys(name_of(cell.label, cell.reference) for cell, _ in sightings))
    cases = list(dict.fromkeys(str(risk.case) for _, risk in sightings))
    where = f"in {some(runs, MOST_NAMED)}, on {noun_for(cases, 'case')} {some(cases, MOST_NAMED)}"
    cause = verdict.cause_sentences(first_risk.cause)
    return Statement(f"`{first_risk.check}` {where}", first_risk.reason, tuple(cause))


def brief_risk_statements(cells: list[Cell]) -> list[Statement]:
    """Returns one statement that only says where there are risks, or none if there is no risk."""
    risky_cells = [cell for cell in cells if cell.risks]
    if not risky_cells:
        return []
    places_by_check: dict[str, list[str]] = defaultdict(list)
    for cell in risky_cells:
        for risk in cell.risks:
            places_by_check[risk.check].append(risk.case or f"the files of adapter {cell.adapter}")
    parts = []
    for check, places in places_by_check.items():
        distinct_places = list(dict.fromkeys(places))
        parts.append(f"`{check}` on {some(distinct_places, MOST_NAMED)}")
    claim = f"Latent risks in {counted(len(risky_cells), 'cell')}, which change no status"
    return [Statement(claim, "; ".join(parts), ("`explain` shows them.",))]
