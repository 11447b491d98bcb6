"""All that reports say of a server's command: the flags that a verdict needs, what was not measured, and a remedy."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lora_parity.core.text import some
from lora_parity.reports.commands import flag_text, shell_text
from lora_parity.reports.statement import MOST_NAMED, for_adapters, with_full_stop
from lora_parity.results.cells import Cell
from lora_parity.results.command_values import unmeasured_parts
from lora_parity.results.shapes import RemedyKeys

#: This follows the status or the sign of a cell that agrees with flags.
NEEDS_MARK = "*"
WITH_FLAGS = "with flags beyond the plain command"


@dataclass(frozen=True)
class CommandNote:
    """Something to say of a command, followed by a line that a reader may paste into a shell."""

    words: str
    #: It is empty if the words stand alone.
    line: str = ""


def agrees_with_flags(cell: Cell) -> bool:
    """Tells whether the cell agrees, but not under the engine's plain command."""
    return cell.status == "agree" and bool(cell.needs)


def marked(text: str, cell: Cell) -> str:
    """Returns a cell's status or sign, with the mark if it agrees with flags."""
    return text + NEEDS_MARK if agrees_with_flags(cell) else text


def needs_text(cell: Cell) -> str:
    """Returns the cell's flags as they are typed. It is empty if there are none."""
    return " ".join(map(flag_text, cell.needs))


def unmeasured_text(cell: Cell) -> str:
    """Returns the parts of the cell's command that were not measured. It is empty if there are none."""
    return "; ".join(unmeasured_parts(cell))


def runs_alike(cells: Iterable[Cell], text_of: Callable[[Cell], str]) -> Iterator[tuple[str, str, str]]:
    """Yields the cells that have the same text, as a subject for a sentence, the phrase for its adapters, and the text.

    Cells with an empty text are left out.
    """
    adapters_by_run: dict[tuple[str, str], list[str | None]] = defaultdict(list)
    for cell in cells:
        if text := text_of(cell):
            adapters_by_run[cell.label, text].append(cell.adapter)
    labels_by_group: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (label, text), adapters in adapters_by_run.items():
        labels_by_group[for_adapters(dict.fromkeys(adapters)), text].append(label)
    for (adapter_phrase, text), labels in labels_by_group.items():
        who = some(labels, MOST_NAMED)
        if len(labels) > 1:
            who = f"Each of {who}"
        yield who, adapter_phrase, text


def needs_sentences(cells: Iterable[Cell]) -> list[str]:
    """Returns sentences that say which cells agree with which flags."""
    groups = runs_alike(filter(agrees_with_flags, cells), needs_text)
    return [f"{who} agrees{adapters} {WITH_FLAGS}: `{flags}`." for who, adapters, flags in groups]


def probe_sentences(cells: Iterable[Cell]) -> list[str]:
    """Returns sentences that say which flags a search's cells had, whatever their verdicts, which all rest on those."""
    groups = runs_alike(cells, needs_text)
    return [f"{who} was tried{adapters} {WITH_FLAGS}: `{flags}`." for who, adapters, flags in groups]


def unmeasured_sentences(cells: Iterable[Cell]) -> list[str]:
    """Returns sentences that say which parts of their commands the cells' verdicts don't cover."""
    sentences = []
    for who, adapters, parts in runs_alike(cells, unmeasured_text):
        sentences.append(f"{who} has parts of its command that were not measured{adapters}: {with_full_stop(parts)}")
    return sentences


def cell_sentences(cells: list[Cell]) -> list[str]:
    """Returns the sentences on the cells' needs, and then those on what was not measured of their commands."""
    return needs_sentences(cells) + unmeasured_sentences(cells)


def footnotes(cells: list[Cell]) -> list[str]:
    """Returns the same sentences as the lines below a table. Those on needs start with the mark."""
    lines = [f"{NEEDS_MARK} {sentence}" for sentence in needs_sentences(cells)]
    return lines + unmeasured_sentences(cells)


def notes_on_cell(cell: Cell) -> list[CommandNote]:
    """Returns all that there is to say of one cell's command."""
    notes = []
    if cell.needs:
        notes.append(CommandNote("Its flags beyond the plain command:", needs_text(cell)))
    if cell.command:
        notes.append(CommandNote("The command that this verdict holds for:", shell_text(cell.command)))
    if parts := unmeasured_text(cell):
        notes.append(CommandNote(f"Parts of the command that were not measured: {with_full_stop(parts)}"))
    if cell.remedy:
        notes.append(remedy_note(cell.remedy))
    return notes


def notes_on_cells(cells: list[Cell]) -> list[CommandNote]:
    """Returns each command once, with the cells that have it, and then each remedy."""
    notes = []
    for who, adapters, line in runs_alike(cells, lambda cell: shell_text(cell.command)):
        notes.append(CommandNote(f"{who} has this command{adapters}:", line))
    for cell in cells:
        if cell.remedy:
            note = remedy_note(cell.remedy)
            notes.append(CommandNote(f"{cell.label}{for_adapters([cell.adapter])}: {note.words}", note.line))
    return notes


def remedy_note(remedy: RemedyKeys) -> CommandNote:
    """Returns a remedy's command, after whether it is proved and what else it takes."""
    sentences = ["The remedy is proved: it was started, and agrees."]
    if not remedy["proved"]:
        reason = remedy.get("reason")
        sentences = [f"No remedy is proved: {with_full_stop(reason)}" if reason else "No remedy is proved."]
    if "folder" in remedy:
        sentences.append(f"It serves the new files in {remedy['folder']}.")
    if "served_as" in remedy:
        sentences.append(f"Requests must give `{remedy['served_as']}` as their `model`.")
    if remedy["command"]:
        sentences.append("Its command:" if remedy["proved"] else "The best command that was found:")
    return CommandNote(" ".join(sentences), shell_text(remedy["command"]))
