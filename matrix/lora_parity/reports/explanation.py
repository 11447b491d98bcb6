"""All the evidence for one cell, gathered from a result folder."""

from __future__ import annotations

import dataclasses
from typing import Any

from lora_parity.ladder import STRESS, stressed
from lora_parity.reports.worst import Record, record_of, worst_cases
from lora_parity.results.folder import CASES_FILE, EVIDENCE
from lora_parity.results.reading import Results, pins_in

Cell = dict[str, Any]


def explanation(results: Results, name: str | None) -> dict[str, Any]:
    with results.checked():
        cell = results.cell(name)
        sides = results.reference_of(cell), cell
        records = [_records(results, side) for side in sides]
        warnings = [dict.fromkeys(w for record in own.values() for w in record["warnings"]) for own in records]
        return {
            "cell": cell,
            "reference": {key: sides[0][key] for key in ("id", "label")},
            "worst_cases": _worst(results, cell, *records),
            "settings": _differences(*(_settings(side) for side in sides)),
            "lock": _differences(*(_pins(results, side) for side in sides)),
            "warnings": {
                "reference": [warning for warning in warnings[0] if warning not in warnings[1]],
                "cell": [warning for warning in warnings[1] if warning not in warnings[0]],
            },
        }


def _records(results: Results, cell: Cell) -> dict[str, Record]:
    return {name: results.json(path) for name, path in cell["evidence"].items() if path.endswith(".json")}


def _shown(cell: Cell) -> list[tuple[str, str | None]]:
    """Checks, each with a stress case or none: those with a cause of their own, and the answers that change."""
    checks = cell["checks"]
    own = [name for name, found in checks.items() if found.get("cause", {}).get("kind") not in (None, "follows")]
    own += [name for name in ("generation", "greedy") if checks.get(name, {}).get("differing")][:1]
    own = own or [name for name in ("adapter", "base") if name in checks][:1]
    shown = [(name, checks[name].get("stress_case")) for name in checks if name in own]
    risks = [(risk["check"], risk["case"]) for risk in cell.get("risks", ())]
    return shown + [(check, case) for check, case in risks if any(f"{STRESS}{case}/" in n for n in cell["evidence"])]


def _worst(results: Results, cell: Cell, left: dict[str, Record], right: dict[str, Record]) -> list[dict[str, Any]]:
    if not right:
        return []
    cases = [case["id"] for case in results.json(f"{EVIDENCE}/{CASES_FILE}")]
    found = []
    for check, stress_case in _shown(cell):
        name = record_of(check)
        name = stressed(stress_case, name) if name and stress_case else name
        pair = (right if check == "batch" else left).get(str(name)), right.get(str(name))
        if pair[0] and pair[1] and pair[0]["outcome"] == pair[1]["outcome"] == "ok":
            names = [stress_case] if stress_case else cases
            found += worst_cases(check, cell["checks"][check], pair[0], pair[1], names)
    return [dataclasses.asdict(worst) for worst in found]


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def _settings(cell: Cell) -> dict[str, Any]:
    loaded = {name: value for name, value in cell["loaded"].items() if name != "versions"}
    return _flat({"engine": cell["engine"], **cell["settings"], "loaded": loaded, "shims": cell["shims"]})


def _pins(results: Results, cell: Cell) -> dict[str, str]:
    if "lock" not in cell["evidence"]:
        return dict(cell["packages"])
    return pins_in(results.text(cell["evidence"]["lock"]))


def _differences(left: dict[str, Any], right: dict[str, Any]) -> list[dict[str, Any]]:
    names = (name for name in {**left, **right} if left.get(name) != right.get(name))
    return [{"name": name, "reference": left.get(name), "cell": right.get(name)} for name in names]
