"""What `check` prints: first what is known without measuring, and then its verdict."""

import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from lora_parity.core.text import counted, listed, printable
from lora_parity.reports.places import beginning
from lora_parity.reports.sentences import caveats
from lora_parity.reports.tables import device_of, distance_of, dtype_of, model_name
from lora_parity.results.model import Cell, Matrix

SPEC_NAME = "check.yaml"
FAULTS = {"differs": "other answers", "unsupported": "refused", "crashed": "a crash", "timeout": "a hang"}


def quick_text(found: dict[str, Any], *, last: bool = True) -> str:
    model = f" for {found['model']}" * bool(found["model"]) + f" ({found['architecture']})" * bool(
        found["architecture"]
    )
    features = [kind for kind in found["features"] if kind != "plain"]
    lines = [f"Adapter {found['adapter']}{model}{f', with {listed(features)}' if features else ''}."]
    lines += [f"Its files: {problem['text']}. Try this: {problem['advice']}." for problem in found["problems"]]
    lines += ["Its files show no problem."] * (not found["problems"]) + [
        f"Note: {n.rstrip('.')}." for n in found["notes"]
    ]
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for fault in found["known"]:
        groups[fault["feature"], fault["status"], fault["engine"], fault["fixed_in"]].append(fault["version"])
    lines.append("Known from the published tables, and not measured here:")
    for (feature, status, engine, fixed), versions in groups.items():
        what = "any adapter on this architecture" if feature == "plain" else feature
        ending = f"; no longer in {fixed}" * bool(fixed)
        lines.append(f"- {what}: {FAULTS.get(status, status)} in {engine} {listed(versions)}{ending}.")
    lines += ["- No fault for such an adapter."] * (not groups)
    lines += ["- They don't have this architecture."] * bool(
        found["architecture"] and not found["architecture_in_tables"]
    )
    return "\n".join(map(printable, lines + ["Without --quick, it is measured."] * last))


def _verdict(cell: Cell) -> list[str]:
    name = f"The reference, {cell.label}" if cell.reference else cell.label
    if cell.status == "agree":
        distance = distance_of(cell)
        return [f"{name}: agrees{f', to {distance[1]:.1g} in logprob' if distance else ''}."]
    known = cell.cause if cell.cause and cell.cause.kind != "unknown" else None
    status = f"differs at `{cell.failed_checks[0]}`" if cell.status == "differs" else cell.status.replace("_", " ")
    place = "".join(beginning(found.figures) for found in cell.checks.values())
    lines = [f"{name}: {status}: {cell.reason.rstrip('.')}.{place}", *([f"  Why: {known.text}."] if known else [])]
    return lines + (
        [f"  Try this: {known.advice}."] if known and known.advice and "command" not in known.fields else []
    )


def _next_command(matrix: Matrix, out: Path) -> str:
    failing = [cell for cell in matrix.cells if cell.status != "agree"]
    if command := next(filter(None, (cell.cause.fields.get("command") for cell in failing if cell.cause)), None):
        return f"Next, to repair the adapter: {command}"
    if failing:
        return f"Next, for the evidence: {shlex.join(['lora-parity', 'explain', str(out), failing[0].id])}"
    command = shlex.join(["lora-parity", "run", str(out / SPEC_NAME)])
    return f"Next, put your own cases and generation settings into its spec, and: {command}"


def check_text(matrix: Matrix, out: Path) -> str:
    reference = matrix.cells[0]
    stack = ", ".join(
        f"{name} {reference.packages[name]}" for name in ("transformers", "peft") if name in reference.packages
    )
    cases = counted(matrix.subject["cases"]["count"], "case")
    lines = [
        f"Measured on {model_name(reference.sources['model'])}, with {cases}, "
        f"against {stack} in {dtype_of(reference)} on {device_of(reference)}:",
        *(line for cell in matrix.cells if not cell.reference or cell.status != "agree" for line in _verdict(cell)),
        *map(str, caveats(matrix)),
        f"The report to post is {out / 'matrix.md'}.",
        _next_command(matrix, out),
    ]
    return "\n".join(map(printable, lines))
