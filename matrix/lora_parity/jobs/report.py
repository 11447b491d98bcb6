"""Merges result folders into one, and holds it against earlier results."""

from __future__ import annotations

import dataclasses
import filecmp
import functools
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.cache import digest
from lora_parity.errors import InputError, unknown
from lora_parity.events import Listener, Silent
from lora_parity.files import staging
from lora_parity.results.folder import APART, CASES_FILE, EVIDENCE, OWN, STRESS_FILE, check_writable, write_folder
from lora_parity.results.merging import merge_cells
from lora_parity.results.news import since
from lora_parity.results.reading import Results, pins_in
from lora_parity.results.redaction import redacted
from lora_parity.results.searches import SearchResult
from lora_parity.results.studies import unshared
from lora_parity.results.values import Apart, Cell, Matrix
from lora_parity.search.merged import with_boundaries

#: The folders under evidence/ that each choice keeps.
KEPT = {"records": ("records", "logs", "locks"), "logs": ("logs", "locks"), "locks": ("locks",)}


@dataclass
class Study:
    """Results that answer one question. The files that their cells name are theirs in the merged folder."""

    matrices: list[Matrix] = field(default_factory=list)
    files: dict[str, Path] = field(default_factory=dict)

    def takes(self, matrix: Matrix) -> bool:
        """A search's probes are no matrix, so it stays alone."""
        searches = any(isinstance(found, SearchResult) for found in (matrix, self.matrices[0]))
        return matrix in self.matrices[:1] if searches else not any(unshared(own, matrix) for own in self.matrices)

    def add(self, results: Results, listener: Listener) -> None:
        moved: dict[str, str] = {}
        named = {path for cell in results.values.measurements for path in cell.evidence.values()}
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
        matrix = results.values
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
    folders: Sequence[Path],
    out: Path,
    *,
    against: Path | None = None,
    redact: bool = False,
    keep: str = "records",
    listener: Listener | None = None,
) -> dict[Path, Matrix]:
    """Each folder that was written, with its matrix: `out`, and those inside it for results that stay apart."""
    if keep not in KEPT:
        raise InputError(f"--keep: {unknown('kind of evidence', keep, KEPT)}")
    check_writable(out)
    records = keep == "records"
    if (redact or not records) and any(out.resolve() in (f.resolve(), *f.resolve().parents) for f in folders):
        raise InputError(f"This would take evidence out of the results in {out}. Give another folder with --out.")
    earlier = [results.values for results in Results.read(against).with_those_apart()] if against else []
    studies = _studies(folders, listener or Silent())
    matrices = [study.merged() for study in studies]
    apart = {f"{APART}/{at}-{_slug(matrix)}": matrix for at, matrix in enumerate(matrices[1:], 2)}
    others = [Apart(name, unshared(matrices[0], matrix) or ["job"]) for name, matrix in apart.items()]
    matrices[0] = dataclasses.replace(matrices[0], apart=others)
    written = {}
    # `out` may be among the folders that are read.
    with staging(out, OWN) as draft:
        for name, study, matrix in zip(["", *apart], studies, matrices, strict=True):
            matrix = dataclasses.replace(matrix, since=since(matrix, earlier)) if earlier else matrix
            matrix = redacted(matrix) if redact else matrix
            if not records:
                matrix = _with_evidence(matrix, lambda path: path if path.split("/")[1] in KEPT[keep] else None)
            kept = {path for cell in matrix.measurements for path in cell.evidence.values()}
            kept |= {path for path in study.files if path.count("/") == 1 and records and not redact}
            files = {
                path.removeprefix(f"{EVIDENCE}/"): functools.partial(study.files[path].read_text, "utf-8", "replace")
                for path in kept
            }
            written[out / name] = write_folder(draft / name, matrix, files)
    return written


def _studies(folders: Sequence[Path], listener: Listener) -> list[Study]:
    studies: list[Study] = []
    for folder in folders:
        for results in Results.read(folder).with_those_apart():
            study = next((study for study in studies if study.takes(results.values)), None)
            if study is None:
                studies.append(study := Study())
            study.add(results, listener)
    return studies


def _slug(matrix: Matrix) -> str:
    return re.sub(r"[^A-Za-z0-9._]+", "-", matrix.subject["model"]["name"].rstrip("/").rpartition("/")[2])[:60]
