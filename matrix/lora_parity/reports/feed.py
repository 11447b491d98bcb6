"""Words what broke and what was fixed from release to release, and writes it as an Atom feed."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote
from xml.etree import ElementTree

from lora_parity.core.cache import digest
from lora_parity.core.text import printable
from lora_parity.reports import verdict
from lora_parity.reports.sentences import sentences
from lora_parity.results.cells import Cell
from lora_parity.results.folder import REPORTS
from lora_parity.results.model import Matrix
from lora_parity.results.searches import SearchResult
from lora_parity.results.steps import ReleaseStep

ATOM = "http://www.w3.org/2005/Atom"
#: Every id in a feed starts with this.
ID_START = "urn:lora-parity:"
#: A feed needs a date even if nothing has been measured.
NO_DATE = "1970-01-01T00:00:00+00:00"


@dataclass(frozen=True)
class News:
    """A step between two releases, with what has been found out about it. Paths start at the site's folder."""

    step: ReleaseStep
    #: The bisection of a break, and the folder of its results.
    search: SearchResult | None = None
    search_folder: str | None = None
    #: The folder of its repro, if that is published.
    repro_folder: str | None = None

    @property
    def id(self) -> str:
        return f"{ID_START}{digest(self.step.name)}"

    @property
    def title(self) -> str:
        """It names the two releases that the bisection came to, or else the two in the table."""
        step = self.step
        before, after = step.before, step.after
        if self.search and self.search.boundaries:
            before, after = self.search.boundaries[0].before, self.search.boundaries[0].after
        subject = f"Adapter {step.newer.adapter}" if step.newer.adapter else "The base model"
        happened = "broke" if step.change == "broke" else "was fixed"
        return f"{subject} {happened} between {step.package} {before} and {after}"

    @property
    def summary(self) -> str:
        """It gives the verdicts on both sides, and what the bisection found."""
        older, newer = self.step.older, self.step.newer
        if self.search and self.search.boundaries:
            return f"{_outcome(older)} {_outcome(newer)} {sentences(self.search)[0]}"
        if self.step.change == "broke":
            return " ".join([_outcome(older), *verdict.in_one_sentence([newer])])
        return " ".join([*verdict.in_one_sentence([older]), _outcome(newer)])

    @property
    def date(self) -> str:
        return max(self.step.older.date or NO_DATE, self.step.newer.date or NO_DATE)


def atom_feed(matrix: Matrix, news: Sequence[News]) -> str:
    """Returns the feed, with the latest news first. Its links are relative, so the site may be served anywhere."""
    model = matrix.subject["model"]
    feed = ElementTree.Element("feed", xmlns=ATOM)
    _add(feed, "id", f"{ID_START}{digest(model['digest'], matrix.subject['cases']['digest'])}")
    _add(feed, "title", f"LoRA parity for {model['name']}")
    _add(feed, "updated", matrix.date or NO_DATE)
    _add(ElementTree.SubElement(feed, "author"), "name", "lora-parity")
    _link(feed, "alternate", REPORTS["html"])
    for item in sorted(news, key=lambda item: (item.date, item.id), reverse=True):
        entry = ElementTree.SubElement(feed, "entry")
        _add(entry, "id", item.id)
        _add(entry, "title", item.title)
        _add(entry, "updated", item.date)
        ElementTree.SubElement(entry, "category", term=item.step.change)
        _add(entry, "summary", item.summary)
        page = f"{item.search_folder}/{REPORTS['html']}" if item.search_folder else REPORTS["html"]
        _link(entry, "alternate", page)
        if item.repro_folder:
            _link(entry, "related", f"{item.repro_folder}/BUG.md")
    ElementTree.indent(feed)
    return ElementTree.tostring(feed, encoding="unicode", xml_declaration=False) + "\n"


def ids_in(feed: bytes) -> set[str] | None:
    """Returns the ids in a feed that `atom_feed` wrote, or None for any other file."""
    try:
        root = ElementTree.fromstring(feed)
    except ElementTree.ParseError:
        return None
    ids = {element.text or "" for element in root.iter(f"{{{ATOM}}}id")}
    is_ours = ids and all(text.startswith(ID_START) for text in ids)
    return ids if is_ours else None


def _outcome(cell: Cell) -> str:
    return f"{cell.label} {verdict.outcome(cell)}."


def _add(parent: ElementTree.Element, tag: str, text: str) -> None:
    # XML can't hold control characters, even escaped.
    ElementTree.SubElement(parent, tag).text = printable(text)


def _link(parent: ElementTree.Element, relation: str, path: str) -> None:
    ElementTree.SubElement(parent, "link", rel=relation, href=quote(path))
