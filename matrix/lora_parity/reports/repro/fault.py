"""Which measurement shows a cell's fault, and the fewest cases that still do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lora_parity.errors import InputError
from lora_parity.ladder import LADDER, stressed
from lora_parity.reports.worst import Record
from lora_parity.results.folder import CASES_FILE, EVIDENCE, STRESS_FILE
from lora_parity.results.reading import Results
from lora_parity.results.values import Cell

#: The checks that a short script can make, each with what it has the engine do.
ACTIONS = {
    "tokens": "tokenize",
    "base": "score",
    "adapter": "score",
    "greedy": "generate",
    "generation": "generate",
    "text": "decode",
}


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

    def record(side: Cell, name: str) -> Record:
        path = side.evidence.get(stressed(stress, name) if stress else name)
        return results.json(path) if path else {"items": []}

    if not any(path.endswith(".json") for path in reference.evidence.values()):
        raise InputError(f"{results.folder} holds no records. Give the folder that the run wrote.")
    if stress:
        cases = [{"id": stress, "prompt": results.json(f"{EVIDENCE}/{STRESS_FILE}").get(stress)}]
    else:
        cases = [{"id": case["id"], "prompt": case["prompt"]} for case in results.json(f"{EVIDENCE}/{CASES_FILE}")]
    left, right = (record(side, LADDER[check][-1]) for side in (reference, cell))
    prompts = record(reference, "prompt_ids")["items"] or record(reference, "base_scores")["items"]
    given = [item["ids"] for item in (left["items"] if ACTIONS.get(check) == "score" else prompts)]
    if check == "text":
        answers = record(reference, "greedy")["items"] or [{"ids": []}] * len(given)
        given = [ids + answer["ids"] for ids, answer in zip(given, answers, strict=True)]
    cases = [case | {"ids": ids} for case, ids in zip(cases, given, strict=False)]
    tolerance = {name: figures["tolerance"].get(name, 0) for name in ("mean_abs", "max_abs") if "tolerance" in figures}
    chosen = _fewest(cases, figures, left["items"], right["items"], tolerance) if check in ACTIONS else None
    if chosen is None and (not right["items"] or "no effect" in cell.reason):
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
