"""Tables, sentences and pages, made from a matrix and nothing else."""

import os
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import staging
from lora_parity.reports.exports import FolderEvidence, badge, constraints, csv_report, junit_report
from lora_parity.reports.markdown import compact_table, markdown_report
from lora_parity.reports.page import page
from lora_parity.results.folder import REPORTS, own_reports
from lora_parity.results.model import Matrix


def chosen_formats(names: Iterable[str] | None) -> list[str]:
    chosen = list(names or REPORTS)
    for name in chosen:
        if name not in REPORTS:
            raise InputError(f"--format: {unknown('format', name, REPORTS)}")
    return chosen


def write_reports(
    folder: Path, matrix: Matrix, formats: Collection[str] = tuple(REPORTS), listener: Listener | None = None
) -> None:
    """Earlier reports in other formats are removed, since they would show other results. The user's files stay."""
    files = FolderEvidence(folder)
    texts: dict[str, Callable[[Matrix], str]] = {
        "html": lambda matrix: page(matrix, files),
        "markdown": markdown_report,
        "table": compact_table,
        "csv": csv_report,
        "junit": junit_report,
        "badge": badge,
    }
    own = set(own_reports(folder))
    with staging(folder, own) as draft:
        written = [(REPORTS[name], make(matrix)) for name, make in texts.items() if name in formats]
        if "constraints" in formats:
            (draft / REPORTS["constraints"]).mkdir()
            written += [(f"{REPORTS['constraints']}/{name}", text) for name, text in constraints(matrix, files)]
        for name, text in written:
            if os.path.lexists(there := folder / name) and there not in own:
                (listener or LogListener()).note(
                    f"{there} is not from lora-parity, so it is kept, and that report left out."
                )
                continue
            (draft / name).write_bytes(text.encode("utf-8", "backslashreplace"))
