"""Gathers all the evidence for one cell from a result folder, as the document that `explain` returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypedDict

from lora_parity.core.checks import STRESS, check_type, stressed
from lora_parity.reports import verdict
from lora_parity.reports.subjects import subject_keys
from lora_parity.reports.worst_cases import MOST_CASES, RecordJson, WorstCase, worst_cases
from lora_parity.results.cells import Cell
from lora_parity.results.folder import CASES_FILE, EVIDENCE, Results, pins_in
from lora_parity.results.wording import images_text

#: A cell's records, by their names.
RecordsByName = Mapping[str, RecordJson]


class SideBySide(TypedDict):
    """A setting or package, with its value on each side. The value is None on a side that lacks it."""

    name: str
    reference: object
    cell: object


def explanation(results: Results, name: str | None) -> dict[str, Any]:
    """Returns a cell with its worst cases, its crash, and all in which its run differs from the reference's."""
    with results.checked():
        cell = results.cell(name)
        reference = results.reference_of(cell)
        reference_records = _records(results, reference)
        cell_records = _records(results, cell)
        reference_warnings = _warnings(reference_records)
        cell_warnings = _warnings(cell_records)
        worst = _worst_cases_of_cell(results, cell, reference_records, cell_records)
        return {
            "cell": cell.to_json(),
            "reference": {"id": reference.id, "label": reference.label},
            **subject_keys(results.matrix.subject),
            "worst_cases": [dataclasses.asdict(case) for case in worst],
            **_images(results, cell, reference_records, cell_records),
            "settings": _differences(_settings(reference), _settings(cell)),
            "lock": _differences(_pins(results, reference), _pins(results, cell)),
            "traceback": _first_traceback(cell_records),
            "warnings": {
                "reference": [warning for warning in reference_warnings if warning not in cell_warnings],
                "cell": [warning for warning in cell_warnings if warning not in reference_warnings],
            },
        }


def _records(results: Results, cell: Cell) -> RecordsByName:
    return {name: results.json(path) for name, path in cell.evidence.items() if path.endswith(".json")}


def _warnings(records: RecordsByName) -> list[str]:
    """Returns the warnings in the records, each once."""
    warnings = []
    for record in records.values():
        warnings += record["warnings"]
    return list(dict.fromkeys(warnings))


def _first_traceback(records: RecordsByName) -> str | None:
    for record in records.values():
        traceback: str | None = record.get("traceback")
        if traceback:
            return traceback
    return None


def _checks_to_show(cell: Cell) -> list[tuple[str, str | None]]:
    """Returns the checks whose cases are worth showing, each with the stress case that it is about, or None.

    Those are the checks with a cause of their own and one whose answers change, or else one that compares logprobs.
    The risks whose records the folder has come after them.
    """
    checks = cell.checks
    chosen = {name for name, finding in checks.items() if verdict.stands_alone(finding.cause)}
    for name in ("generation", "greedy"):
        if name in checks and checks[name].figures.get("differing"):
            chosen.add(name)
            break
    if not chosen:
        chosen.add("adapter" if "adapter" in checks else "base")
    shown = [(name, finding.figures.get("stress_case")) for name, finding in checks.items() if name in chosen]
    for risk in cell.risks:
        if any(f"{STRESS}{risk.case}/" in record_name for record_name in cell.evidence):
            shown.append((risk.check, risk.case))
    return shown


def _worst_cases_of_cell(
    results: Results, cell: Cell, reference_records: RecordsByName, cell_records: RecordsByName
) -> list[WorstCase]:
    if not cell_records:
        return []
    case_ids = [case["id"] for case in results.json(f"{EVIDENCE}/{CASES_FILE}")]
    worst = []
    for check, stress_case in _checks_to_show(cell):
        kind = check_type(check)
        record_name = kind.records[-1]
        if stress_case:
            record_name = stressed(stress_case, record_name)
        right = cell_records.get(record_name)
        left = right if kind.held_to_itself else reference_records.get(record_name)
        if kind.by_case and left and right and left["outcome"] == right["outcome"] == "ok":
            cases = [stress_case] if stress_case else case_ids
            worst += worst_cases(check, cell.checks[check].figures, left, right, cases)
    return worst


def _images(
    results: Results, cell: Cell, reference_records: RecordsByName, cell_records: RecordsByName
) -> dict[str, list[SideBySide]]:
    """Returns, under `images`, what each side has made of a few cases' images. Those that differ are first."""
    if "images" not in reference_records or "images" not in cell_records:
        return {}
    # The cases with images come first.
    cases = results.json(f"{EVIDENCE}/{CASES_FILE}")
    rows = []
    for case, left, right in zip(
        cases, reference_records["images"]["items"], cell_records["images"]["items"], strict=False
    ):
        rows.append(
            SideBySide(name=case["id"], reference=images_text(left["images"]), cell=images_text(right["images"]))
        )
    differing = cell.checks["image"].figures.get("differing", ())
    rows.sort(key=lambda row: row["name"] not in differing)
    return {"images": rows[:MOST_CASES]}


def _settings(cell: Cell) -> dict[str, object]:
    """Returns all that the cell's engine was given and that it chose, but for versions, which the lock has."""
    loaded = {name: value for name, value in cell.loaded.items() if name != "versions"}
    return _flattened({"engine": cell.engine, **cell.settings, "loaded": loaded, "shims": cell.shims})


def _flattened(values: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    """Returns nested mappings as one, with dotted keys."""
    flat = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat.update(_flattened(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _pins(results: Results, cell: Cell) -> dict[str, str]:
    if "lock" not in cell.evidence:
        return dict(cell.packages)
    return pins_in(results.text(cell.evidence["lock"]))


def _differences(reference: Mapping[str, object], cell: Mapping[str, object]) -> list[SideBySide]:
    rows = []
    for name in {**reference, **cell}:
        if reference.get(name) != cell.get(name):
            rows.append(SideBySide(name=name, reference=reference.get(name), cell=cell.get(name)))
    return rows
