"""Lays out what `check` prints: first what is known without measuring, and then the measured verdict."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lora_parity.core.text import counted, listed
from lora_parity.reports import verdict
from lora_parity.reports.sentences import caveats
from lora_parity.reports.statement import printable_lines, with_full_stop
from lora_parity.reports.subjects import model_name
from lora_parity.reports.tables import device_of, dtype_of
from lora_parity.results.model import Matrix

#: The spec that `check` writes into its result folder.
SPEC_NAME = "check.yaml"
#: What a user would meet, for each status in the published tables.
FAULTS = {"differs": "other answers", "unsupported": "refused", "crashed": "a crash", "timeout": "a hang"}


def quick_text(known: Mapping[str, Any], *, last: bool = True) -> str:
    """Returns what `check --quick` knows of an adapter. `last` says that no measurement follows."""
    lines = [_introduction(known)]
    for problem in known["problems"]:
        lines.append(f"Its files: {problem['text']}. {verdict.ADVICE}: {problem['advice']}.")
    if not known["problems"]:
        lines.append("Its files show no problem.")
    for note in known["notes"]:
        lines.append(f"Note: {with_full_stop(note)}")
    lines.append("Known from the published tables, and not measured here:")
    lines += _published_faults(known["known"]) or ["- No fault for such an adapter."]
    if known["architecture"] and not known["architecture_in_tables"]:
        lines.append("- They don't have this architecture.")
    if last:
        lines.append("Without --quick, it is measured.")
    return printable_lines(lines)


def _introduction(known: Mapping[str, Any]) -> str:
    text = f"Adapter {known['adapter']}"
    if known["model"]:
        text += f" for {known['model']}"
    if known["architecture"]:
        text += f" ({known['architecture']})"
    features = [feature for feature in known["features"] if feature != "plain"]
    if features:
        text += f", with {listed(features)}"
    return f"{text}."


def _published_faults(faults: Iterable[Mapping[str, Any]]) -> list[str]:
    """Returns a line for each fault in the published tables, with all the releases that have it."""
    versions_by_fault: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for fault in faults:
        key = (fault["feature"], fault["status"], fault["engine"], fault["fixed_in"])
        versions_by_fault[key].append(fault["version"])
    lines = []
    for (feature, status, engine, fixed_in), versions in versions_by_fault.items():
        affected = "any adapter on this architecture" if feature == "plain" else feature
        line = f"- {affected}: {FAULTS.get(status, status)} in {engine} {listed(versions)}"
        if fixed_in:
            line += f"; no longer in {fixed_in}"
        lines.append(f"{line}.")
    return lines


def check_text(matrix: Matrix, out: Path) -> str:
    """Returns the verdict on each run that `check` measured, and what to do next. `out` is the result folder."""
    lines = [_how_measured(matrix)]
    for cell in matrix.cells:
        if not cell.reference or cell.status != "agree":
            lines += verdict.as_answer(cell)
    lines += caveats(matrix)
    lines.append(f"The report to post is {out / 'matrix.md'}.")
    lines.append(_next_step(matrix, out))
    return printable_lines(lines)


def _how_measured(matrix: Matrix) -> str:
    reference = matrix.cells[0]
    versions = reference.packages
    stack = ", ".join(f"{name} {versions[name]}" for name in ("transformers", "peft") if name in versions)
    cases = counted(matrix.subject["cases"]["count"], "case")
    return (
        f"Measured on {model_name(reference.sources['model'])}, with {cases}, "
        f"against {stack} in {dtype_of(reference)} on {device_of(reference)}:"
    )


def _next_step(matrix: Matrix, out: Path) -> str:
    """Returns the most useful command to run next: a repair, else a look at the evidence, else a fuller run."""
    failing = [cell for cell in matrix.cells if cell.status != "agree"]
    for cell in failing:
        if command := verdict.repair_command(cell.cause):
            return f"Next, to repair the adapter: {command}"
    if failing:
        command = shlex.join(["lora-parity", "explain", str(out), failing[0].id])
        return f"Next, for the evidence: {command}"
    command = shlex.join(["lora-parity", "run", str(out / SPEC_NAME)])
    return f"Next, put your own cases and generation settings into its spec, and: {command}"
