"""Merges result folders into one, and compares it with earlier results."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.reports import chosen_formats, write_reports
from lora_parity.results.folder import APART, EVIDENCE, Results, check_writable, write_folder
from lora_parity.results.merging import since, unshared
from lora_parity.results.model import Apart, Matrix
from lora_parity.results.redaction import redacted
from lora_parity.results.replacing import replacing_results
from lora_parity.workflows.result_groups import MergeGroup, evidence_paths, group_results, with_evidence_paths

#: These are the folders under evidence/ that each choice of --keep keeps.
KEPT = {"records": ("records", "logs", "locks"), "logs": ("logs", "locks"), "locks": ("locks",)}


def report(
    folders: Sequence[PathArgument],
    out: PathArgument,
    *,
    against: PathArgument | None = None,
    redact: bool = False,
    keep: str = "records",
    formats: Iterable[str] | None = None,
    listener: Listener | None = None,
) -> dict[Path, Matrix]:
    """Merges result folders, and returns the matrix of each folder that it wrote.

    The first of those is `out`. Results that can't be merged with the first get folders of their own inside it.
    """
    listener = listener or LogListener()
    paths = [user_path(folder) for folder in folders]
    out = user_path(out)
    report_formats = chosen_formats(formats)
    if keep not in KEPT:
        raise InputError(f"--keep: {unknown('kind of evidence', keep, KEPT)}")
    check_writable(out)
    drops_evidence = redact or keep != "records"
    if drops_evidence and any(path.resolve().is_relative_to(out.resolve()) for path in paths):
        raise InputError(f"This would take evidence out of the results in {out}. Give another folder with --out.")
    earlier = []
    if against:
        earlier = [results.matrix for results in Results.read(user_path(against)).with_those_apart()]
    groups = group_results(paths, listener)
    matrices = _by_subfolder([group.as_one_matrix() for group in groups])

    written = {}
    # Nothing in `out` is replaced until all is written, since it may be among the folders that are read.
    with replacing_results(out, listener) as draft:
        for group, (subfolder, matrix) in zip(groups, matrices.items(), strict=True):
            if earlier:
                matrix = dataclasses.replace(matrix, since=since(matrix, earlier))
            if redact:
                matrix = redacted(matrix)
            if keep != "records":
                matrix = _with_evidence_in(matrix, KEPT[keep])
            matrix = _write_group(draft / subfolder, matrix, group, with_cases=not drops_evidence)
            write_reports(draft / subfolder, matrix, report_formats)
            written[out / subfolder] = matrix
    return written


def _by_subfolder(matrices: list[Matrix]) -> dict[str, Matrix]:
    """Returns each matrix by its folder within the output. The first gets "", and lists where the others are."""
    first = matrices[0]
    others = {}
    apart = []
    for number, matrix in enumerate(matrices[1:], start=2):
        subfolder = f"{APART}/{number}-{_model_slug(matrix)}"
        others[subfolder] = matrix
        # If the subjects are the same, one of the two is a search.
        apart.append(Apart(subfolder, unshared(first, matrix) or ["job"]))
    return {"": dataclasses.replace(first, apart=apart), **others}


def _model_slug(matrix: Matrix) -> str:
    """Returns the last part of the model's name, made fit for a folder's name."""
    last_part = matrix.subject["model"]["name"].rstrip("/").rpartition("/")[2]
    return re.sub(r"[^A-Za-z0-9._]+", "-", last_part)[:60]


def _with_evidence_in(matrix: Matrix, kept_folders: Sequence[str]) -> Matrix:
    """Returns the matrix with only the evidence that is in some of the folders under evidence/."""

    def path_if_kept(path: str) -> str | None:
        folder = path.split("/")[1]
        return path if folder in kept_folders else None

    return with_evidence_paths(matrix, path_if_kept)


def _write_group(folder: Path, matrix: Matrix, group: MergeGroup, *, with_cases: bool) -> Matrix:
    """Writes a group's matrix with the evidence that it still names, and returns the matrix as it was written."""
    paths = evidence_paths(matrix)
    if with_cases:
        # The files of cases are those that stand directly in evidence/.
        paths.update(path for path in group.files if path.count("/") == 1)
    files = {path.removeprefix(f"{EVIDENCE}/"): functools.partial(group.read, path) for path in paths}
    return write_folder(folder, matrix, files)
