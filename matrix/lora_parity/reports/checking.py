"""Lays out the measured verdict that `check` prints: the answer first, then the evidence, then what to do."""

import shlex
from pathlib import Path

from lora_parity.core.engines import ENGINES
from lora_parity.core.text import counted, listed
from lora_parity.reports import quantisation, swaps, verdict
from lora_parity.reports.both_bases import cost_lines, engine_lines, faults_behind, is_trained_quantised
from lora_parity.reports.cause_links import cause_links
from lora_parity.reports.commands import flag_text, shell_text
from lora_parity.reports.needs import unmeasured_text
from lora_parity.reports.places import place_sentence
from lora_parity.reports.sentences import caveats
from lora_parity.reports.server_causes import both_sides, without_sides
from lora_parity.reports.statement import printable_lines, with_full_stop
from lora_parity.reports.subjects import model_name, subject_notes
from lora_parity.reports.tables import device_of, distance_of, dtype_of
from lora_parity.results.cells import Cell
from lora_parity.results.command_values import unmeasured_checks
from lora_parity.results.findings import Diagnosis
from lora_parity.results.model import Matrix
from lora_parity.results.shapes import RemedyKeys
from lora_parity.results.swap_causes import ADVISED_WAYS, SWAP_CAUSES

#: The spec that `check` writes into its result folder.
SPEC_NAME = "check.yaml"
#: What a remedy for llama.cpp or Ollama has, for each kind of change that matters to its user.
GGUF_CHANGES = {
    "dequantised": "the trainer's weights dequantised",
    "merge": "the adapter merged in",
    "export_template": "the trainer's chat template",
    "export_stop_token": "its stop tokens",
    "context_cut": "a longer context",
    "export_defaults": "its defaults for generating",
}
_AS_TRAINED = "answer as your trainer did"


def check_text(matrix: Matrix, out: Path) -> str:
    """Returns the verdict on each server that `check` measured, and what to do next. `out` is the result folder."""
    reference, *servers = matrix.cells
    paragraphs = []
    for cell in servers:
        who = "Your server" if len(servers) == 1 else f"Your server, with {cell.label},"
        answer = [*_answer(matrix, cell, who), *swaps.way_lines(cell)]
        paragraphs.append([*answer, *_what_to_do(matrix, cell), *_what_was_judged(cell)])
    if len(servers) > 1:
        for table in quantisation.cost_tables(servers):
            paragraphs.append([*table.splitlines(), *quantisation.smallest_sentences(servers)])
    closing = [_how_measured(matrix)]
    is_told = reference.cause and any(reference.cause.code in _told_codes(cell) for cell in servers)
    if reference.status != "agree" and not is_told:
        closing += verdict.as_answer(reference)
    closing += caveats(matrix)
    closing += cause_links(matrix.cells)
    closing.append(f"The report to post is {out / 'matrix.md'}.")
    closing.append(_next_step(matrix, out))
    return "\n\n".join(printable_lines(lines) for lines in [*paragraphs, closing])


def _answer(matrix: Matrix, cell: Cell, who: str) -> list[str]:
    """Returns the sentence that answers the user's question, and below it each cause with both sides' text."""
    if cell.status == "agree":
        is_partial = cell.not_measured or subject_notes(matrix.subject)
        limit = ", as far as could be measured here" if is_partial else ""
        if quantisation.is_quantised(cell):
            opening = f"{who} keeps the fine-tune{limit}: it differs from your trainer only by what quantising costs."
            return [opening, *quantisation.cost_lines(cell), *_other_causes(cell)]
        distance = distance_of(cell)
        closeness = f", to {distance.largest:.1g} in logprob" if distance else ""
        return [f"{who} will {_AS_TRAINED}{limit}: {_all_agree(matrix)}{closeness}.", *_other_causes(cell)]

    cause = verdict.known_cause(cell.cause)
    why = without_sides(cause) if cause else cell.reason
    # If the reference fails too, the server may be right, or the files wrong.
    has_reference = matrix.cells[0].status == "agree"
    if cell.status == "differs" and has_reference:
        opening = f"{who} will not {_AS_TRAINED}"
    elif cell.status in ("unsupported", "crashed") and cause:
        opening = f"{who} will not serve this adapter"
    elif cause:
        opening = f"{who} may not {_AS_TRAINED}"
    else:
        opening = f"{who} could not be judged, since it {verdict.outcome(cell)}"
    lines = [f"{opening}: {with_full_stop(why)}", *both_sides(cause)]
    if is_trained_quantised(cause):
        lines += [*cost_lines(cause), *engine_lines(cell)]
    elif cause and not (cell.status == "differs" and both_sides(cause)):
        places = [place_sentence(finding.figures) for finding in cell.checks.values()]
        lines.append(" ".join(["  Seen here:", with_full_stop(cell.reason), *filter(None, places)]))
    return lines + quantisation.cost_lines(cell) + _other_causes(cell)


def _causes_beside(cell: Cell) -> list[Diagnosis]:
    """Returns the causes that the cell's remedy has met, and those of its risks."""
    stored = cell.remedy.get("causes", []) if cell.remedy else []
    causes = [*map(Diagnosis.from_json, stored), *(risk.cause for risk in cell.risks if risk.cause)]
    return causes + [
        finding.cause for finding in cell.checks.values() if finding.cause and is_trained_quantised(finding.cause)
    ]


def _told_codes(cell: Cell) -> set[str]:
    """Returns the codes of all causes that the answer on a cell names."""
    return {cause.code for cause in [cell.cause, *_causes_beside(cell)] if cause}


def _other_causes(cell: Cell) -> list[str]:
    """Returns lines on the causes beside the cell's own: those that the remedy mends too, and the risks."""
    causes_above = [cell.cause, *(finding.cause for finding in faults_behind(cell).values())]
    told = {cause.code for cause in causes_above if cause}
    opening = "With other prompts it may not, since" if cell.status == "agree" else "Also,"
    lines = []
    for cause in _causes_beside(cell):
        if cause.code not in told and verdict.known_cause(cause):
            told.add(cause.code)
            start = "Take care:" if cause.code in SWAP_CAUSES else opening
            lines += [f"{start} {without_sides(cause)}.", *both_sides(cause), *cost_lines(cause)]
    return lines


def _what_to_do(matrix: Matrix, cell: Cell) -> list[str]:
    """Returns the remedy if one is proved. Otherwise it returns the cause's advice, and why that is not proved."""
    remedy = cell.remedy
    if remedy and remedy["proved"]:
        ending = ":" if remedy["command"] else "."
        outcome = "only the cost of quantising is left" if quantisation.is_quantised(cell) else _all_agree(matrix)
        lines = [f"{_changes(remedy, cell)}. With that, {outcome}{ending}"]
        lines += _command_lines(remedy["command"])
        if cell.cause and _can_keep_command(cell.cause, remedy):
            lines.append(f"Or keep your command as it is: {cell.cause.advice}.")
        return lines
    if remedy and remedy["command"] != cell.command:
        opening = ["No remedy is proved. The last command that was tried is:", *_command_lines(remedy["command"])]
        return [*opening, remedy.get("reason", "")]
    lines = verdict.advice_sentences(verdict.known_cause(cell.cause)) if cell.status != "agree" else []
    if remedy and lines:
        lines.append(f"No remedy is proved. {remedy.get('reason', '')}")
    return lines


def _can_keep_command(cause: Diagnosis, remedy: RemedyKeys) -> bool:
    """Returns whether the remedy's flags mend nothing but a cause that a safe way of swapping avoids as well."""
    mended_codes = {mended["code"] for mended in remedy.get("causes", [])}
    return "safe_way" in cause.fields and "safe_way" not in remedy and mended_codes == {cause.code}


def _changes(remedy: RemedyKeys, cell: Cell) -> str:
    """Returns what the user must change, as a sentence without its full stop."""
    steps = []
    if ENGINES[cell.engine].gguf_served_by and "folder" in remedy:
        kinds = remedy["repairs"]
        what = "GGUF files" if "gguf_model" in kinds or "gguf_adapter" in kinds else "settings"
        changes = [GGUF_CHANGES[kind] for kind in GGUF_CHANGES if kind in kinds]
        sentence = f"Serve it with the new {what} in {remedy['folder']}"
        if changes:
            sentence += f", which have {listed(changes)}"
        return sentence
    if "dequantised" in remedy.get("repairs", []):
        steps.append(f"serve the new files in {remedy['folder']}, which have the trainer's weights dequantised")
    elif "folder" in remedy:
        steps.append(f"serve the new files in {remedy['folder']}")
    if remedy.get("added"):
        steps.append(f"add `{' '.join(map(flag_text, remedy['added']))}`")
    if remedy.get("removed"):
        steps.append("take away " + listed([f"`{flag}`" for flag in remedy["removed"]]))
    codes = {cause["code"] for cause in remedy.get("causes", [])} | {cell.cause.code if cell.cause else ""}
    if "lora_off" in codes:
        steps.append("add `--enable-lora`")
    if "other_base_model" in codes:
        steps.append("serve the model that it was trained on")
    if "served_as" in remedy and ("base_model_asked" in codes or "merge" in remedy.get("repairs", [])):
        steps.append(f"have requests give `{remedy['served_as']}` as their `model`")
    if "safe_way" in remedy:
        steps.append(ADVISED_WAYS.get(remedy["safe_way"], remedy["safe_way"]))
    text = listed(steps) if steps else "change the command"
    return text[0].upper() + text[1:]


def _command_lines(words: list[str]) -> list[str]:
    return [f"  {shell_text(words)}"] if words else []


def _what_was_judged(cell: Cell) -> list[str]:
    """Returns the command that the verdict is on, or the name that a running server was asked for, and the limits."""
    lines = []
    if cell.command:
        lines += [f"The verdict is on {cell.label}, started as:", *_command_lines(cell.command)]
    for name in cell.loaded.get("server", {}).get("asked_as", {}).values():
        lines.append(f"The server was asked for the model `{name}`.")
    for need in cell.needs:
        if need["kind"] == "unknown_tokenizer":
            lines.append(
                "llama.cpp's converter refuses this tokenizer, which it doesn't know. It was told the pre-tokenizer "
                f"`{need['value']}`, which is the one in tokenizer.json. `lora-parity fix` writes such a file for you."
            )
    was_started = any(finding.status != "not_run" for finding in cell.checks.values())
    checks = unmeasured_checks(cell) if cell.status in ("agree", "inconclusive") else []
    parts = [*(f"the check `{check}`" for check in checks), *filter(None, [unmeasured_text(cell)])]
    if parts:
        lines.append(f"Not measured: {with_full_stop('; '.join(parts))}")
    if cell.command and was_started and cell.status == "agree" and cell.settings["device"] == "cpu":
        stored_in = quantisation.file_type(cell) if "gguf" in cell.loaded else dtype_of(cell)
        lines.append(f"It ran in {stored_in} on the CPU. A GPU has other kernels, and rounds differently.")
    return lines


def _all_agree(matrix: Matrix) -> str:
    count = matrix.subject["cases"]["count"]
    limits = [cell.setup["most_cases"] for cell in matrix.cells if cell.setup.get("most_cases", count) < count]
    if limits:
        return f"the first {min(limits)} cases agree"
    return "the one case agrees" if count == 1 else f"all {count} cases agree"


def _how_measured(matrix: Matrix) -> str:
    reference = matrix.cells[0]
    versions = reference.packages
    stack = ", ".join(f"{name} {versions[name]}" for name in ("transformers", "peft") if name in versions)
    cases = counted(matrix.subject["cases"]["count"], "case")
    if method := reference.axes.get("settings.quantization"):
        stack += f", with the model in {method.upper()},"
    return (
        f"Measured on {model_name(reference.sources['model'])}, with {cases}, "
        f"against {stack} in {dtype_of(reference)} on {device_of(reference)}."
    )


def _next_step(matrix: Matrix, out: Path) -> str:
    """Returns the most useful thing to do next: to look at the evidence, or else to try the user's own cases."""
    for cell in matrix.cells[1:]:
        is_mended = cell.remedy and cell.remedy["proved"]
        if cell.status != "agree" and not is_mended:
            return f"Next, for the evidence: {shlex.join(['lora-parity', 'explain', str(out), cell.id])}"
    return "Next, try it on more of your own prompts, with --cases FILE."
