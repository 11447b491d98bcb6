"""What an engine must be able to do, and the ways in which it can say no."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from lora_parity_harness.protocol import Item, TopTokens
from lora_parity_harness.requests import AnyRequest, Prompt, TextOrChat


class Refusal(Exception):
    """The engine declines an adapter or a setting, and stays usable."""


class Lacking(Refusal):
    """The engine can't make this kind of measurement, whatever the spec says."""


class Failure(Exception):
    """The engine has failed in a way that the harness can put into words."""


class Unavailable(Exception):
    """This machine can't run the engine."""


class RoutedPrompt(NamedTuple):
    """A prompt, with the folder of the adapter that is to continue it. None stands for the base model."""

    prompt: Prompt
    adapter: str | None


#: What an engine is told when an adapter has new weights. With `same_id`, it is told to load what it has already.
SwapMethod = Literal["in_place", "reload", "new_id", "from_tensors", "new_name", "same_id"]


class Swapper(ABC):
    """Loads and replaces adapters under given names. Its engine takes such a name in the place of a folder."""

    #: The methods that are worth trying on this engine.
    methods: tuple[SwapMethod, ...]

    @abstractmethod
    def load(self, name: str, folder: str) -> None:
        """Loads an adapter under a new name."""

    @abstractmethod
    def replace(self, name: str, folder: str, method: SwapMethod) -> None:
        """Gives a loaded name the weights in a folder. Raises Refusal if the engine doesn't take that method."""

    @abstractmethod
    def unload(self, name: str) -> None:
        """Unloads the adapter of that name, if there is one."""

    @abstractmethod
    def cache_block(self) -> int | None:
        """Returns the fewest tokens that the prefix cache holds. That is 0 if it is off, and None if it is unknown."""

    @abstractmethod
    def without_cached_prefixes(self) -> AbstractContextManager[None]:
        """Returns a context in which no request is continued from a prefix that was cached before it."""

    def forget_images(self) -> bool:
        """Empties the cache of images' features, and returns whether it could."""
        return False


class LoadedEngine(ABC):
    """An engine that has loaded its model. Each engine's module has a `start(setup)` that returns one.

    Generation settings always come under the names that transformers gives them.
    """

    #: Whether a prompt may hold media. If not, the engine is never given such a prompt.
    takes_media = False
    #: Whether `generate_together` can do beam search.
    batches_beams = False
    #: Whether `score_together` is faster than scoring one prompt after another, and gives the same result.
    scores_together = False
    #: Whether it has `next_tokens_on_prefix`, and so can show what a stale prefix cache would answer.
    keeps_prefixes_by_hand = False
    #: The kinds of request that it can't answer, each with the reason.
    lacks: Mapping[type[AnyRequest], str] = MappingProxyType({})

    def __init__(self) -> None:
        #: What the engine's library was last called with, for `Record.calls`.
        self.calls: dict[str, Any] = {}
        #: The chosen adapter's tensors that the engine is known to have left out.
        self.unused_keys: list[str] = []

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Returns what was really loaded, for `Record.loaded`."""

    @abstractmethod
    def use_adapter(self, folder: str | None) -> None:
        """Chooses the adapter for `score`, `generate` and `sample`. None chooses the base model."""

    @abstractmethod
    def tokenize(self, prompt: TextOrChat) -> list[int]:
        """Returns the ids that the engine gives its model for a text or a chat."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns the ids of a text, without special tokens around them."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Returns the text of the ids, without the special tokens."""

    @abstractmethod
    def spell(self, ids: list[int]) -> str:
        """Returns the text of the ids, with the special tokens."""

    @abstractmethod
    def score(self, prompt: Prompt) -> Item:
        """Returns the `logprobs` and `top` of every token but the first."""

    def score_together(self, prompts: list[Prompt]) -> list[Item]:
        """Returns what `score` does for each prompt."""
        return [self.score(prompt) for prompt in prompts]

    @abstractmethod
    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        """Continues a prompt without sampling. Returns the new `ids`, with `logprobs` and `top` if it has them."""

    @abstractmethod
    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        """Continues several prompts in one call. Only a `ServingEngine` is given other adapters than the chosen one."""

    @abstractmethod
    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        """Draws the token that follows a prompt, `draws` times."""

    def swapper(self) -> Swapper:
        """Returns what replaces its adapters while it runs. Raises Lacking if that can't be done."""
        raise Lacking("this engine can't be given an adapter's new weights while it runs")

    def next_tokens_on_prefix(self, prompts: list[Prompt], adapter: str) -> list[TopTokens]:
        """Returns the likeliest next tokens if the chosen adapter reads all but the last token, and `adapter` that."""
        raise NotImplementedError


class ServingEngine(LoadedEngine):
    """An engine that schedules requests, and holds several adapters under names."""

    #: The number of adapters that one batch can hold. It is 0 if they can't be loaded while it runs, or can't be mixed.
    slots = 0
    #: Whether it has a prefix cache that `forget_prefixes` can empty.
    caches_prefixes = False

    def forget_prefixes(self) -> None:
        """Empties the prefix cache. An engine that `caches_prefixes` must override this."""

    @abstractmethod
    def unload(self, folder: str) -> None:
        """Unloads an adapter. Its next use loads it under a name that was never used."""

    @abstractmethod
    def replace(self, old: str, new: str) -> None:
        """Unloads the adapter in one folder, and loads that in another under its name."""


class EngineWithTokenizer(LoadedEngine):
    """An engine that has a tokenizer of transformers, which turns text into ids and back."""

    tokenizer: Any

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def spell(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))
