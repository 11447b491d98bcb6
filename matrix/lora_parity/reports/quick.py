"""Lays out what `check` knows of an adapter without measuring it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from lora_parity.core.servers import SERVERS
from lora_parity.core.text import counted, listed
from lora_parity.reports import verdict
from lora_parity.reports.commands import shell_text
from lora_parity.reports.server_causes import both_sides, without_sides
from lora_parity.reports.statement import printable_lines, with_full_stop
from lora_parity.results.findings import Diagnosis

#: What a user would meet, for each status in the published tables.
FAULTS = {"differs": "other answers", "unsupported": "refused", "crashed": "a crash", "timeout": "a hang"}
#: The words for those kinds of adapter whose own names would mislead, or say too little.
KINDS = {
    "bias": "lora_bias",
    "base_bias": "trained biases (bias)",
    "init_lora_weights": "PiSSA or its like (init_lora_weights)",
    "alora_invocation_tokens": "aLoRA (alora_invocation_tokens)",
    "q_without_v": "q_proj without v_proj",
    "targets_pattern": "a pattern as target_modules",
    "images": "cases with images",
    "tower": "weights in the vision tower",
    "projector": "weights in the projector",
}


def quick_text(known: Mapping[str, Any], *, last: bool = True) -> str:
    """Returns what `check --quick` knows of an adapter. `last` says that no measurement follows."""
    lines = [_introduction(known), *_findings(known)]
    if last:
        for server in known["servers"]:
            lines += _server_lines(server)
    for note in known["notes"]:
        lines.append(f"Note: {with_full_stop(note)}")
    lines += _from_tables(known)
    lines.append(f"Looked at: {'; '.join(known['looked_at'])}.")
    not_looked_at = list(known["not_looked_at"])
    if last:
        not_looked_at.append("its answers, which are measured without --quick")
    if not_looked_at:
        lines.append(f"Not looked at: {'; '.join(not_looked_at)}.")
    return printable_lines(lines)


def _findings(known: Mapping[str, Any]) -> list[str]:
    """Returns a line for each problem in the files and each doubt, or the line that says that nothing was found."""
    lines = []
    for problem in known["problems"]:
        lines.append(f"Its files: {problem['text']}. {verdict.ADVICE}: {problem['advice']}.")
    lines += known["doubts"]
    has_server_finding = any(server["problems"] or server["doubts"] for server in known["servers"])
    if not lines and not known["known"] and not has_server_finding:
        lines.append("Nothing was found in what was looked at.")
    return lines


def _server_lines(server: Mapping[str, Any]) -> list[str]:
    """Returns what the files show that a command gets wrong, and the command that would mend that."""
    lines = []
    for opening, documents in (("-", server["problems"]), ("- Perhaps", server["doubts"])):
        for cause in map(Diagnosis.from_json, documents):
            lines += [f"{opening} {without_sides(cause)}.", *both_sides(cause)]
            if "flag" not in cause.fields:
                lines += [f"  {sentence}" for sentence in verdict.advice_sentences(cause)]
    if not lines:
        return []
    lines.insert(0, f"With `{shell_text(server['command'])}`, your server may not answer as your trainer did:")
    if server["suggested"]:
        lines += ["Try this command, which has not been run:", f"  {shell_text(server['suggested'])}"]
    return lines


def _from_tables(known: Mapping[str, Any]) -> list[str]:
    """Returns what the tables say. They hold only sound adapters, so their silence says nothing of any other."""
    lines = _published_faults(known["known"])
    if not known["architecture"]:
        lines.append("- The faults of its architecture were not looked up, since that is not known.")
    elif not known["architecture_in_tables"]:
        lines.append("- They don't have this architecture.")
    elif not (lines or known["problems"] or known["doubts"]):
        lines.append("- They list no fault for such an adapter on this architecture.")
    if lines:
        lines.insert(0, "Known from the published tables, and not measured here:")
    return [*lines, *_age_lines(known["tables"])]


def _age_lines(tables: Mapping[str, Any]) -> list[str]:
    """Returns how old the tables are, and a warning for each of the user's releases that they don't reach."""
    age = f"{counted(tables['days'], 'day')} ago" if tables["days"] else "today"
    newest = [f"{server.package} {tables['newest'][server.package]}" for server in SERVERS]
    lines = [f"The tables were last measured on {tables['date']} ({age}), and go up to {listed(newest)}."]
    for release in tables["unseen"]:
        lines.append(
            f"Your {release['engine']} {release['version']} is newer than any release that they have, "
            "so it may have other faults, or have lost these."
        )
    return lines


def _introduction(known: Mapping[str, Any]) -> str:
    text = f"Adapter {known['adapter']}"
    if known["model"]:
        text += f" for {known['model']}"
    if known["architecture"]:
        text += f" ({known['architecture']})"
    features = [KINDS.get(feature, feature) for feature in known["features"] if feature != "plain"]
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
        affected = "any adapter on this architecture" if feature == "plain" else KINDS.get(feature, feature)
        line = f"- {affected}: {FAULTS.get(status, status)} in {engine} {listed(versions)}"
        if fixed_in:
            line += f"; no longer in {fixed_in}"
        lines.append(f"{line}.")
    return lines
