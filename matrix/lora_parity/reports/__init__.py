"""Tables, sentences and pages, made from a matrix and nothing else."""

from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.files import staging
from lora_parity.reports.exports import FolderEvidence, badge, constraints, csv_report, junit_report
from lora_parity.reports.markdown import compact_table, markdown_report
from lora_parity.reports.page import page
from lora_parity.results.folder import REPORTS
from lora_parity.results.model import Matrix


def chosen_formats(names: Iterable[str] | None) -> list[str]:
    chosen = list(names or REPORTS)
    for name in chosen:
        if name not in REPORTS:
            raise InputError(f"--format: {unknown('format', name, REPORTS)}")
    return chosen


def write_reports(folder: Path, matrix: Matrix, formats: Collection[str] = tuple(REPORTS)) -> None:
    """Earlier reports in other formats are removed, since they would show other results."""
    files = FolderEvidence(folder)
    texts: dict[str, Callable[[Matrix], str]] = {
        "html": lambda matrix: page(matrix, files),
        "markdown": markdown_report,
        "table": compact_table,
        "csv": csv_report,
        "junit": junit_report,
        "badge": badge,
    }
    with staging(folder, REPORTS.values()) as draft:
        written = [(draft / REPORTS[name], make(matrix)) for name, make in texts.items() if name in formats]
        if "constraints" in formats:
            (pinned := draft / REPORTS["constraints"]).mkdir()
            written += [(pinned / name, text) for name, text in constraints(matrix, files)]
        for path, text in written:
            path.write_bytes(text.encode("utf-8", "backslashreplace"))
