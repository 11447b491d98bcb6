"""The script: the token ids that the reference settles, and that every other run replays."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from lora_parity_harness.images.prompts import KnownChats, has_images
from lora_parity_harness.protocol import Item

#: The length of the prompt that tests a prefix cache. It is more than one block of any engine's cache.
CACHED_TOKENS = 136
#: The number of places in the script at which the next token is sampled.
SAMPLED_PLACES = 3


@dataclass(frozen=True)
class Script:
    """The ids that every run is given, so that a difference in tokenizing can't show as one in the model."""

    #: The ids of each case's prompt.
    prompts: list[list[int]]
    #: The reference's greedy output for each prompt. There is none where no check needs weights.
    outputs: Sequence[Item] = field(default_factory=list)
    #: The ids of the built-in varied texts. There are some only where a run may be in half precision.
    varied: list[list[int]] = field(default_factory=list)
    #: The ids of the stress cases that the reference could tokenize, and that the model has room for.
    stress: dict[str, list[int]] = field(default_factory=dict)
    #: The reference's scores of the script, by their record's name, once it has them.
    scores: Mapping[str, Sequence[Item]] = field(default_factory=dict)
    #: It finds the images for any of these ids.
    chats: KnownChats = field(default_factory=KnownChats)
    #: The prompts under which an adapter is replaced.
    swapped: list[list[int]] = field(default_factory=list)

    def first(self, count: int) -> "Script":
        """Returns the script with only so many of the cases and of the varied texts, and with no stress case."""
        return replace(
            self, prompts=self.prompts[:count], outputs=self.outputs[:count], varied=self.varied[:count], stress={}
        )

    @cached_property
    def sequences(self) -> list[list[int]]:
        """Each prompt's ids, followed by those of the reference's output if there is one."""
        sequences = []
        for prompt, output in itertools.zip_longest(self.prompts, self.outputs):
            output_ids = output.get("ids", []) if output else []
            sequences.append(prompt + output_ids)
        return sequences

    def prompts_of_all_lengths(self, count: int) -> list[list[int]]:
        """Returns at most so many prompts, from the shortest to the longest, so that a batch of them needs padding."""
        by_length = sorted(self.prompts, key=len)
        last = len(by_length) - 1
        indices = {round(step * last / (count - 1)) for step in range(count)}
        return [by_length[index] for index in sorted(indices)]

    def cacheable_prompt(self, limit: int) -> list[int]:
        """Returns the prompts joined and repeated until a prefix cache would hold them, but at most `limit` ids.

        A prompt with images can't be joined or cut. It is taken as it is, since an image is many tokens.
        """
        with_images = [prompt for prompt in self.prompts if has_images(prompt)]
        if with_images:
            return max(with_images, key=len)
        endless_ids = itertools.cycle(itertools.chain(*self.prompts))
        return list(itertools.islice(endless_ids, min(CACHED_TOKENS, limit)))

    def least_sure_prefixes(self) -> list[list[int]]:
        """Returns the prefixes after which the reference was least sure, where a sampler has the most to get wrong."""
        best_logprobs: dict[tuple[int, ...], float] = {}
        for prompt, output in zip(self.prompts, self.outputs, strict=True):
            # An output without top tokens offers only its prompt.
            tops = output.get("top") or [[]]
            if has_images(prompt):
                # A server takes images only in a chat, which can't hold the start of an answer as ids.
                tops = tops[:1]
            for position, top in enumerate(tops):
                prefix = tuple(prompt + output["ids"][:position])
                best_logprobs[prefix] = top[0][1] if top else 0
        least_sure_first = sorted(best_logprobs, key=best_logprobs.__getitem__)
        return [list(prefix) for prefix in least_sure_first[:SAMPLED_PLACES]]
