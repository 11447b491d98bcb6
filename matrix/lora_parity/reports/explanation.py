"""All the evidence for one cell, with the cases in which it differs most from the reference."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.core.checks import STRESS, check_type, stressed
from lora_parity.core.text import first_difference
from lora_parity.results.folder import CASES_FILE, EVIDENCE, Results, pins_in
from lora_parity.results.model import Cell

MOST_CASES = 3
#: Tokens shown on either side of the marked one; for text without tokens, characters.
AROUND = 10
CHARACTERS = 40

#: The content of a record's file.
RecordJson = Mapping[str, Any]


@dataclass(frozen=True)
class CaseView:
    """One side of a case."""

    name: str
    before: str
    #: None where this side has ended.
    token: str | None
    after: str
    logprob: float | None
    #: The likeliest tokens there, with their logprobs.
    top: list[tuple[str, float]]


@dataclass(frozen=True)
class WorstCase:
    check: str
    case: str
    position: int
    sides: list[CaseView]


def _view(name: str, item: Mapping[str, Any], pieces: Mapping[str, str], at: int) -> CaseView:
    if "ids" not in item:
        text = item["text"]
        before, after = text[max(0, at - CHARACTERS) : at], text[at + 1 : at + CHARACTERS]
        return CaseView(name, before, text[at : at + 1] or None, after, None, [])

    def spelled(ids: Sequence[int]) -> str:
        return "".join(pieces.get(str(token), f"<{token}>") for token in ids)

    ids, logprobs = item["ids"], item.get("logprobs", [])
    # Scores begin at the second token.
    scored = at - (len(ids) - len(logprobs))
    known = 0 <= scored < len(logprobs)
    return CaseView(
        name,
        spelled(ids[max(0, at - AROUND) : at]),
        spelled(ids[at : at + 1]) if at < len(ids) else None,
        spelled(ids[at + 1 : at + AROUND]),
        logprobs[scored] if known else None,
        [(spelled([token]), logprob) for token, logprob in item["top"][scored]] if known and item.get("top") else [],
    )


def _gaps(left: Mapping[str, Any], right: Mapping[str, Any]) -> list[float]:
    pairs = zip(left.get("logprobs", ()), right.get("logprobs", ()), strict=False)
    return [float("inf") if a is None or b is None else abs(a - b) for a, b in pairs]


def _place(left: Mapping[str, Any], right: Mapping[str, Any], limit: float) -> tuple[tuple[int, float], int] | None:
    """How bad the case is, and where it first differs: in its tokens, or else by more than the limit or the most."""
    key = "ids" if "ids" in left else "text"
    at = first_difference(left[key], right[key])
    if left[key] != right[key]:
        return (1, -at), at
    gaps = _gaps(left, right) if key == "ids" else []
    if not any(gaps):
        return None
    at = next((at for at, gap in enumerate(gaps) if gap > limit), gaps.index(max(gaps)))
    return (0, max(gaps)), at + len(left["ids"]) - len(gaps)


def _pairs(
    check: str, finding: Mapping[str, Any], left: RecordJson, right: RecordJson, cases: Sequence[str]
) -> Iterator[tuple[str, Any, Any]]:
    if check == "batch":
        (item,) = right["items"]
        for way in finding.get("failed_ways") or finding["ways"]:
            yield from ((f"prompt {at}, {way}", alone, sent) for at, (alone, sent) in enumerate(item[way], 1))
        return
    names = cases if len(cases) == len(right["items"]) else (f"case {at}" for at in itertools.count(1))
    yield from zip(names, left["items"], right["items"], strict=False)


def worst_cases(
    check: str, finding: Mapping[str, Any], left: RecordJson, right: RecordJson, cases: Sequence[str]
) -> list[WorstCase]:
    """`finding` holds the check's figures, and the records are the check's own."""
    limit = finding.get("tolerance", {}).get("max_abs", float("inf"))
    places = [(_place(a, b, limit), case, a, b) for case, a, b in _pairs(check, finding, left, right, cases)]
    ties = finding.get("near_ties", ())
    ranked = sorted(
        (((case not in ties, place[0]), place[1], case, a, b) for place, case, a, b in places if place),
        key=lambda entry: entry[0],
        reverse=True,
    )
    names = ("alone", "not alone") if check == "batch" else ("reference", "this run")
    pieces = {**left.get("pieces", {}), **right.get("pieces", {})}
    # Cases with one template can all part at the same place in it.
    found: dict[object, WorstCase] = {}
    for _, at, case, a, b in ranked:
        views = [_view(names[0], a, pieces, at), _view(names[1], b, pieces, at)]
        found.setdefault(tuple((view.before, view.token) for view in views), WorstCase(check, case, at, views))
        if len(found) == MOST_CASES:
            break
    return list(found.values())


def explanation(results: Results, name: str | None) -> dict[str, Any]:
    with results.checked():
        cell = results.cell(name)
        sides = results.reference_of(cell), cell
        records = [_records(results, side) for side in sides]
        warnings = [dict.fromkeys(w for record in own.values() for w in record["warnings"]) for own in records]
        return {
            "cell": cell.to_json(),
            "reference": {"id": sides[0].id, "label": sides[0].label},
            **({"miniature": small} if (small := results.matrix.subject.get("miniature")) else {}),
            "worst_cases": _worst(results, cell, *records),
            "settings": _differences(*(_settings(side) for side in sides)),
            "lock": _differences(*(_pins(results, side) for side in sides)),
            "traceback": next((own["traceback"] for own in records[1].values() if own.get("traceback")), None),
            "warnings": {
                "reference": [warning for warning in warnings[0] if warning not in warnings[1]],
                "cell": [warning for warning in warnings[1] if warning not in warnings[0]],
            },
        }


def _records(results: Results, cell: Cell) -> dict[str, RecordJson]:
    return {name: results.json(path) for name, path in cell.evidence.items() if path.endswith(".json")}


def _shown(cell: Cell) -> list[tuple[str, str | None]]:
    """Checks, each with a stress case or none: those with a cause of their own, and the answers that change."""
    checks = cell.checks
    own = [name for name, found in checks.items() if found.cause and found.cause.kind != "follows"]
    own += [name for name in ("generation", "greedy") if name in checks and checks[name].figures.get("differing")][:1]
    own += [name for name in ("adapter", "base") if name in checks and not own][:1]
    shown = [(name, checks[name].figures.get("stress_case")) for name in checks if name in own]
    return shown + [
        (r.check, r.case) for r in cell.risks if any(f"{STRESS}{r.case}/" in name for name in cell.evidence)
    ]


def _worst(
    results: Results, cell: Cell, left: dict[str, RecordJson], right: dict[str, RecordJson]
) -> list[dict[str, Any]]:
    if not right:
        return []
    cases = [case["id"] for case in results.json(f"{EVIDENCE}/{CASES_FILE}")]
    found = []
    for check, stress_case in _shown(cell):
        row = check_type(check)
        name = stressed(stress_case, row.records[-1]) if stress_case else row.records[-1]
        pair = (right if row.held_to_itself else left).get(name), right.get(name)
        if row.by_case and pair[0] and pair[1] and pair[0]["outcome"] == pair[1]["outcome"] == "ok":
            names = [stress_case] if stress_case else cases
            found += worst_cases(check, cell.checks[check].figures, pair[0], pair[1], names)
    return [dataclasses.asdict(worst) for worst in found]


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def _settings(cell: Cell) -> dict[str, Any]:
    loaded = {name: value for name, value in cell.loaded.items() if name != "versions"}
    return _flat({"engine": cell.engine, **cell.settings, "loaded": loaded, "shims": cell.shims})


def _pins(results: Results, cell: Cell) -> dict[str, str]:
    if "lock" not in cell.evidence:
        return dict(cell.packages)
    return pins_in(results.text(cell.evidence["lock"]))


def _differences(left: dict[str, Any], right: dict[str, Any]) -> list[dict[str, Any]]:
    names = (name for name in {**left, **right} if left.get(name) != right.get(name))
    return [{"name": name, "reference": left.get(name), "cell": right.get(name)} for name in names]
