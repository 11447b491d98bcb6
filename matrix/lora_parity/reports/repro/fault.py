"""Finds a cell's fault in its records, and the fewest cases that show it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from lora_parity.core.checks import check_type, stressed
from lora_parity.core.errors import InputError
from lora_parity.reports.explanation import RecordJson
from lora_parity.results.folder import CASES_FILE, EVIDENCE, STRESS_FILE, Results
from lora_parity.results.model import Cell

#: The actions that take more than a short script, and so go through a copy of the harness.
REPLAYED = ("batch", "sample", "task")


@dataclass(frozen=True)
class Fault:
    check: str
    #: Each with its `id`, its `prompt` where that is known, and the `ids` that both sides are given.
    cases: list[dict[str, Any]]
    #: For the reference and for the cell, what its engine was called with.
    calls: list[dict[str, Any]]
    tolerance: dict[str, float]
    #: False if the fault shows only in a statistic over all cases, which the scripts don't compute.
    shows: bool


def find_fault(results: Results, reference: Cell, cell: Cell) -> Fault:
    unmeasured = [name for name, found in cell.checks.items() if found.status in ("not_run", "unsupported")]
    failing = cell.failed_checks or (unmeasured if cell.status in ("crashed", "timeout", "unsupported") else [])
    if not failing:
        raise InputError(f"The cell {cell.id} has the status {cell.status}, so there is no fault to reproduce.")
    check = failing[0]
    figures = cell.checks[check].figures
    stress = figures.get("stress_case")

    def record(side: Cell, name: str) -> RecordJson:
        path = side.evidence.get(stressed(stress, name) if stress else name)
        return results.json(path) if path else {"items": []}

    if not any(path.endswith(".json") for path in reference.evidence.values()):
        raise InputError(f"{results.folder} holds no records. Give the folder that the run wrote.")
    if stress:
        cases = [{"id": stress, "prompt": results.json(f"{EVIDENCE}/{STRESS_FILE}").get(stress)}]
    else:
        keys = ("id", "prompt", *["choices"] * (figures.get("match") == "choice"))
        cases = [{key: case[key] for key in keys} for case in results.json(f"{EVIDENCE}/{CASES_FILE}")]
    cases = [
        c | {"prompt": c["prompt"]["messages"], "tools": c["prompt"]["tools"]} if isinstance(c["prompt"], dict) else c
        for c in cases
    ]
    left, right = (record(side, check_type(check).records[-1]) for side in (reference, cell))
    prompts = record(reference, "prompt_ids")["items"] or record(reference, "base_scores")["items"]
    given = [item["ids"] for item in (left["items"] if check_type(check).repro_action == "score" else prompts)]
    if check == "text":
        answers = record(reference, "greedy")["items"] or [{"ids": []}] * len(given)
        given = [ids + answer["ids"] for ids, answer in zip(given, answers, strict=True)]
    cases = [case | {"ids": ids} for case, ids in zip(cases, given, strict=False)]
    tolerance = {name: figures["tolerance"].get(name, 0) for name in ("mean_abs", "max_abs") if "tolerance" in figures}
    if (action := check_type(check).repro_action) in REPLAYED:
        chosen = _own_cases(action, figures, cases, right if right["items"] else left)
    else:
        chosen = _fewest(cases, figures, left["items"], right["items"], tolerance) if action else None
    if chosen is None and action not in REPLAYED and (not right["items"] or cell.checks[check].adapter_is_idle):
        chosen = cases[:1]
    calls = [left.get("calls", {}), right.get("calls", {})]
    return Fault(check, chosen or cases, calls, tolerance, chosen is not None)


def _fewest(
    cases: list[dict[str, Any]], figures: dict[str, Any], left: list[Any], right: list[Any], limits: dict[str, float]
) -> list[dict[str, Any]] | None:
    """One case is enough: if the mean over all is too large, so is some case's own."""
    if differing := [case for case in cases if case["id"] in figures.get("differing", ())]:
        return [min(differing, key=lambda case: len(case["ids"]))]

    def excess(a: Any, b: Any) -> float:
        pairs = zip(a.get("logprobs", ()), b.get("logprobs", ()), strict=False)
        gaps = [float("inf") if None in pair else abs(pair[0] - pair[1]) for pair in pairs] or [0.0]
        return max(sum(gaps) / len(gaps) - limits["mean_abs"], max(gaps) - limits["max_abs"])

    scored = [(excess(a, b), case) for case, a, b in zip(cases, left, right, strict=False) if limits]
    worst = max(scored, key=lambda pair: pair[0], default=None)
    return [worst[1]] if worst and worst[0] > 0 else None


def _own_cases(
    action: str, figures: dict[str, Any], cases: list[dict[str, Any]], record: RecordJson
) -> list[Any] | None:
    """For the checks whose requests are not the script's. Older records don't say what they were asked."""
    asked = record.get("calls", {}).get("asked")
    if not asked:
        return None
    if action == "task":
        return [case for case in cases if case["id"] in figures.get("differing", ())][:1] or None
    if action == "batch":
        ways = figures.get("failed_ways", ["together"])
        longest: list[int] = max((case["ids"] for case in cases), key=len, default=[])
        batch = asked["inputs"][0]
        return [{"id": "batch", "prompt": None, "batch": batch, "ways": ways, "longest": longest or batch["long"]}]
    draws: Counter[tuple[int, ...]] = Counter()
    for item in record["items"]:
        draws[tuple(item["ids"])] += sum(count for _, count in item["counts"])
    return [
        {"id": f"place-{at}", "prompt": None, "ids": list(ids), "draws": n} for at, (ids, n) in enumerate(draws.items())
    ]
