"""Lays out a cause that has the trainer's text and the server's, with the two below each other."""

from lora_parity.core.text import printable
from lora_parity.results.causes import CAUSES
from lora_parity.results.findings import Diagnosis
from lora_parity.results.swap_causes import SWAP_CAUSES
from lora_parity.results.wording import coded_cause

_LABELS = {"trained": "trained on", "served": "served"}
_LABEL_WIDTH = 13
_LONGEST_QUOTE = 300


def without_sides(cause: Diagnosis) -> str:
    """Returns what is wrong, without the two texts that `both_sides` shows. A swap's cause speaks of the server."""
    if cause.code in SWAP_CAUSES:
        return coded_cause(cause.code, **{**cause.fields, "side": "the server"}).text
    if cause.code not in CAUSES or not both_sides(cause):
        return cause.text
    fields = {name: value for name, value in cause.fields.items() if name not in _LABELS}
    return coded_cause(cause.code, **fields).text


def both_sides(cause: Diagnosis | None) -> list[str]:
    """Returns a line for what the trainer had and one for what the server has. There are none if it doesn't tell."""
    if cause is None or not _LABELS.keys() <= cause.fields.keys():
        return []
    lines = []
    for name, label in _LABELS.items():
        lines.append(f"  {label:<{_LABEL_WIDTH}}{printable(cause.fields[name][:_LONGEST_QUOTE])}")
    return lines
