"""How the reference writes the script that every other run replays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.records.questions import Asking, Question
from lora_parity.analysis.records.script import Script
from lora_parity.core.checks import needs_weights, stressed
from lora_parity.spec.cases import Case, long_text, varied_texts
from lora_parity.spec.load import Spec
from lora_parity_harness.images.prompts import KnownChats, has_images
from lora_parity_harness.protocol import Item, Record
from lora_parity_harness.requests import GenerateRequest, TokenizeRequest

#: An error names at most this many of the cases that are too long.
MOST_NAMED = 5
#: The length of the prompts under which an adapter is replaced. A prefix cache whose blocks are any power of two up to
#: 128 tokens holds all of such a prompt but its last token, so the reference need not know the engine's.
SWAPPED_TOKENS = 129
#: Where each of those prompts starts in the cases' joined ids.
SWAPPED_STARTS = (0, 11, 22)


def ids_in(record: Record) -> list[list[int]]:
    """Returns each item's token ids. A record that is not `ok` has none."""
    return [item["ids"] for item in record.items]


@dataclass(frozen=True)
class ScriptWriter:
    """Asks the reference for the prompts' ids and for its greedy answers to them."""

    spec: Spec
    #: The settings with which the answers are generated.
    greedy: dict[str, Any]
    #: Whether the varied texts are needed, which is so where any run may be in half precision.
    with_varied_texts: bool
    #: Whether the reference scales RoPE, which moves the limit that the model states for a case's length.
    scales_rope: bool

    def write(self, adapter: str | None) -> Asking[Script | Record]:
        """Returns the script for this adapter, or the record that says why there can be none."""
        tokens = yield Question("prompt_ids", TokenizeRequest([case.sent for case in self.spec.cases]))
        if not tokens.ok:
            return tokens
        prompts = ids_in(tokens)
        stress = yield from self._stress_ids(tokens.loaded.get("positions"))
        if not needs_weights(self.spec.checks):
            return Script(prompts, stress=stress)
        self.check_lengths(self.spec.cases, tokens)

        image_chats = [case.image_chat for case in self.spec.cases]
        chats = KnownChats((ids, chat) for ids, chat in zip(prompts, image_chats, strict=True) if chat)
        greedy = yield Question("greedy", GenerateRequest(chats.prompts(prompts), adapter, self.greedy))
        answers = greedy
        if adapter and not greedy.ok:
            # What the engines do with an adapter that the reference can't load is still worth knowing.
            request = GenerateRequest(chats.prompts(prompts), None, self.greedy)
            answers = yield Question("greedy without the adapter", request, aside=True)
        if not answers.ok:
            return greedy

        varied = []
        if self.with_varied_texts:
            varied_tokens = yield Question("ids of the varied texts", TokenizeRequest(varied_texts()), aside=True)
            varied = ids_in(varied_tokens)
        swapped = _prompts_to_swap_under(prompts, answers.items, tokens.loaded.get("positions"))
        return Script(prompts, answers.items, varied, stress, chats=chats, swapped=swapped)

    def check_lengths(self, cases: Sequence[Case], tokens: Record) -> None:
        """Raises InputError if a case is too long for the model. An engine would cut it, or answer nonsense."""
        limit = tokens.loaded.get("positions")
        if not limit or self.scales_rope:
            return
        new_tokens = self.greedy["max_new_tokens"]
        too_long = []
        for case, ids in zip(cases, ids_in(tokens), strict=True):
            if len(ids) + new_tokens > limit:
                too_long.append(f"{case.id} ({len(ids):,} tokens)")
        if not too_long:
            return
        named = ", ".join(too_long[:MOST_NAMED])
        if len(too_long) > MOST_NAMED:
            named += f" and {len(too_long) - MOST_NAMED} more"
        cause = f"too long for the model's {limit:,} positions, with {new_tokens} new tokens: {named}."
        raise self.spec.document.error(("cases",), f"{cause} Shorten or remove them: no case is cut.")

    def _stress_ids(self, positions: int | None) -> Asking[dict[str, list[int]]]:
        """Returns the ids of each stress case that the reference can tokenize, and that the model has room for."""
        stress_ids = {}
        for case in self.spec.stress.cases:
            tokens = yield Question(stressed(case.id, "prompt_ids"), TokenizeRequest([case.prompt]))
            if tokens.ok:
                stress_ids[case.id] = tokens.items[0]["ids"]

        lengths = self.spec.stress.long
        if positions is not None:
            lengths = {name: length for name, length in lengths.items() if length < positions}
        if lengths:
            text = long_text(max(lengths.values()))
            tokens = yield Question("ids of the long text", TokenizeRequest([text]), aside=True)
            if tokens.ok:
                for name, length in lengths.items():
                    stress_ids[name] = tokens.items[0]["ids"][:length]
        return stress_ids


def _prompts_to_swap_under(prompts: list[list[int]], outputs: Sequence[Item], positions: int | None) -> list[list[int]]:
    """Returns a few texts that are cut from the prompts joined, and then the longest prompt that has images."""
    length = min(SWAPPED_TOKENS, positions - 1) if positions else SWAPPED_TOKENS
    with_images = [prompt for prompt in prompts if has_images(prompt)]
    texts = [prompt for prompt in prompts if not has_images(prompt)]
    if not texts:
        # Every case has an image, so the reference's answers are the only plain text.
        texts = [output["ids"] for output in outputs]
    swapped = []
    for start in SWAPPED_STARTS:
        endless_ids = itertools.cycle(itertools.chain(*texts))
        ids = list(itertools.islice(endless_ids, start, start + length))
        if ids not in swapped:
            swapped.append(ids)
    if with_images:
        swapped.append(max(with_images, key=len))
    return swapped
