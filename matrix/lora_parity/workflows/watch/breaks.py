"""Follows up one break: bisects it, and writes its repro."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.errors import ParityError
from lora_parity.core.events import Listener
from lora_parity.core.files import atomically, remove_drafts
from lora_parity.reports.feed import News
from lora_parity.reports.markdown import escape
from lora_parity.results.cells import Cell
from lora_parity.results.searches import SearchResult
from lora_parity.results.steps import ReleaseStep
from lora_parity.runner.plan import Run
from lora_parity.spec.load import Spec
from lora_parity.workflows.bisect import bisect
from lora_parity.workflows.explain import repro
from lora_parity.workflows.watch.releases import WatchedRuns
from lora_parity.workflows.watch.site import NOTE_FILE, REPRO, SEARCH, Site


@dataclass(frozen=True)
class BreakFollower:
    """Follows up the breaks in one site."""

    spec: Spec
    runs: WatchedRuns
    site: Site
    listener: Listener

    def follow_new_breaks(self) -> None:
        """Gives a folder to each break that has none, and whose failing release the spec still stands for."""
        for step in self.site.steps():
            if step.change != "broke" or self.site.break_folder(step).exists():
                continue
            if failing_run := self.runs.outline_of(step.newer):
                self.listener.note(f"{News(step).title}.")
                self._follow(step, failing_run)

    def _follow(self, step: ReleaseStep, failing_run: Run) -> None:
        """Writes the break's folder, whole or not at all."""
        folder = self.site.break_folder(step)
        remove_drafts(folder)
        with tempfile.TemporaryDirectory() as scratch, atomically(folder) as draft:
            draft.mkdir()
            results = Path(scratch, "results")
            search = self._bisect(step, failing_run, results)
            if search:
                search = self._published(results, draft / SEARCH)
            if search and search.boundaries:
                failing_cell = search.boundaries[0].cells[1]
            else:
                # The site may have no records, so they are taken from the cache again.
                self.runs.measure([failing_run], results)
                failing_cell = step.newer.id

            if self._may_publish_repro(step.newer, failing_run):
                self._write_repro(results, failing_cell, draft / REPRO)
            else:
                private = self.site.private_folder / step.name
                self.listener.note(f"Its repro holds your cases or your adapter, so it is not in the site: {private}")
                if not private.exists():
                    self._write_repro(results, failing_cell, private)
            news = News(step, search)
            (draft / NOTE_FILE).write_text(f"# {escape(news.title)}\n\n{escape(news.summary)}\n", "utf-8")

    def _bisect(self, step: ReleaseStep, failing_run: Run, out: Path) -> SearchResult | None:
        """Returns the bisection between the step's two releases, or None if there can be none.

        It is worth making between neighbours too, since it tells the package from those that moved with it.
        """
        if step.newer.status == "unsupported":
            # A search follows other answers or a crash, and steps around a refusal.
            return None
        try:
            return bisect(
                self.spec.with_matrix([failing_run.variant.as_entry()]),
                out,
                package=step.package,
                good=step.before,
                bad=step.after,
                crash=step.newer.status != "differs",
                adapter=step.newer.adapter,
                listener=self.listener,
            )
        except ParityError as error:
            self.listener.note(f"It could not be bisected: {error}")
            return None

    def _published(self, results: Path, out: Path) -> SearchResult:
        """Returns a search as the site shows it, after copying it there."""
        search = self.site.copy_for_publishing(results, out)
        assert isinstance(search, SearchResult)
        return search

    def _may_publish_repro(self, cell: Cell, run: Run) -> bool:
        """Returns whether a repro would hold nothing that the site doesn't show already or that is not public.

        It has the failing cases, and the weights of an adapter in a folder of the user's.
        """
        if self.site.redact:
            return False
        adapter = cell.sources.get("adapter")
        if adapter is None or not run.subject.has_trained_weights:
            return True
        return bool(adapter.get("synthetic") or adapter.get("revision"))

    def _write_repro(self, results: Path, cell_id: str, out: Path) -> None:
        try:
            repro(results, cell_id, out=out, listener=self.listener)
        except ParityError as error:
            self.listener.note(f"It gets no repro: {error}")
