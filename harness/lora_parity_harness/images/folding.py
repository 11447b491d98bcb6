"""Translates between the ids that a model reads and the folded ones of `prompts`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity_harness.images.prompts import is_image, stand_in
from lora_parity_harness.protocol import Item, TopTokens
from lora_parity_harness.requests import Media

#: A model's config names the token that an image's features take the place of under one of these keys.
_IMAGE_TOKEN_KEYS = ("image_token_id", "image_token_index")
#: The keys for all tokens that stand for media, or stand around them.
_MEDIA_TOKEN_KEY = re.compile(r"(image|video|vision|audio|boi|eoi)\w*_token_(id|index)")
#: It is the stand-in for a run of image tokens beyond the chat's images.
_NO_IMAGE = -1


def image_token(config: Mapping[str, Any]) -> int | None:
    """Returns the id of the token that a model reads an image as, if its config names one."""
    return next((config[key] for key in _IMAGE_TOKEN_KEYS if isinstance(config.get(key), int)), None)


def media_tokens(config: Mapping[str, Any]) -> set[int]:
    """Returns the ids of the tokens that a model expects only together with an image, a video or a sound."""
    return {value for key, value in config.items() if _MEDIA_TOKEN_KEY.fullmatch(key) and isinstance(value, int)}


@dataclass(frozen=True)
class Folded:
    """The ids that a model has read, with each run of image tokens folded into a stand-in."""

    ids: list[int]
    #: For each of `ids`, its position among the ids that the model has read.
    positions: list[int]
    #: The length of each run.
    image_tokens: list[int]

    @classmethod
    def of(cls, read_ids: Sequence[int], token: int, media: Sequence[Media]) -> Folded:
        """Folds the runs of one token. Images with no other token between them make one run, and share a stand-in."""
        ids: list[int] = []
        positions: list[int] = []
        lengths: list[int] = []
        position = 0
        for is_run, group in itertools.groupby(read_ids, lambda read: read == token):
            members = list(group)
            if is_run:
                ids.append(_NO_IMAGE)
                positions.append(position)
                lengths.append(len(members))
            else:
                ids += members
                positions += range(position, position + len(members))
            position += len(members)
        stand_ins = iter(_stand_ins(media, len(lengths)))
        return cls([next(stand_ins) if is_image(kept) else kept for kept in ids], positions, lengths)

    def shared_length(self, ids: Sequence[int]) -> int:
        """Returns how many of the first ids are the same in both. Any stand-in counts as any other."""
        length = 0
        for read, other in zip(self.ids, ids):
            if read != other and not (is_image(read) and is_image(other)):
                break
            length += 1
        return length

    def scores_of(self, ids: Sequence[int], read_scores: Item) -> Item:
        """Returns the scores for a prompt's ids, given those of all that the model has read.

        An image has no logprob, and neither has a token from the place on where the model has read others.
        """
        shared_length = self.shared_length(ids)
        logprobs: list[float | None] = []
        top: list[TopTokens] = []
        unscored = []
        for index in range(1, len(ids)):
            if index >= shared_length or is_image(ids[index]):
                unscored.append(index - 1)
                logprobs.append(None)
                top.append([])
            else:
                logprobs.append(read_scores["logprobs"][self.positions[index] - 1])
                top.append(read_scores["top"][self.positions[index] - 1])
        return {"logprobs": logprobs, "top": top, "unscored": unscored}


def _stand_ins(media: Sequence[Media], runs: int) -> list[int]:
    """Returns a stand-in for each run. Where runs and images don't pair off, the last one stands for all the others."""
    stand_ins = [stand_in(image) for image in media]
    if runs >= len(stand_ins):
        return stand_ins + [_NO_IMAGE] * (runs - len(stand_ins))
    joined = Media("", " ".join(image.base64 for image in media[max(runs - 1, 0) :]))
    return [*stand_ins[: runs - 1], stand_in(joined)] if runs else []
