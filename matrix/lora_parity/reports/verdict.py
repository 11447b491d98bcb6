"""Decides what is said of a cell's verdict: its status, lowest failing check, reason, cause, advice and place.

The other reports only lay these words out. The parts come first in this file, and then the whole verdict at each
length that a report needs.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass

from lora_parity.core.checks import check_type
from lora_parity.core.text import some
from lora_parity.reports.both_bases import sentences_on_faults_behind
from lora_parity.reports.needs import WITH_FLAGS, agrees_with_flags
from lora_parity.reports.places import place_sentence
from lora_parity.reports.quantisation import is_quantised
from lora_parity.reports.statement import (
    MOST_NAMED,
    Statement,
    distinct_labels,
    for_adapters,
    listed_checks,
    with_full_stop,
    without_full_stop,
)
from lora_parity.reports.tables import distance_of
from lora_parity.results.cells import Cell
from lora_parity.results.findings import Diagnosis
from lora_parity.results.model import Boundary

#: What a run did, for each status but `differs`.
OUTCOMES = {
    "agree": "agrees",
    "unresolvable": "can't be installed",
    "skipped": "was skipped",
    "build_failed": "could not be built",
    "not_run": "was not run",
    "crashed": "crashed",
    "timeout": "timed out",
    "unsupported": "is unsupported",
    "inconclusive": "is inconclusive",
}
#: A run with one of these statuses never came to an adapter, so its verdict names none.
WHOLE_RUN_STATUSES = ("unresolvable", "skipped", "build_failed")
DIAGNOSIS = "Diagnosis"
ADVICE = "Try this"
#: So many characters of a wrong answer are quoted.
LONGEST_QUOTE = 80


# The status.


def status_words(status: str) -> str:
    """Returns a status's name as it is spoken, such as "not run"."""
    return status.replace("_", " ")


def outcome(cell: Cell) -> str:
    """Returns what the cell's run did, such as "timed out" or "differs at `base`", which is its lowest failure."""
    if cell.status == "differs":
        return f"differs at `{cell.failed_checks[0]}`"
    return OUTCOMES[cell.status]


def status_and_reason(cell: Cell) -> str:
    """Returns the line that heads a cell's evidence."""
    if agrees_with_flags(cell):
        return f"{cell.status}, {WITH_FLAGS}: {cell.reason}"
    return f"{cell.status}: {cell.reason}"


# The cause and the advice.


def known_cause(cause: Diagnosis | None) -> Diagnosis | None:
    """Returns the cause, unless all that it says is that the evidence fits none."""
    if cause is None or cause.kind == "unknown":
        return None
    return cause


def stands_alone(cause: Diagnosis | None) -> bool:
    """Tells whether a check has a cause that is more than the result of a lower check's fault."""
    return cause is not None and cause.kind != "follows"


def repair_command(cause: Diagnosis | None) -> str | None:
    """Returns the command that repairs the adapter, if the cause has one."""
    return cause.fields.get("command") if cause else None


def labelled_cause(cause: Diagnosis | None) -> list[tuple[str, str]]:
    """Returns the cause and its advice, each after its label, for a report that sets labels off."""
    if cause is None:
        return []
    parts = [(DIAGNOSIS, cause.text)]
    if cause.advice:
        parts.append((ADVICE, cause.advice))
    return parts


def cause_sentences(cause: Diagnosis | None) -> list[str]:
    """Returns a sentence for the cause and one for its advice, as far as there are any."""
    return [f"{label}: {text}." for label, text in labelled_cause(cause)]


def advice_sentences(cause: Diagnosis | None) -> list[str]:
    """Returns the sentence that gives the cause's advice, if it has any."""
    if cause is None or not cause.advice:
        return []
    return [f"{ADVICE}: {cause.advice}."]


def stage_and_cause(check: str, agreeing: Collection[str], cell: Cell, cause: Diagnosis | None) -> list[str]:
    """Returns sentences on why a check differs: the stage that the agreeing checks point to, and then the cause."""
    sentences = []
    # Where only the way of scoring is wrong, the failing check says nothing of the stage.
    if cause is None or cause.kind != "prompt_logprobs":
        sentences += _stage_sentences(check, agreeing, cell)
    if cause and not known_cause(cause):
        return [*sentences, "No known cause fits the evidence."]
    return sentences + cause_sentences(cause)


def _stage_sentences(check: str, agreeing: Collection[str], cell: Cell) -> list[str]:
    """Returns the sentence that names a failing check's stage. There is none unless every check below it agrees."""
    kind = check_type(check)
    checks_below = []
    if kind.uses_weights:
        checks_below = [name for name in ("tokens", *kind.follows) if name != "adapter" or cell.adapter]
    if not kind.stage or not set(checks_below) <= set(agreeing):
        return []
    stage = kind.stage
    if check == "generation" and cell.settings["generation"].get("num_beams", 1) > 1:
        stage = "beam search"
    if not checks_below:
        return [f"The cause lies in {stage}."]
    verb = "agree" if len(checks_below) > 1 else "agrees"
    return [f"{listed_checks(checks_below)} {verb}, so the cause lies in {stage}."]


def boundary_cause_in_brief(boundary: Boundary, sides: Iterable[Cell]) -> list[str]:
    """Returns the sentence with a boundary's known cause, unless the verdict on one of its two cells gives the same."""
    cause = known_cause(boundary.cause)
    if cause is None:
        return []
    for cell in sides:
        if cell.cause and cell.cause.kind == cause.kind:
            return []
    return [f"{DIAGNOSIS}: {cause.text}."]


# The place.


def _place_sentences(cell: Cell) -> tuple[str, ...]:
    """Returns a sentence for each of the cell's checks that found the block in which the difference begins."""
    sentences = [place_sentence(finding.figures) for finding in cell.checks.values()]
    return tuple(filter(None, sentences))


# The whole verdict, on all the runs that share it.


@dataclass(frozen=True)
class AlikeRuns:
    """Runs that went wrong in the same way with the same adapters, so that one verdict speaks for all."""

    #: The cells of each run.
    runs: list[list[Cell]]

    @property
    def example(self) -> Cell:
        """The cell that stands for all."""
        return self.runs[0][0]

    @property
    def cells(self) -> list[Cell]:
        """The cells of all the runs."""
        cells = []
        for run in self.runs:
            cells += run
        return cells

    @property
    def claim(self) -> str:
        """Which runs did what, such as "Each of A and B differs at `base` for adapter a"."""
        cell = self.example
        if cell.reference:
            who = f"The reference, {cell.label},"
        else:
            who = some([run[0].label for run in self.runs], MOST_NAMED)
        if len(self.runs) > 1:
            who = f"Each of {who}"
        what = outcome(cell)
        if cell.reference and cell.status == "differs":
            what = f"fails `{cell.failed_checks[0]}`"
        if cell.status not in WHOLE_RUN_STATUSES:
            what += for_adapters(member.adapter for member in self.runs[0])
        return f"{who} {what}"


def _alike_runs(cells: Iterable[Cell], why: Callable[[Cell], Hashable]) -> list[AlikeRuns]:
    """Groups the cells that don't agree. `why` returns what must be equal, besides status and lowest failing check."""
    cells_by_run: dict[tuple[str, Hashable], list[Cell]] = defaultdict(list)
    for cell in cells:
        if cell.status != "agree":
            failure = (cell.reference, cell.status, tuple(cell.failed_checks[:1]), why(cell))
            cells_by_run[cell.label, failure].append(cell)
    groups: dict[Hashable, list[list[Cell]]] = defaultdict(list)
    for (_, shared_failure), run in cells_by_run.items():
        adapters = tuple(cell.adapter for cell in run)
        groups[shared_failure, adapters].append(run)
    return [AlikeRuns(runs) for runs in groups.values()]


def in_full(cells: Iterable[Cell]) -> list[Statement]:
    """Returns the verdicts on the cells that don't agree, with all that a bug report needs."""
    statements = []
    for group in _alike_runs(cells, lambda cell: (cell.reason, cell.cause, *sentences_on_faults_behind(cell))):
        cell = group.example
        sentences = _difference_sentences(cell) if cell.status == "differs" else cause_sentences(cell.cause)
        statements.append(Statement(group.claim, cell.reason, tuple(sentences)))
    return statements


def _difference_sentences(cell: Cell) -> list[str]:
    """Returns where and why the cell's lowest failing check differs, and an answer that shows it."""
    check = cell.failed_checks[0]
    finding = cell.checks[check]
    sentences = []
    if place := place_sentence(finding.figures):
        sentences.append(place)
    if cell.reference or finding.adapter_is_idle:
        sentences += cause_sentences(cell.cause)
    else:
        agreeing = [name for name, other in cell.checks.items() if other.status == "agree"]
        sentences += stage_and_cause(check, agreeing, cell, cell.cause)
    sentences += sentences_on_faults_behind(cell)
    if answers := finding.figures.get("own_output"):
        case, answer = next(iter(answers.items()))
        sentences.append(f"From its own ids, it answers {case} with {answer[:LONGEST_QUOTE]!r}.")
    return sentences


def in_brief(cells: Iterable[Cell]) -> list[Statement]:
    """Returns the verdicts on the cells that don't agree: why, and then the advice or else the place."""
    groups = _alike_runs(
        cells, lambda cell: (known_cause(cell.cause) or cell.reason, *sentences_on_faults_behind(cell))
    )
    return [_brief_statement(group) for group in groups]


def _brief_statement(group: AlikeRuns) -> Statement:
    cell = group.example
    cause = known_cause(cell.cause)
    detail = without_full_stop(cell.reason)
    if cause:
        # Where a check differs, the table has the figures. Elsewhere the reason holds what the engine said.
        same_reason = all(other.reason == cell.reason for other in group.cells)
        detail = f"{detail}; {cause.text}" if same_reason and cell.status != "differs" else cause.text
    if advice := advice_sentences(cause):
        return Statement(group.claim, detail, (*sentences_on_faults_behind(cell), *advice))
    places = {_place_sentences(other) for other in group.cells}
    shared_place = places.pop() if len(places) == 1 else ()
    return Statement(group.claim, detail, shared_place)


def in_one_sentence(cells: Iterable[Cell]) -> list[str]:
    """Returns the verdicts on the cells that don't agree, each with its known cause or else its reason."""
    groups = _alike_runs(cells, _cause_or_reason)
    return [f"{group.claim}: {with_full_stop(_cause_or_reason(group.example))}" for group in groups]


def _cause_or_reason(cell: Cell) -> str:
    cause = known_cause(cell.cause)
    if cause and cause.text:
        return cause.text
    return cell.reason


def harmless_differences(cells: Iterable[Cell]) -> list[str]:
    """Returns sentences on the runs that agree although some answers differ, which is when they have a cause."""
    changing = [cell for cell in cells if cell.status == "agree" and cell.cause]
    sentences = []
    if labels := distinct_labels(cell for cell in changing if not is_quantised(cell)):
        sentences.append(
            f"Some answers of {some(labels, MOST_NAMED)} are not the reference's, but only where two tokens were "
            "almost equally likely. That is rounding, and harmless."
        )
    if labels := distinct_labels(filter(is_quantised, changing)):
        sentences.append(
            f"Some answers of {some(labels, MOST_NAMED)} are not the reference's, but only where quantising can tip "
            "the choice. That is its cost, and no fault."
        )
    return sentences


# The whole verdict, on one cell.


def as_answer(cell: Cell) -> list[str]:
    """Returns the lines with which `check` answers for a cell: the verdict, and below it the cause and the advice."""
    name = f"The reference, {cell.label}" if cell.reference else cell.label
    if cell.status == "agree":
        distance = distance_of(cell)
        closeness = f", to {distance.largest:.1g} in logprob" if distance else ""
        return [f"{name}: {outcome(cell)}{closeness}."]
    status = outcome(cell) if cell.status == "differs" else status_words(cell.status)
    sentences = [place_sentence(finding.figures) for finding in cell.checks.values()]
    place = "".join(f" {sentence}" for sentence in sentences if sentence)
    lines = [f"{name}: {status}: {with_full_stop(cell.reason)}{place}"]
    if cause := known_cause(cell.cause):
        lines.append(f"  Why: {cause.text}.")
        # `check` ends with the command that repairs the adapter, so advice that holds it would say it twice.
        if not repair_command(cause):
            lines += [f"  {sentence}" for sentence in advice_sentences(cause)]
    return lines


def as_paragraph(cell: Cell) -> str:
    """Returns the cell's reason, cause and advice as running text, to follow a colon."""
    return " ".join([with_full_stop(cell.reason), *cause_sentences(cell.cause)])


def as_bug_title(cell: Cell, check: str, reference: Cell) -> str:
    """Returns what went wrong at the check, for the title of a bug report."""
    if cell.status == "differs":
        return f"`{check}` differs from {reference.label}"
    return f"`{check}` ends as {cell.status}"


def as_bug_summary(cell: Cell) -> str:
    """Returns the cell's reason, cause and advice as the first paragraph of a bug report."""
    paragraph = as_paragraph(cell)
    return paragraph[:1].upper() + paragraph[1:]
