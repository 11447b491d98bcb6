"""Puts new results in the place of a folder's earlier ones, whole or not at all, and keeps all that is the user's."""

import contextlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from lora_parity.core.events import Listener
from lora_parity.core.files import file_digest, read_digests
from lora_parity.core.staging import Draft, staging
from lora_parity.results.folder import (
    APART,
    APART_PATH,
    CASE_FILES,
    EVIDENCE,
    EVIDENCE_PATH,
    MATRIX_FILE,
    REPORTS,
    evidence_files,
    holds_results,
)

#: This file holds the digest of each report as it was written, by which an edit is known.
REPORT_DIGESTS = f"{EVIDENCE}/reports.json"
#: For each report, a pattern that tells this tool's file from a user's of the same name. `constraints` is a folder,
#: and its pattern is for each file in it.
SIGNATURES = {
    "index.html": r'id="overview-data"',
    "matrix.md": r"\A# LoRA parity\n",
    "table.md": r"; lora-parity [^;\n]*\n\Z",
    "matrix.csv": r'\A"id","run","engine",',
    "junit.xml": r'<testsuite name="lora-parity"',
    "badge.svg": r"<title>LoRA parity: ",
    "constraints": r"\A# These packages agree with the reference",
}


@contextlib.contextmanager
def replacing_results(out: Path, listener: Listener) -> Iterator[Path]:
    """Yields an empty folder for results and their reports. If the block ends well, they replace those in `out`.

    All earlier reports go, also in formats that are not written again, since they would show other results.
    """
    notes = []
    with staging(out, [MATRIX_FILE]) as draft:
        yield draft.folder
        new_folders = [draft.folder, *draft.folder.glob(f"{APART}/*")]
        edited_reports = []
        for folder in _result_folders(out):
            reports = _own_reports(folder)
            draft.replaced.update(reports, _matrix_and_evidence(folder))
            edited_reports.extend(_edited(folder, reports))
        for new_folder in new_folders:
            folder = out / new_folder.relative_to(draft.folder)
            notes.extend(_give_way_to_users_files(new_folder, folder, draft))
            _record_reports(new_folder)
            # Evidence is named by digests, so a file with such a name is this tool's even if no matrix names it.
            draft.replaced.update(folder / name for name in _taken_evidence_paths(new_folder, folder))
        for report in edited_reports:
            copy = _keep_copy(report, out, draft)
            notes.append(f"{report} was edited, so it is kept as {copy.name}.")
    for note in notes:
        listener.note(note)


def _result_folders(folder: Path) -> list[Path]:
    """Returns the folder, if it holds results, and the folders of the results that those name as kept apart."""
    if not holds_results(folder):
        return []
    folders = [folder]
    text = (folder / MATRIX_FILE).read_text("utf-8", "replace")
    for name in set(APART_PATH.findall(text)):
        if not (folder / APART).is_symlink() and not (folder / name).is_symlink():
            folders.extend(_result_folders(folder / name))
    return folders


def _matrix_and_evidence(folder: Path) -> list[Path]:
    """Returns a result folder's matrix.json, and the evidence that belongs to it."""
    text = (folder / MATRIX_FILE).read_text("utf-8", "replace")
    named = {REPORT_DIGESTS, *(f"{EVIDENCE}/{name}" for name in CASE_FILES)}
    named.update(match[0] for match in EVIDENCE_PATH.finditer(text))
    return [folder / name for name in (MATRIX_FILE, *named & evidence_files(folder))]


def _taken_evidence_paths(new_folder: Path, folder: Path) -> set[str]:
    """Returns the paths of the new files of evidence at which the folder has a file already."""
    return {name for name in evidence_files(new_folder) if (folder / name).is_file() or (folder / name).is_symlink()}


def _report_names(folder: Path) -> list[str]:
    """Returns the path, from the folder, of each file that stands where a report does."""
    files = []
    for name in REPORTS.values():
        files.append(folder / name)
        if name == REPORTS["constraints"] and not (folder / name).is_symlink():
            files.extend(folder.glob(f"{name}/*"))
    return [file.relative_to(folder).as_posix() for file in files if file.is_file()]


def _own_reports(folder: Path) -> list[Path]:
    """Returns the reports that this tool wrote in a folder. A copy that the user made of one is not among them."""
    digests = read_digests(folder / REPORT_DIGESTS)
    reports = []
    for name in _report_names(folder):
        if digests and name not in digests:
            continue
        signature = SIGNATURES[name.partition("/")[0]]
        if re.search(signature, (folder / name).read_text("utf-8", "replace")):
            reports.append(folder / name)
    return reports


def _edited(folder: Path, reports: list[Path]) -> list[Path]:
    """Returns those of a folder's reports that are known to have changed since they were written."""
    digests = read_digests(folder / REPORT_DIGESTS)
    if not digests:
        return []
    return [report for report in reports if file_digest(report) != digests[report.relative_to(folder).as_posix()]]


def _give_way_to_users_files(new_folder: Path, folder: Path, draft: Draft) -> list[str]:
    """Takes each report out of the draft whose place a file of the user's has, and returns the notes that say so."""
    obstacles = set()
    for name in _report_names(new_folder):
        obstacle = _obstacle(folder, name)
        if obstacle and obstacle not in draft.replaced:
            (new_folder / name).unlink()
            obstacles.add(obstacle)
    return [f"{path} is not from lora-parity, so it is kept, and that report left out." for path in sorted(obstacles)]


def _obstacle(folder: Path, name: str) -> Path | None:
    """Returns what stands at a report's path in the folder, or in the place of its sub-folder, if anything does."""
    report = folder / name
    if report.parent != folder and (report.parent.is_symlink() or report.parent.is_file()):
        return report.parent
    return report if os.path.lexists(report) else None


def _record_reports(new_folder: Path) -> None:
    digests = {name: file_digest(new_folder / name) for name in _report_names(new_folder)}
    (new_folder / REPORT_DIGESTS).write_text(json.dumps(digests, indent=1, sort_keys=True) + "\n", "utf-8")


def _keep_copy(report: Path, out: Path, draft: Draft) -> Path:
    """Copies an edited report into the draft under a name that is free, and returns the copy's path there."""
    names = (f"{report.stem}.edited-{number}{report.suffix}" for number in itertools.count(1))
    free_name = next(name for name in names if not os.path.lexists(report.with_name(name)))
    copy = draft.folder / report.with_name(free_name).relative_to(out)
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(report, copy)
    return copy
