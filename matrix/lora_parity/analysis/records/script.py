"""The token ids that the reference settles and every other run replays."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lora_parity_harness.protocol import Item

#: More than one block of any engine's prefix cache.
CACHED_TOKENS = 136
#: The places in the script at which the next token is sampled.
SAMPLED_PLACES = 3


@dataclass(frozen=True)
class Script:
    prompts: list[list[int]]
    #: The reference's greedy output for each prompt. There is none where no check needs weights.
    outputs: Sequence[Item] = field(default_factory=list)
    #: The built-in varied texts, where some run may be in half precision.
    varied: list[list[int]] = field(default_factory=list)
    #: The stress cases that the reference could tokenize, and that the model has room for.
    stress: dict[str, list[int]] = field(default_factory=dict)
    #: The reference's own scores of it, by their record's name, once it has them.
    scores: Mapping[str, Sequence[Item]] = field(default_factory=dict)

    def first(self, count: int) -> "Script":
        """With only so many of the cases and of the varied texts, and no stress case."""
        return Script(self.prompts[:count], self.outputs[:count], self.varied[:count], {}, self.scores)

    @cached_property
    def sequences(self) -> list[list[int]]:
        return [
            ids + (output or {}).get("ids", []) for ids, output in itertools.zip_longest(self.prompts, self.outputs)
        ]

    def of_all_lengths(self, count: int) -> list[list[int]]:
        """Prompts from the shortest to the longest, so that a batch of them needs padding."""
        ordered = sorted(self.prompts, key=len)
        places = {round(step * (len(ordered) - 1) / (count - 1)) for step in range(count)}
        return [ordered[at] for at in sorted(places)]

    def cacheable(self, limit: int) -> list[int]:
        """The prompts on end."""
        return list(itertools.islice(itertools.cycle(itertools.chain(*self.prompts)), min(CACHED_TOKENS, limit)))

    def least_sure(self) -> list[list[int]]:
        """The prefixes after which the reference was least sure, since there a sampler has the most to get wrong."""
        doubts = {
            tuple(ids + output["ids"][:at]): top[0][1] if top else 0
            for ids, output in zip(self.prompts, self.outputs, strict=True)
            for at, top in enumerate(output.get("top") or [None])
        }
        return [list(ids) for ids in sorted(doubts, key=doubts.__getitem__)[:SAMPLED_PLACES]]
