"""Scores in a second way, which doesn't trust an engine's prompt logprobs: as the next token after a prefix.

If an engine generates as the reference scores, then the fault lies only in the prompt logprobs that it reports.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from lora_parity.analysis.causes.evidence import RIGHT, Evidence
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.records.score_table import ScoreTable, with_common_rows
from lora_parity.analysis.scores.logprobs import DEFAULTS
from lora_parity.analysis.statistics import Array
from lora_parity.core.checks import NEXT_TOKENS
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity_harness.images.prompts import KnownChats
from lora_parity_harness.protocol import Item, TopTokens
from lora_parity_harness.requests import NextTokenRequest

#: Only this many prefixes are asked about, since each takes a request of its own.
MOST_PREFIXES = 4
#: To be blamed, prompt logprobs must be this many times further off than those of the next token.
TIMES_FURTHER = 4


def questions(replay: Replay, scores: str, adapter: str | None, turn: Turn) -> Asking[None]:
    """Asks a run for the next token after the prefixes where its record `scores` is furthest from the reference's.

    It asks nothing unless the run has that record already, nor if the scores are plainly the reference's.
    """
    reference_items = replay.script.scores.get(scores)
    record = replay.records.get(scores)
    if not reference_items or not record or replay.calibrates:
        return
    chats = replay.script.chats
    prefixes = _worst_prefixes(reference_items, record.items, chats)
    if prefixes:
        yield from replay.ask(NEXT_TOKENS[scores], NextTokenRequest(chats.prompts(prefixes), adapter), turn)


def _worst_prefixes(reference_items: Sequence[Item], items: Sequence[Item], chats: KnownChats) -> list[list[int]]:
    """Returns the prefixes after which the top tokens are furthest apart, or none if they are close after all."""
    expected, actual = with_common_rows(ScoreTable.of(reference_items), ScoreTable.of(items))
    rows = np.flatnonzero(expected.has_top & actual.has_top)
    gaps = _gaps(expected, actual)[rows]
    if gaps.max(initial=0) <= DEFAULTS["float32"].max_abs:
        return []

    widest_first = rows[np.argsort(gaps, kind="stable")[::-1]]
    # Cases with one template share their first prefixes, so each prefix may turn up once for every case.
    worst_rows = widest_first[: MOST_PREFIXES * len(reference_items)]
    prefixes: list[list[int]] = []
    for case, position in zip(expected.cases[worst_rows], expected.positions[worst_rows], strict=True):
        prefix = list(reference_items[case]["ids"][: position + 1])
        if prefix not in prefixes and chats.can_be_continued(prefix):
            prefixes.append(prefix)
        if len(prefixes) == MOST_PREFIXES:
            break
    return prefixes


def only_prompt_logprobs(evidence: Evidence, scores: str) -> Diagnosis | None:
    """Returns a cause if, where its prompt logprobs are furthest off, the right side generates as the left scores."""
    left, right = evidence.sides
    if not right.has(NEXT_TOKENS[scores]):
        return None
    answers = right.items(NEXT_TOKENS[scores])
    expected = _as_table([_top_after(answer["ids"], left.items(scores)) for answer in answers])
    scored = _as_table([_top_after(answer["ids"], right.items(scores)) for answer in answers])
    generated = _as_table([answer["next"] for answer in answers])
    scoring_gaps = _gaps(expected, scored).tolist()
    generating_gaps = _gaps(expected, generated).tolist()

    limit = evidence.comparison.tolerance(scores).max_abs
    only_scoring_is_off = max(generating_gaps) <= limit < max(scoring_gaps)
    if not only_scoring_is_off or TIMES_FURTHER * fmean(generating_gaps) > fmean(scoring_gaps):
        return None
    return coded_cause("prompt_logprobs", side=evidence.names[RIGHT], count=len(answers), largest=max(generating_gaps))


def _gaps(expected: ScoreTable, actual: ScoreTable) -> Array:
    """Returns, for each row, the largest difference in logprob among the top tokens that both tables name.

    Where they name no token alike, they can't agree, and the gap is infinite.
    """
    differences = np.abs(expected.top_logprobs - expected.top_as_rated_by(actual))
    gaps: Array = np.fmax.reduce(differences, axis=1)
    gaps[np.isnan(gaps)] = np.inf
    return gaps


def _as_table(tops: list[TopTokens]) -> ScoreTable:
    """Returns a table that has a row for each list of top tokens, and holds nothing else."""
    return ScoreTable.of([Item(logprobs=[None], top=[top]) for top in tops])


def _top_after(prefix: list[int], scored_items: Sequence[Item]) -> TopTokens:
    """Returns the top tokens after the prefix, from the first scored item that starts with it and has them."""
    length = len(prefix)
    for item in scored_items:
        if item["ids"][:length] == prefix and item.get("top", [])[length - 1 :]:
            return item["top"][length - 1]
    return []
