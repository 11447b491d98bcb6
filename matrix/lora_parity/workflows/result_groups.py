"""Sorts result folders into groups that answer the same question, and merges each group into one matrix."""

import dataclasses
import filecmp
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.analysis.boundaries import with_boundaries
from lora_parity.core.cache import digest
from lora_parity.core.events import Listener
from lora_parity.results.cells import Cell
from lora_parity.results.folder import CASE_FILES, EVIDENCE, Results, pins_in
from lora_parity.results.merging import merge_cells, unshared
from lora_parity.results.model import Matrix
from lora_parity.results.searches import SearchResult


@dataclass
class MergeGroup:
    """Results that answer the same question, and so can be merged."""

    #: Their cells name each file of evidence by the path that it will have in the merged folder.
    matrices: list[Matrix] = field(default_factory=list)
    #: For each path in the merged folder, this is the file to copy there.
    files: dict[str, Path] = field(default_factory=dict)

    def takes(self, matrix: Matrix) -> bool:
        """Returns whether the matrix belongs here. A search's probes are no matrix, so a search stays alone."""
        first = self.matrices[0]
        if isinstance(matrix, SearchResult) or isinstance(first, SearchResult):
            return matrix == first
        return not any(unshared(member, matrix) for member in self.matrices)

    def add(self, results: Results, listener: Listener) -> None:
        """Adds a folder's matrix and its evidence. Files that the folder lacks are dropped from its cells."""
        named_paths = evidence_paths(results.matrix)
        new_paths = {path: self._add_file(path, results.folder / path) for path in named_paths if results.has(path)}
        for path in (f"{EVIDENCE}/{name}" for name in CASE_FILES):
            if results.has(path):
                self.files.setdefault(path, results.folder / path)

        missing = len(named_paths) - len(new_paths)
        if missing:
            listener.note(f"{results.folder} lacks {missing} of its files of evidence. The report does without them.")
        matrix = results.matrix
        if missing or any(old != new for old, new in new_paths.items()):
            matrix = with_evidence_paths(matrix, new_paths.get)
        if matrix not in self.matrices:
            self.matrices.append(matrix)

    def _add_file(self, path: str, file: Path) -> str:
        """Adds a file of evidence, and returns its path in the merged folder.

        That is a new path if a file with other content has the old one, as two days' records of one run do.
        """
        earlier_file = self.files.setdefault(path, file)
        if earlier_file == file or filecmp.cmp(earlier_file, file, shallow=False):
            return path
        stem, ending = os.path.splitext(path)
        content_digest = digest(file.read_bytes().hex())
        new_path = f"{stem[:120]}-{content_digest[:8]}{ending}"
        self.files.setdefault(new_path, file)
        return new_path

    def as_one_matrix(self) -> Matrix:
        """Returns one matrix with the cells of all, and the boundaries between them."""
        if len(self.matrices) == 1:
            return dataclasses.replace(self.matrices[0], since=None, apart=[])

        @functools.cache
        def pins_in_lock(path: str) -> Mapping[str, str]:
            return pins_in(self.read(path))

        def pins_of(cell: Cell) -> Mapping[str, str]:
            if "lock" in cell.evidence:
                return pins_in_lock(cell.evidence["lock"])
            return cell.packages

        return with_boundaries(merge_cells(self.matrices), self.matrices, pins_of)

    def read(self, path: str) -> str:
        """Returns the text of the file that gets this path in the merged folder."""
        return self.files[path].read_text("utf-8", "replace")


def group_results(folders: Sequence[Path], listener: Listener) -> list[MergeGroup]:
    """Reads result folders, with the results that they keep apart, and puts each into the first group that takes it."""
    groups: list[MergeGroup] = []
    for folder in folders:
        for results in Results.read(folder).with_those_apart():
            group = next((group for group in groups if group.takes(results.matrix)), None)
            if group is None:
                group = MergeGroup()
                groups.append(group)
            group.add(results, listener)
    return groups


def evidence_paths(matrix: Matrix) -> set[str]:
    """Returns the paths of all the files of evidence that a matrix's cells name."""
    paths: set[str] = set()
    for cell in matrix.measurements:
        paths.update(cell.evidence.values())
    return paths


def with_evidence_paths(matrix: Matrix, new_path_of: Callable[[str], str | None]) -> Matrix:
    """Returns the matrix with a new path for each file of evidence. A file whose new path is None is dropped."""

    def with_new_paths(cell: Cell) -> Cell:
        evidence = {}
        for name, old_path in cell.evidence.items():
            new_path = new_path_of(old_path)
            if new_path:
                evidence[name] = new_path
        return dataclasses.replace(cell, evidence=evidence, also=[with_new_paths(other) for other in cell.also])

    return dataclasses.replace(matrix, cells=[with_new_paths(cell) for cell in matrix.cells])
