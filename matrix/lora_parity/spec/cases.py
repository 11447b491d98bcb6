"""Says what a case is, and gives the cases and texts that come with the tool, which are in `builtin.yaml`."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import yaml

from lora_parity.spec.images import CaseImage
from lora_parity.spec.prompts import CasePrompt
from lora_parity_harness.images.prompts import ImageChat
from lora_parity_harness.model_files import longrope_length
from lora_parity_harness.requests import Prompt

#: This much room is left for the long text. No common tokenizer makes more tokens than this of its words.
LONG_TEXT_TOKENS = 2000
#: A case that tests one of a model's own limits goes this many tokens past it.
_TOKENS_PAST_LIMIT = 128
#: A limit that is higher than this gets no such case.
_HIGHEST_TESTED_LIMIT = 8192
#: The varied texts have at least this many words in all.
_WORDS_IN_VARIED_TEXTS = 500


@dataclass(frozen=True)
class Case:
    """One prompt that every run is given, with its right answer and its choices if the case file has those."""

    id: str
    #: It is text, chat messages, or a mapping of `messages` with `tools`, `chat_template_kwargs` or both.
    prompt: CasePrompt
    expected: Any = None
    choices: list[str] | None = None
    #: Its chat marks the place of each of these with a part of the type `image`.
    images: tuple[CaseImage, ...] = ()

    @property
    def image_chat(self) -> ImageChat | None:
        """Its chat together with its images, if it has any."""
        if isinstance(self.prompt, str) or not self.images:
            return None
        return ImageChat(self.prompt, tuple(image.content.media for image in self.images))

    @property
    def sent(self) -> CasePrompt:
        """Its prompt as an engine is sent it, which has the images in it."""
        chat = self.image_chat
        return chat.as_openai() if chat else self.prompt

    def as_prompt(self, ids: list[int]) -> Prompt:
        """Returns the prompt for the ids that some engine has made of this case."""
        chat = self.image_chat
        return chat.prompt(ids) if chat else Prompt(ids)

    @property
    def identity(self) -> object:
        """All that tells its prompt from another, as JSON."""
        if not self.images:
            return self.prompt
        return {"prompt": self.prompt, "images": [image.content.digest for image in self.images]}

    def to_json(self) -> dict[str, Any]:
        """Returns the case as results hold it, where each image is named by its digest."""
        document = {"id": self.id, "prompt": self.prompt, "expected": self.expected, "choices": self.choices}
        if self.images:
            document["images"] = [image.content.digest for image in self.images]
        return document


@dataclass(frozen=True)
class Task:
    """The cases of the `task` check, and the way in which an answer is matched with the right ones."""

    match: str
    pattern: str | None
    #: These are all of the file's cases. Each one's `expected` is a list of the right answers as text, or None.
    cases: list[Case]


@dataclass(frozen=True)
class Stress:
    """The built-in cases that are run beside the user's, to cover what those tend to miss."""

    cases: list[Case]
    #: The length in tokens of each long case, by its id. Such a case is cut from `long_text`.
    long: dict[str, int]


class _BuiltinTexts(TypedDict):
    """The content of `builtin.yaml`, where each part is explained."""

    stress: dict[str, CasePrompt]
    long: dict[str, int]
    varied: list[str]


@functools.cache
def _builtin() -> _BuiltinTexts:
    text = Path(__file__).with_name("builtin.yaml").read_text("utf-8")
    content: _BuiltinTexts = yaml.safe_load(text)
    return content


def varied_texts() -> list[str]:
    """Returns short texts of which no two start alike, so that their rounding errors are independent."""
    return list(_builtin()["varied"])


def long_text(tokens: int = 0) -> str:
    """Returns the text that the long cases are cut from. Its later part repeats what came far earlier.

    It has as many words as the longest built-in case has tokens, or `tokens` words if that is more.
    """
    word_count = max(tokens, *_builtin()["long"].values())
    repeats = 2 + word_count // _WORDS_IN_VARIED_TEXTS
    words = "\n".join(varied_texts() * repeats).split(" ")
    return " ".join(words[:word_count])


def stress_cases(which: str) -> Stress:
    """Returns a set of stress cases. `which` is all, short or none."""
    if which == "none":
        return Stress([], {})
    short_cases = [Case(name, prompt) for name, prompt in _builtin()["stress"].items()]
    if which == "all":
        return Stress(short_cases, _builtin()["long"])
    return Stress(short_cases, {})


def past_the_models_limits(stress: Stress, config: dict[str, Any]) -> Stress:
    """Returns the stress cases with a long case past each of the model's limits that none of them passes yet.

    The limits are the sliding window and the length at which LongRoPE changes its factors, as the model's `config`
    gives them. A set that has no long cases gets none.
    """
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    limits = {"past-the-window": window, "past-the-original-length": longrope_length(config)}
    if not stress.long:
        return stress
    longest = max(stress.long.values())
    lengths = dict(stress.long)
    for name, limit in limits.items():
        if not isinstance(limit, int) or limit > _HIGHEST_TESTED_LIMIT:
            continue
        length = limit + _TOKENS_PAST_LIMIT
        if length > longest:
            lengths[name] = length
    return Stress(stress.cases, lengths)
