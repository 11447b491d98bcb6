"""The folder that `watch` keeps up: a result folder with a feed, and with a folder for each break."""

import tempfile
from pathlib import Path

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener
from lora_parity.core.files import write_text
from lora_parity.reports.feed import News, atom_feed, ids_in
from lora_parity.results.folder import MATRIX_FILE, Results, check_writable, holds_results
from lora_parity.results.merging import unshared
from lora_parity.results.model import Matrix
from lora_parity.results.searches import SearchResult
from lora_parity.results.steps import ReleaseStep, release_steps
from lora_parity.workflows.publish import KEPT, report

FEED_FILE = "feed.xml"
#: Each break has a folder in this one. That holds a note, and may hold the other two folders.
BREAKS = "breaks"
NOTE_FILE = "README.md"
SEARCH = "search"
REPRO = "repro"


class Site:
    """Reads and writes a site. Making one raises InputError if the folder can't be used as it is asked to be."""

    def __init__(self, folder: Path, *, redact: bool, keep: str, listener: Listener) -> None:
        if keep not in KEPT:
            raise InputError(f"--keep: {unknown('kind of evidence', keep, KEPT)}")
        check_writable(folder)
        self.folder = folder
        self._keep = keep
        self._listener = listener
        #: It is None until something has been published.
        self.matrix = Results.read(folder).matrix if holds_results(folder) else None
        if isinstance(self.matrix, SearchResult):
            raise InputError(f"{folder} holds the results of a search. Choose another folder with --out.")
        if redact and self.matrix and not self.matrix.redacted:
            raise InputError(f"{folder} was written without --redact, and holds your cases. Give a new folder.")
        #: A site that is redacted stays so, also if the flag is forgotten.
        self.redact = redact or bool(self.matrix and self.matrix.redacted)
        #: The ids of the news that the feed had when the site was opened.
        self.announced = self._ids_in_feed()
        if (folder / BREAKS).is_symlink() or (folder / BREAKS).is_file():
            raise InputError(f"{folder / BREAKS} is not a folder of lora-parity's. Choose another --out.")

    def _ids_in_feed(self) -> set[str]:
        file = self.folder / FEED_FILE
        ids = ids_in(file.read_bytes()) if file.exists() else set()
        if ids is None:
            raise InputError(f"{file} is not from lora-parity, and would be replaced. Choose another --out.")
        return ids

    @property
    def private_folder(self) -> Path:
        """The folder beside the site, for the repros that must not be published with it."""
        folder = self.folder.resolve()
        return folder.with_name(f"{folder.name}-private")

    def copy_for_publishing(self, results: Path, out: Path) -> Matrix:
        """Copies a result folder with only what this site may show, and returns the copy's matrix."""
        written = report([results], out, redact=self.redact, keep=self._keep, listener=self._listener)
        return written[out]

    def add(self, results: Path) -> None:
        """Merges a result folder into the site. If they answer different questions, the earlier results move apart."""
        with tempfile.TemporaryDirectory() as scratch:
            public = Path(scratch, "public")
            new_matrix = self.copy_for_publishing(results, public)
            folders = [public]
            if self.matrix and (changed := unshared(new_matrix, self.matrix)):
                self._listener.note(f"The site's results move to apart/, since these changed: {', '.join(changed)}.")
                folders.append(self.folder)
            elif self.matrix:
                # The site comes first, so that its rows keep their places.
                folders.insert(0, self.folder)
            self.matrix = report(folders, self.folder, listener=self._listener)[self.folder]

    def steps(self) -> list[ReleaseStep]:
        return release_steps(self.matrix) if self.matrix else []

    def break_folder(self, step: ReleaseStep) -> Path:
        """Returns the folder for a break. It is there once the break has been followed up."""
        return self.folder / BREAKS / step.name

    def news(self) -> list[News]:
        """Returns each step in the site's table, with what its folder holds."""
        return [self._news_of(step) for step in self.steps()]

    def _news_of(self, step: ReleaseStep) -> News:
        path = f"{BREAKS}/{step.name}"
        repro_folder = f"{path}/{REPRO}" if (self.folder / path / REPRO).is_dir() else None
        if not (self.folder / path / SEARCH / MATRIX_FILE).is_file():
            return News(step, repro_folder=repro_folder)
        search = Results.read(self.folder / path / SEARCH).matrix
        return News(step, search if isinstance(search, SearchResult) else None, f"{path}/{SEARCH}", repro_folder)

    def write_feed(self) -> None:
        if self.matrix:
            write_text(self.folder / FEED_FILE, atom_feed(self.matrix, self.news()))
