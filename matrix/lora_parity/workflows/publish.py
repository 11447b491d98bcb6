"""Merges result folders into one, and holds it against earlier results."""

import dataclasses
import filecmp
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.analysis.boundaries import with_boundaries
from lora_parity.core.cache import digest
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, staging, user_path
from lora_parity.reports import chosen_formats, write_reports
from lora_parity.results.folder import (
    APART,
    CASES_FILE,
    EVIDENCE,
    MATRIX_FILE,
    STRESS_FILE,
    Results,
    check_writable,
    own_results,
    pins_in,
    write_folder,
)
from lora_parity.results.merging import merge_cells, since, unshared
from lora_parity.results.model import Apart, Cell, Matrix
from lora_parity.results.privacy import redacted
from lora_parity.results.searches import SearchResult

#: The folders under evidence/ that each choice keeps.
KEPT = {"records": ("records", "logs", "locks"), "logs": ("logs", "locks"), "locks": ("locks",)}


@dataclass
class MergeGroup:
    """Results that answer one question. The files that their cells name are theirs in the merged folder."""

    matrices: list[Matrix] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)

    def takes(self, matrix: Matrix) -> bool:
        """A search's probes are no matrix, so it stays alone."""
        searches = any(isinstance(found, SearchResult) for found in (matrix, self.matrices[0]))
        return matrix in self.matrices[:1] if searches else not any(unshared(own, matrix) for own in self.matrices)

    def add(self, results: Results, listener: Listener) -> None:
        moved: dict[str, str] = {}
        named = {path for cell in results.matrix.measurements for path in cell.evidence.values()}
        for path in filter(results.has, named):
            file = results.folder / path
            taken = self.files.setdefault(path, file)
            # Two days' records of one run have the same name.
            same = taken == file or filecmp.cmp(taken, file, shallow=False)
            stem, ending = os.path.splitext(path)
            moved[path] = path if same else f"{stem[:120]}-{digest(file.read_bytes().hex())[:8]}{ending}"
            self.files.setdefault(moved[path], file)
        for path in filter(results.has, (f"{EVIDENCE}/{CASES_FILE}", f"{EVIDENCE}/{STRESS_FILE}")):
            self.files.setdefault(path, results.folder / path)
        if missing := len(named) - len(moved):
            listener.note(f"{results.folder} lacks {missing} of its files of evidence. The report does without them.")
        matrix = results.matrix
        if missing or any(old != new for old, new in moved.items()):
            matrix = _with_evidence(matrix, moved.get)
        if matrix not in self.matrices:
            self.matrices.append(matrix)

    def merged(self) -> Matrix:
        if len(self.matrices) == 1:
            return dataclasses.replace(self.matrices[0], since=None, apart=[])
        read = functools.cache(lambda path: pins_in(self.files[path].read_text("utf-8", "replace")))
        return with_boundaries(
            merge_cells(self.matrices),
            self.matrices,
            lambda cell: read(cell.evidence["lock"]) if "lock" in cell.evidence else cell.packages,
        )


def _with_evidence(matrix: Matrix, path_of: Callable[[str], str | None]) -> Matrix:
    def changed(cell: Cell) -> Cell:
        evidence = {name: new for name, old in cell.evidence.items() if (new := path_of(old))}
        return dataclasses.replace(cell, evidence=evidence, also=list(map(changed, cell.also)))

    return dataclasses.replace(matrix, cells=list(map(changed, matrix.cells)))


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
    """Merges result folders. Returns each one that it wrote: `out`, and in it those for results that stay apart."""
    paths, out, chosen = list(map(user_path, folders)), user_path(out), chosen_formats(formats)
    if keep not in KEPT:
        raise InputError(f"--keep: {unknown('kind of evidence', keep, KEPT)}")
    check_writable(out)
    records = keep == "records"
    if (redact or not records) and any(out.resolve() in (f.resolve(), *f.resolve().parents) for f in paths):
        raise InputError(f"This would take evidence out of the results in {out}. Give another folder with --out.")
    earlier = [results.matrix for results in Results.read(user_path(against)).with_those_apart()] if against else []
    groups = _groups(paths, listener or LogListener())
    matrices = [group.merged() for group in groups]
    apart = {f"{APART}/{at}-{_slug(matrix)}": matrix for at, matrix in enumerate(matrices[1:], 2)}
    others = [Apart(name, unshared(matrices[0], matrix) or ["job"]) for name, matrix in apart.items()]
    matrices[0] = dataclasses.replace(matrices[0], apart=others)
    written = {}
    # `out` may be among the folders that are read.
    with staging(out, own_results(out), last=MATRIX_FILE) as draft:
        for name, group, matrix in zip(["", *apart], groups, matrices, strict=True):
            matrix = dataclasses.replace(matrix, since=since(matrix, earlier)) if earlier else matrix
            matrix = redacted(matrix) if redact else matrix
            if not records:
                matrix = _with_evidence(matrix, lambda path: path if path.split("/")[1] in KEPT[keep] else None)
            kept = {path for cell in matrix.measurements for path in cell.evidence.values()}
            kept |= {path for path in group.files if path.count("/") == 1 and records and not redact}
            files = {
                path.removeprefix(f"{EVIDENCE}/"): functools.partial(group.files[path].read_text, "utf-8", "replace")
                for path in kept
            }
            written[out / name] = write_folder(draft / name, matrix, files)
    for folder, matrix in written.items():
        write_reports(folder, matrix, chosen, listener)
    return written


def _groups(folders: Sequence[Path], listener: Listener) -> list[MergeGroup]:
    groups: list[MergeGroup] = []
    for folder in folders:
        for results in Results.read(folder).with_those_apart():
            group = next((group for group in groups if group.takes(results.matrix)), None)
            if group is None:
                groups.append(group := MergeGroup())
            group.add(results, listener)
    return groups


def _slug(matrix: Matrix) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", matrix.subject["model"]["name"].rstrip("/").rpartition("/")[2])[:60]
