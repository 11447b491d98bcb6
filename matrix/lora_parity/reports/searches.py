"""Puts what `bisect` and `isolate` found into tables, statements and commands."""

import dataclasses
import shlex
from collections import defaultdict

from lora_parity.core.packages import CONDA_PACKAGES, GGUF_CONVERTER
from lora_parity.core.text import counted, listed, printable, short, some
from lora_parity.reports.boundaries import boundary_statement
from lora_parity.reports.needs import probe_sentences, unmeasured_sentences
from lora_parity.reports.statement import Statement, listed_checks, without_full_stop
from lora_parity.reports.subjects import subject_notes
from lora_parity.reports.tables import Escape, grid
from lora_parity.results.searches import CRASH, Change, CulpritGroup, Search, SearchBoundary, SearchResult

LONGEST_REASON = 90
#: How many of each a sentence names.
MOST_ASSUMED_PACKAGES = 40
MOST_ONE_SIDED_PACKAGES = 4
MOST_MOVED_ALONG = 8
MOST_OBSTACLES = 3
MOST_CASES = 5
#: What it means for a listed package to have each verdict but `culprit`.
PACKAGE_VERDICTS = {
    "cleared": "Cleared, since the answers stay the same with their bad releases",
    "not exercised": "Not exercised, since the engine never imported them",
    "not told apart": "Not told apart from a culprit, since they could not be tried without it",
}


def search_tables(result: SearchResult, style: str = "simple", escape: Escape = printable) -> list[str]:
    """Returns the table of the search's probes, and that of the packages which it judged, if there are any."""
    probe_rows = []
    for probe in result.search.tried:
        reason = probe.reason
        if len(reason) > LONGEST_REASON:
            reason = f"{reason[:LONGEST_REASON]}…"
        probe_rows.append([short(probe.name), probe.verdict, str(probe.measured), reason])
    tables = [grid(["probe", "against the good end", "times measured", "detail"], probe_rows, style, escape)]
    package_rows = []
    for change in result.search.changes:
        if change.verdict != "assumed":
            package_rows.append([change.package, change.good or "-", change.bad or "-", change.verdict])
    if package_rows:
        tables.append(grid(["package", "good", "bad", "verdict"], package_rows, style, escape))
    return tables


def search_commands(result: SearchResult) -> list[tuple[str, str]]:
    """Returns the commands that a reader may want to run next, each after the words that lead up to it."""
    introductions = {}
    for boundary in result.boundaries:
        introductions[boundary.command] = f"To see {short(boundary.before)} → {short(boundary.after)} again:"
    commands = [(introduction, command) for command, introduction in introductions.items()]
    pip_steps = []
    if result.search.remove:
        pip_steps.append(shlex.join(["pip", "uninstall", *result.search.remove]))
    # pip would install Ollama's Python client, and would build llama.cpp's Python bindings.
    not_for_pip = [pin for pin in result.search.pin if pin.partition("==")[0] in (*CONDA_PACKAGES, GGUF_CONVERTER)]
    if for_pip := [pin for pin in result.search.pin if pin not in not_for_pip]:
        pip_steps.append(shlex.join(["pip", "install", *for_pip]))
    if not_for_pip:
        releases = ", ".join(pin.replace("==", ": ") for pin in not_for_pip)
        commands.append(("The good end has these releases, as a spec names them:", f"packages: {{{releases}}}"))
    if pip_steps:
        commands.append(("To get the good end's answers back:", " && ".join(pip_steps)))
    return commands


def search_statements(result: SearchResult) -> list[Statement]:
    """Returns the search's limits and effort, and then its culprits, boundaries and cleared packages."""
    search = result.search
    changes_by_package = {change.package: change for change in search.changes}
    cells_by_id = {cell.id: cell for cell in result.cells}
    sentences = [*search.notes, *assumptions(search.changes), _effort(search)]
    sentences += [_culprits(group, changes_by_package) for group in search.causes]
    statements = [Statement(sentence) for sentence in sentences]
    for boundary in result.boundaries:
        statement = boundary_statement(boundary, cells_by_id)
        further_sentences = (*statement.further_sentences, *_search_details(boundary))
        statements.append(dataclasses.replace(statement, further_sentences=further_sentences))
    if search.job == "bisect" and not result.boundaries:
        statements.append(Statement("No boundary was found."))
    for package_verdict, meaning in PACKAGE_VERDICTS.items():
        packages = [change.package for change in search.changes if change.verdict == package_verdict]
        if packages:
            statements.append(Statement(meaning, ", ".join(packages)))
    statements += map(Statement, probe_sentences(result.cells) + unmeasured_sentences(result.cells))
    statements += map(Statement, subject_notes(result.subject))
    return statements


def assumptions(changes: list[Change]) -> list[str]:
    """Returns sentences on the packages that neither of the user's two lists names.

    Those that only one end has are mostly torch's CUDA libraries, so few of them are named.
    """
    held = []
    moved = []
    only_good = []
    only_bad = []
    for change in changes:
        if change.verdict != "assumed":
            continue
        if change.good == change.bad:
            held.append(f"{change.package} {change.good}")
        elif change.good and change.bad:
            moved.append(_change_words(change))
        if not change.bad:
            only_good.append(change.package)
        if not change.good:
            only_bad.append(change.package)
    groups = [
        ("held", held, MOST_ASSUMED_PACKAGES),
        ("moved by the resolver", moved, MOST_ASSUMED_PACKAGES),
        ("only at the good end", only_good, MOST_ONE_SIDED_PACKAGES),
        ("only at the bad end", only_bad, MOST_ONE_SIDED_PACKAGES),
    ]
    return [f"In neither list, and {words}: {some(names, most)}." for words, names, most in groups if names]


def _effort(search: Search) -> str:
    """Returns the sentence that says how much the search tried."""
    checks = listed_checks(search.checks)
    if search.job == "isolate":
        return f"{counted(len(search.tried), 'environment')} were compared on {checks}."
    # Only a commit's hash can be shortened.
    kind = "commit" if short(search.good) != search.good else "release"
    return (
        f"{len(search.tried)} of the {counted(search.candidates or 0, kind)} of {search.package} from "
        f"{short(search.good)} to {short(search.bad)} were tried, on {checks}."
    )


def _change_words(change: Change) -> str:
    if change.good and change.bad:
        return f"{change.package} {change.good} → {change.bad}"
    if change.bad:
        return f"adding {change.package} {change.bad}"
    return f"removing {change.package} {change.good}"


def _culprits(group: CulpritGroup, changes_by_package: dict[str, Change]) -> str:
    """Returns the sentences that name changes which are enough to break agreement."""
    changes = listed(_change_words(changes_by_package[package]) for package in group.culprits)
    if len(group.culprits) == 1:
        text = f"The culprit is {changes}, which is enough to break {group.reason}."
    elif group.each_needed:
        text = f"The culprits are {changes}, which only together break {group.reason}."
    else:
        text = f"{changes} together break {group.reason}. Fewer of them would not run, so one may be innocent."
    if group.moved_with:
        text += f" The resolver had to move {some(group.moved_with, MOST_MOVED_ALONG)} along."
    return text


def _search_details(boundary: SearchBoundary) -> list[str]:
    """Returns sentences on what a search knows of a boundary and a plain matrix doesn't."""
    sentences = []
    if boundary.blame.reason:
        sentences.append(boundary.blame.reason)
    if boundary.commit and boundary.exact:
        sentences.append(f'The commit is {boundary.after}, "{boundary.commit}".')
    if boundary.hidden_by:
        obstacles = _obstacles(boundary.hidden_by)
        sentences.append(f"The change may lie at any of those, which could not be judged: {obstacles}.")
    cases = boundary.figures.get("differing")
    if cases and boundary.check not in (CRASH, "base", "adapter"):
        ending = ", …" if len(cases) > MOST_CASES else "."
        sentences.append(f"Cases: {', '.join(cases[:MOST_CASES])}{ending}")
    return sentences


def _obstacles(reasons_by_release: dict[str, str]) -> str:
    """Returns the releases that the search had to step around, grouped by why."""
    releases_by_reason: dict[str, list[str]] = defaultdict(list)
    for release, reason in reasons_by_release.items():
        releases_by_reason[without_full_stop(reason)].append(short(release))
    parts = [f"{listed(releases)} ({reason})" for reason, releases in releases_by_reason.items()]
    if len(parts) > MOST_OBSTACLES:
        parts = [*parts[:MOST_OBSTACLES], "and more"]
    return "; ".join(parts)
