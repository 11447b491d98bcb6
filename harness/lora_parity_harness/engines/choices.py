"""Reads token ids and logprobs from a choice in a server's completion."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from lora_parity_harness.engines.base import Lacking
from lora_parity_harness.engines.recording import ScoredPosition, scored
from lora_parity_harness.protocol import Item

#: With `return_tokens_as_token_ids`, a token is written as this and its id.
ID_PREFIX = "token_id:"


class ChoiceReader:
    """Finds a token's id with the model's tokenizer, where the server writes only its text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _ids_by_text(self) -> dict[str, int]:
        """The id of each token's text, without the texts that several ids have, such as parts of a character."""
        texts = [self._tokenizer.decode([token], skip_special_tokens=False) for token in range(len(self._tokenizer))]
        counts = Counter(texts)
        return {text: token for token, text in enumerate(texts) if counts[text] == 1}

    def _id_of(self, text: str) -> int | None:
        """Returns the id of a token as the server wrote it, or None if that can't be told."""
        if text.startswith(ID_PREFIX):
            return int(text.removeprefix(ID_PREFIX))
        return self._ids_by_text.get(text)

    def scores(self, logprobs: Mapping[str, Any], wanted: slice) -> Item:
        """Returns the item for the wanted positions of a choice's `logprobs`."""
        token_logprobs = logprobs["token_logprobs"]
        top_logprobs = logprobs.get("top_logprobs") or [None] * len(token_logprobs)
        positions: list[ScoredPosition] = []
        for logprob, top in zip(token_logprobs[wanted], top_logprobs[wanted]):
            candidates = [(self._id_of(text), value) for text, value in (top or {}).items()]
            known_candidates = [(token, value) for token, value in candidates if token is not None]
            positions.append((math.nan if logprob is None else logprob, known_candidates))
        return scored(positions)

    def new_ids(self, choice: Mapping[str, Any]) -> list[int]:
        """Returns the ids that the server generated for a choice."""
        ids = choice.get("token_ids")
        if not ids:
            logprobs = choice.get("logprobs") or {}
            ids = [self._id_of(text) for text in logprobs.get("tokens", ())]
        if None in ids or (choice["text"] and not ids):
            raise Lacking("the server doesn't say which tokens it generates")
        return list(ids)
