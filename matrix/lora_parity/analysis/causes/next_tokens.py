"""A second way to score, which doesn't trust an engine's prompt logprobs: as the next token of each prefix."""

from collections.abc import Iterable
from statistics import fmean

import numpy as np

from lora_parity.analysis.causes.evidence import Evidence
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.records.score_table import ScoreTable, common
from lora_parity.analysis.scores.logprobs import DEFAULTS
from lora_parity.core.checks import NEXT_TOKENS
from lora_parity.results.model import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import NextTokenRequest, text_prompts

#: Each prefix takes a request of its own.
PREFIXES = 4
#: Prompt logprobs must be this many times further off than those of the next token.
FURTHER = 4

#: Likely tokens, with their logprobs.
Top = list[tuple[int, float]]


def _gap(one: Top, other: Top) -> float:
    """Over the likely tokens that both name. If they name none alike, they can't agree."""
    known = dict(other)
    return max((abs(logprob - known[token]) for token, logprob in one if token in known), default=float("inf"))


def _top_after(prefix: list[int], scores: Iterable[Item]) -> Top:
    at = len(prefix)
    return next(
        (item["top"][at - 1] for item in scores if item["ids"][:at] == prefix and item.get("top", [])[at - 1 :]), []
    )


def questions(replay: Replay, scores: str, adapter: str | None, turn: Turn) -> Asking[None]:
    """Once the run has those scores, and only if they are not plainly the reference's."""
    reference, own = replay.script.scores.get(scores), replay.records.get(scores)
    if not (reference and own) or replay.calibrates:
        return
    left, right = common(ScoreTable.of(reference), ScoreTable.of(own.items))
    rows = np.flatnonzero(left.has_top & right.has_top)
    gaps = np.fmax.reduce(np.abs(left.top_logprobs - left.top_as_rated_by(right))[rows], axis=1)
    gaps[np.isnan(gaps)] = np.inf
    if gaps.max(initial=0) > DEFAULTS["float32"].max_abs:
        # Cases with one template share their first prefixes.
        worst = rows[np.argsort(gaps, kind="stable")[::-1][: PREFIXES * len(reference)]]
        places = zip(left.cases[worst], left.positions[worst], strict=True)
        prefixes = dict.fromkeys(tuple(reference[case]["ids"][: at + 1]) for case, at in places)
        prompts = text_prompts(map(list, prefixes))[:PREFIXES]
        yield from replay.ask(NEXT_TOKENS[scores], NextTokenRequest(prompts, adapter), turn)


def only_prompt_logprobs(evidence: Evidence, scores: str) -> Diagnosis | None:
    """If, where its prompt logprobs are furthest off, the right side generates as the left one scores."""
    left, right = evidence.sides
    if not right.has(NEXT_TOKENS[scores]):
        return None
    asked = right.items(NEXT_TOKENS[scores])
    expected = [_top_after(item["ids"], left.items(scores)) for item in asked]
    prompt = [
        _gap(top, _top_after(item["ids"], right.items(scores))) for top, item in zip(expected, asked, strict=True)
    ]
    new = [_gap(top, item["next"]) for top, item in zip(expected, asked, strict=True)]
    if not max(new) <= evidence.comparison.tolerance(scores).max_abs < max(prompt) or FURTHER * fmean(new) > fmean(
        prompt
    ):
        return None
    return coded_cause("prompt_logprobs", side=evidence.names[1], count=len(asked), largest=max(new))
