"""Makes tables, sentences and pages from a matrix and nothing else, and writes them into its result folder."""

import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from lora_parity.core.errors import InputError, unknown
from lora_parity.reports.exports import badge, constraints, csv_report, junit_report
from lora_parity.reports.locks import FolderEvidence
from lora_parity.reports.markdown import compact_table, markdown_report
from lora_parity.reports.page import page
from lora_parity.results.folder import REPORTS
from lora_parity.results.model import Matrix


def chosen_formats(names: Iterable[str] | None) -> list[str]:
    """Returns the formats that `--format` names, or all of them if it names none. An unknown name is an error."""
    chosen = list(names or REPORTS)
    for name in chosen:
        if name not in REPORTS:
            raise InputError(f"--format: {unknown('format', name, REPORTS)}")
    return chosen


def write_reports(folder: Path, matrix: Matrix, formats: Collection[str] = tuple(REPORTS)) -> None:
    """Writes the matrix's reports into a new folder that has its evidence."""
    for name, text in _report_texts(matrix, FolderEvidence(folder), formats).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text.encode("utf-8", "backslashreplace"))


def _report_texts(matrix: Matrix, evidence: FolderEvidence, formats: Collection[str]) -> dict[str, str]:
    """Returns the text of each file that the formats ask for, by its path in the result folder."""
    renderers: dict[str, Callable[[Matrix], str]] = {
        "html": functools.partial(page, evidence=evidence),
        "markdown": markdown_report,
        "table": compact_table,
        "csv": csv_report,
        "junit": junit_report,
        "badge": badge,
    }
    texts = {}
    for name, render in renderers.items():
        if name in formats:
            texts[REPORTS[name]] = render(matrix)
    if "constraints" in formats:
        for name, text in constraints(matrix, evidence):
            texts[f"{REPORTS['constraints']}/{name}"] = text
    return texts
