"""Lays out what `check` knows of an adapter without measuring it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from lora_parity.core.text import listed
from lora_parity.reports import verdict
from lora_parity.reports.statement import printable_lines, with_full_stop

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
