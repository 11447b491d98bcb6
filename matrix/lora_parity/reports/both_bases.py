"""Says what a cell shows against each of its two references, where the adapter was trained on a quantised model."""

from collections.abc import Mapping
from typing import Any

from lora_parity.results.cells import Cell
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.quantised_causes import TRAINED_QUANTISED


def is_trained_quantised(cause: Diagnosis | None) -> bool:
    """Returns whether this is the cause that the adapter was trained on a quantised model, and is served on another."""
    return cause is not None and cause.code == TRAINED_QUANTISED


def faults_behind(cell: Cell) -> dict[str, Finding]:
    """Returns the findings that show a fault of the cell's own, if its cause is the trainer's quantisation."""
    faults: dict[str, Finding] = {}
    if not is_trained_quantised(cell.cause):
        return faults
    for check, finding in cell.checks.items():
        follows = finding.cause is not None and finding.cause.kind == "follows"
        is_open = finding.status in ("agree", "not_run") or finding.figures.get("lacking")
        if not (is_open or follows or is_trained_quantised(finding.cause)):
            faults[check] = finding
    return faults


def sentences_on_faults_behind(cell: Cell) -> list[str]:
    """Returns a sentence for each of those faults, with its cause if that is known and else with its reason."""
    sentences = []
    for check, finding in faults_behind(cell).items():
        is_known = finding.cause is not None and finding.cause.kind != "unknown"
        why = finding.cause.text if finding.cause and is_known else finding.reason.removesuffix(".")
        outcome = "differs" if finding.status == "differs" else f"is {finding.status}"
        sentences.append(f"Against the adapter on the original weights, `{check}` {outcome} too: {why}.")
    return sentences


def engine_lines(cell: Cell) -> list[str]:
    """Returns the lines that say whether the server is right on the original weights."""
    if sentences := sentences_on_faults_behind(cell):
        return [f"  {sentence}" for sentence in sentences]
    distances = [finding.figures.get("unquantised", {}).get("max_abs", 0) for finding in cell.checks.values()]
    closeness = f"to {max(distances):.1g} in logprob"
    return [f"  The engine is right: it agrees with the adapter on the original weights, {closeness}."]


def cost_lines(cause: Diagnosis | None) -> list[str]:
    """Returns the lines that say what the original weights change. There are none for any other cause."""
    if cause is None or not is_trained_quantised(cause):
        return []
    fields = cause.fields
    lines = []
    if "total" in fields:
        lines.append(f"{fields['count']} of {fields['total']} answers change")
    if "top1" in fields:
        lines.append(f"the likeliest token is the same at {_estimate(fields, 'top1', '.0%')} of the positions")
    if "mean" in fields:
        mean = _estimate(fields, "mean", ".2g")
        lines.append(f"logprobs differ by {mean} on average, and by {fields['largest']:.2g} at most")
    if "retained" in fields:
        lines.append(f"{_estimate(fields, 'retained', '.0%')} of the adapter's effect is retained")
    if not lines:
        return []
    heading = f"  On those weights, against the adapter on {fields['expected']} (with 99% intervals):"
    return [heading, *(f"    {line}" for line in lines)]


def _estimate(fields: Mapping[str, Any], name: str, style: str) -> str:
    """Returns a field's value, and its interval if it has one."""
    text = format(fields[name], style)
    if interval := fields.get(f"{name}_interval"):
        text += f" ({interval[0]:{style}} to {interval[1]:{style}})"
    return text
