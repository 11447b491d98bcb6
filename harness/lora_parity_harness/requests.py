"""The questions that the orchestrator can put to an engine. There is one class for each kind of measurement."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar, Union

#: A chat is a list of messages, or a mapping of `messages` with `tools`, `chat_template_kwargs` or both.
Chat = Union[list[dict[str, Any]], dict[str, Any]]
#: What a case says, before it is tokenized.
TextOrChat = Union[str, Chat]


@dataclass(frozen=True)
class Media:
    """An input other than text. It travels inside its request, so a record's key covers its content."""

    mime_type: str
    base64: str


@dataclass(frozen=True)
class Prompt:
    """What a model reads: token ids, and the media that some of those ids stand for, in their order."""

    ids: list[int]
    media: tuple[Media, ...] = ()
    #: The chat that the ids were made of. A server that makes the same ids of it is asked through its chat route.
    chat: Chat | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Prompt:
        return cls(data["ids"], tuple(Media(**media) for media in data["media"]), data["chat"])

    def with_ids(self, ids: list[int]) -> Prompt:
        """Returns a longer or shorter prompt with the same media."""
        return Prompt(ids, self.media)


def text_prompts(sequences: Iterable[list[int]]) -> list[Prompt]:
    """Returns a prompt without media for each sequence of token ids."""
    return [Prompt(ids) for ids in sequences]


@dataclass(frozen=True)
class Batch:
    """The prompts with which to try each way of reaching an engine."""

    prompts: list[Prompt]
    #: This one is long enough to fill a block of any prefix cache.
    long: Prompt
    #: The number of other requests that are sent at the same time.
    crowd: int


@dataclass(frozen=True)
class Swap:
    """The prompts that are asked before an adapter is replaced, and after. Those with images are last."""

    prompts: list[Prompt]


@dataclass(frozen=True)
class Draws:
    """A number of times to draw the token that follows a prompt."""

    prompt: Prompt
    count: int
    #: It tells apart several inputs that together make all the draws for one prompt.
    part: int = 0


@dataclass(frozen=True)
class Choices:
    """A question, and the answers that may follow it."""

    question: TextOrChat
    choices: list[str]


@dataclass(frozen=True)
class TracedPrompt:
    """A prompt, and the positions in it at which to note each block's output."""

    prompt: Prompt
    positions: list[int]


Input = TypeVar("Input")


@dataclass(frozen=True)
class Request(Generic[Input]):
    """Asks for one measurement of each input. The answer is a `Record` with one `Item` for each."""

    #: The name under which this kind of request is sent.
    measurement: ClassVar[str]

    inputs: Sequence[Input]
    #: The orchestrator names an adapter as the spec does. The harness is sent its folder.
    adapter: str | None = None
    #: Generation settings, under the names that transformers gives them.
    generation: dict[str, Any] = field(default_factory=dict)
    #: The keys to replace in a copy of the adapter's config. See also the protocol's WITHOUT_TENSORS and ONLY_PART.
    changes: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def input_from_json(data: Any) -> Input:
        """Returns one of the inputs, given its JSON."""
        raise NotImplementedError

    def to_text(self) -> str:
        """Returns the request as JSON."""
        return json.dumps({"measurement": self.measurement, **vars(self)}, default=vars, allow_nan=False)


class TokenizeRequest(Request[TextOrChat]):
    """Each item has `ids`, the text that they `spell`, and `file_ids`."""

    measurement = "tokenize"

    @staticmethod
    def input_from_json(data: TextOrChat) -> TextOrChat:
        return data


class DecodeRequest(Request[list[int]]):
    """Each item has the `text` of the token ids."""

    measurement = "decode"

    @staticmethod
    def input_from_json(data: list[int]) -> list[int]:
        return data


class _PromptRequest(Request[Prompt]):
    @staticmethod
    def input_from_json(data: dict[str, Any]) -> Prompt:
        return Prompt.from_json(data)


class ScoreRequest(_PromptRequest):
    """Each item has the prompt's `ids`, with `logprobs` and `top` for every token but the first."""

    measurement = "score"


class NextTokenRequest(_PromptRequest):
    """Each item has the prompt's `ids`, and the likeliest `next` tokens. They come from generating one token."""

    measurement = "next"


class GenerateRequest(_PromptRequest):
    """Each item has the new `ids` and their `text`. Except in beam search, it has `logprobs` and `top` as well."""

    measurement = "generate"


class BatchRequest(Request[Batch]):
    """Each item has a key for each way of sending prompts that the engine has."""

    measurement = "batch"

    @staticmethod
    def input_from_json(data: dict[str, Any]) -> Batch:
        prompts = [Prompt.from_json(prompt) for prompt in data["prompts"]]
        return Batch(prompts, Prompt.from_json(data["long"]), data["crowd"])


class SwapRequest(Request[Swap]):
    """Each item has the answers of the `swap`, in which the adapter takes the place of other weights."""

    measurement = "swap"

    @staticmethod
    def input_from_json(data: dict[str, Any]) -> Swap:
        return Swap([Prompt.from_json(prompt) for prompt in data["prompts"]])


class SampleRequest(Request[Draws]):
    """Each item has the prompt's `ids`, and the `counts` of the tokens that were drawn."""

    measurement = "sample"

    @staticmethod
    def input_from_json(data: dict[str, Any]) -> Draws:
        return Draws(Prompt.from_json(data["prompt"]), data["count"], data["part"])


class ChooseRequest(Request[Choices]):
    """Each item has the `logprobs` of the choices, and the `text` of the likeliest one."""

    measurement = "choose"

    @staticmethod
    def input_from_json(data: dict[str, Any]) -> Choices:
        return Choices(**data)


class TraceRequest(Request[TracedPrompt]):
    """Each item has the prompt's `ids`, their `logprobs`, and the `points` of the trace."""

    measurement = "trace"

    @staticmethod
    def input_from_json(data: dict[str, Any]) -> TracedPrompt:
        return TracedPrompt(Prompt.from_json(data["prompt"]), data["positions"])


AnyRequest = Request[Any]

_KINDS: tuple[type[AnyRequest], ...] = (
    TokenizeRequest,
    DecodeRequest,
    ScoreRequest,
    NextTokenRequest,
    GenerateRequest,
    BatchRequest,
    SwapRequest,
    SampleRequest,
    ChooseRequest,
    TraceRequest,
)


def read_request(text: str) -> AnyRequest:
    """Returns the request that `Request.to_text` wrote."""
    data = json.loads(text)
    measurement = data.pop("measurement")
    (kind,) = (kind for kind in _KINDS if kind.measurement == measurement)
    request = kind(**data)
    return dataclasses.replace(request, inputs=[kind.input_from_json(value) for value in request.inputs])
