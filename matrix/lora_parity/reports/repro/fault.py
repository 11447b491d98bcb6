"""Finds a cell's fault in its records, and the fewest cases that show it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lora_parity.core.checks import check_type, stressed
from lora_parity.core.errors import InputError
from lora_parity.reports.worst_cases import ItemJson, RecordJson, logprob_gaps
from lora_parity.results.cells import Cell
from lora_parity.results.folder import CASES_FILE, EVIDENCE, STRESS_FILE, Results

#: The actions that take more than a short script, and so go through a copy of the harness.
REPLAYED_ACTIONS = ("batch", "swap", "sample", "task")

#: What a chat may have beside its messages.
CHAT_KEYS = ("tools", "chat_template_kwargs")

#: An entry of the repro's cases.json. It has an `id`, a `prompt` where that is known, and what the check's action
#: needs, which is mostly the `ids` that both sides are given.
CaseJson = dict[str, Any]
#: What a record says that its engine was called with.
CallsJson = Mapping[str, Any]


@dataclass(frozen=True)
class Fault:
    """A cell's lowest failing check, with all that scripts need to show it."""

    check: str
    cases: list[CaseJson]
    reference_calls: CallsJson
    cell_calls: CallsJson
    #: The check's `mean_abs` and `max_abs`. It is empty for a check without a tolerance.
    tolerance: dict[str, float]
    #: This is False if the fault shows only in a statistic over all cases, which the scripts don't compute.
    shows: bool
    #: Whether the engines were started for cases with images.
    with_images: bool = False

    @property
    def action(self) -> str | None:
        """What a script has the engine do. It is None if no script can show the check."""
        return check_type(self.check).repro_action


@dataclass(frozen=True)
class _FaultRecords:
    """Reads the records in which a fault shows: those of the spec's cases, or those of one stress case."""

    results: Results
    stress_case: str | None

    def read(self, cell: Cell, name: str) -> RecordJson:
        """Returns one of the cell's records. One that was never written has no items."""
        if self.stress_case:
            name = stressed(self.stress_case, name)
        path = cell.evidence.get(name)
        return self.results.json(path) if path else {"items": []}


def find_fault(results: Results, reference: Cell, cell: Cell) -> Fault:
    """Returns the cell's fault. It is an error if the cell has none, or if the folder has no records."""
    check = _failing_check(cell)
    if not any(path.endswith(".json") for path in reference.evidence.values()):
        raise InputError(f"{results.folder} holds no records. Give the folder that the run wrote.")
    kind = check_type(check)
    finding = cell.checks[check]
    figures = finding.figures
    records = _FaultRecords(results, figures.get("stress_case"))
    prompts = _prompts(results, figures)
    left = records.read(reference, kind.records[-1])
    right = records.read(cell, kind.records[-1])
    given_ids = _given_ids(check, records, reference, left)
    cases = [case | {"ids": ids} for case, ids in zip(prompts, given_ids, strict=False)]
    tolerance = {}
    if "tolerance" in figures:
        tolerance = {name: figures["tolerance"].get(name, 0) for name in ("mean_abs", "max_abs")}

    chosen = None
    if kind.repro_action in REPLAYED_ACTIONS:
        chosen = _replayed_cases(kind.repro_action, figures, cases, right if right["items"] else left)
    else:
        if kind.repro_action:
            chosen = _one_telling_case(cases, figures, left["items"], right["items"], tolerance)
        # Any case shows that a run gives no answer, or that its adapter does nothing.
        if chosen is None and (not right["items"] or finding.adapter_is_idle):
            chosen = cases[:1]
    if chosen and kind.repro_action in ("batch", "swap", "sample") and "image" in cell.checks:
        # These have only ids, by which a script finds their images among the cases'.
        chosen[0]["chats"] = [case for case in cases if "images" in case]
    calls = left.get("calls", {}), right.get("calls", {})
    return Fault(
        check, chosen or cases, *calls, tolerance, shows=chosen is not None, with_images="image" in cell.checks
    )


def _failing_check(cell: Cell) -> str:
    """Returns the lowest check that differs, or else the lowest that a crash, a hang or a refusal kept from running."""
    for check in cell.failed_checks:
        # A script shows an answer that doesn't depend on the image by the scores, on the next rung.
        if cell.checks[check].code != "image_effect" or check == cell.failed_checks[-1]:
            return check
    if cell.status in ("crashed", "timeout", "unsupported"):
        for check, finding in cell.checks.items():
            if finding.status in ("not_run", "unsupported"):
                return check
    raise InputError(f"The cell {cell.id} has the status {cell.status}, so there is no fault to reproduce.")


def _prompts(results: Results, figures: Mapping[str, Any]) -> list[CaseJson]:
    """Returns the cases that a check with these figures ran on, as yet without their token ids."""
    cases = []
    if stress_case := figures.get("stress_case"):
        prompt = results.json(f"{EVIDENCE}/{STRESS_FILE}").get(stress_case)
        cases.append({"id": stress_case, "prompt": prompt})
    else:
        keys = ["id", "prompt", "images"]
        if figures.get("match") == "choice":
            keys.append("choices")
        for stored in results.json(f"{EVIDENCE}/{CASES_FILE}"):
            cases.append({key: stored[key] for key in keys if key in stored})
    for case in cases:
        prompt = case["prompt"]
        if isinstance(prompt, dict):
            case["prompt"] = prompt["messages"]
            case.update({key: prompt[key] for key in CHAT_KEYS if key in prompt})
    return cases


def _given_ids(check: str, records: _FaultRecords, reference: Cell, check_record: RecordJson) -> list[list[int]]:
    """Returns the token ids that both sides get for each case. `check_record` is the reference's for the check."""
    if check_type(check).repro_action == "score":
        items = check_record["items"]
    else:
        items = records.read(reference, "prompt_ids")["items"] or records.read(reference, "base_scores")["items"]
    given = [item["ids"] for item in items]
    if check != "text":
        return given
    # `text` decodes each prompt together with its answer.
    answers = records.read(reference, "greedy")["items"]
    if not answers:
        return given
    return [ids + answer["ids"] for ids, answer in zip(given, answers, strict=True)]


def _differing_cases(cases: list[CaseJson], figures: Mapping[str, Any]) -> list[CaseJson]:
    return [case for case in cases if case["id"] in figures.get("differing", ())]


def _one_telling_case(
    cases: list[CaseJson],
    figures: Mapping[str, Any],
    left: list[ItemJson],
    right: list[ItemJson],
    tolerance: dict[str, float],
) -> list[CaseJson] | None:
    """Returns the shortest case that differs, or else the one furthest over the tolerance. It is None if none is over.

    One case is enough: if the mean over all is too large, so is some case's own.
    """
    if differing := _differing_cases(cases, figures):
        return [min(differing, key=lambda case: len(case["ids"]))]
    if not tolerance:
        return None
    worst = None
    worst_excess = 0.0
    for case, left_item, right_item in zip(cases, left, right, strict=False):
        gaps = logprob_gaps(left_item, right_item) or [0.0]
        mean = sum(gaps) / len(gaps)
        excess = max(mean - tolerance["mean_abs"], max(gaps) - tolerance["max_abs"])
        if excess > worst_excess:
            worst = [case]
            worst_excess = excess
    return worst


def _replayed_cases(
    action: str | None, figures: Mapping[str, Any], cases: list[CaseJson], record: RecordJson
) -> list[CaseJson] | None:
    """Returns the cases for a check that makes requests of its own.

    It is None for an older record, which doesn't say what it was asked.
    """
    asked = record.get("calls", {}).get("asked")
    if not asked:
        return None
    if action == "task":
        return _differing_cases(cases, figures)[:1] or None
    if action == "batch":
        return [_batch_case(asked["inputs"][0], figures, cases)]
    if action == "swap":
        return [{"id": "swap", "prompt": None, **asked["inputs"][0], "ways": figures.get("failed_ways", [])}]
    return _sampling_cases(record)


def _batch_case(batch: Mapping[str, Any], figures: Mapping[str, Any], cases: list[CaseJson]) -> CaseJson:
    ways = figures.get("failed_ways", ["together"])
    longest: list[int] = max((case["ids"] for case in cases), key=len, default=[])
    return {"id": "batch", "prompt": None, "batch": batch, "ways": ways, "longest": longest or batch["long"]}


def _sampling_cases(record: RecordJson) -> list[CaseJson]:
    """Returns a case for each place at which the record's run drew tokens, with how many it drew."""
    draws_by_place: Counter[tuple[int, ...]] = Counter()
    for item in record["items"]:
        draws_by_place[tuple(item["ids"])] += sum(count for _, count in item["counts"])
    cases = []
    for number, (ids, draws) in enumerate(draws_by_place.items()):
        cases.append({"id": f"place-{number}", "prompt": None, "ids": list(ids), "draws": draws})
    return cases
