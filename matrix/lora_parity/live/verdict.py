"""What `compare` returns, and the words for each cause."""

from dataclasses import dataclass, field
from typing import Any, Literal

#: For each kind of cause, the templates for what is wrong and for what to try.
LIVE_CAUSES = {
    "stale_cache": (
        "the server goes on from prefixes that earlier weights left in its cache; past that cache, it answers rightly",
        "load each version of the adapter under a new name, or empty the server's prefix cache after each sync",
    ),
    "stale_adapter": (
        "the server answers with other weights than the model has now: it scores as {source} do",
        "check that the last sync was made and succeeded, and that `served_as` names what it loaded",
    ),
    "adapter_ignored": (
        "the server answers as the base model does",
        "check that the adapter was loaded, and that `served_as` names it; SGLang wants BASE:ADAPTER",
    ),
    "adapter_scaled": (
        "the server applies the adapter at {factor:.3g} times its scale",
        "check `lora_alpha`, `r` and `use_rslora` in the config that the server loads; `lora-parity check` says more",
    ),
    "logprobs_temperature": (
        "the server's logprobs are those at a temperature of {served:.3g}, and the trainer's those at {trained:.3g}",
        "take both before the temperature or both after it. vLLM gives them before, unless it has "
        "`--logprobs-mode processed_logprobs`; SGLang after, unless it has SGLANG_RETURN_ORIGINAL_LOGPROB=1",
    ),
    "logprobs_truncated": (
        "the server's logprobs are those among the tokens that top-k or top-p has left",
        "have the server sample from all tokens, or report its raw logprobs",
    ),
    "adapter_unseen": (
        "the adapter moves these logprobs by no more than the two sides differ, so its loss would not show",
        "compare again after more training, or on prompts that it was trained on",
    ),
    "half_precision": (
        "the difference is more than rounding in {dtype}, but a server in half precision would explain it",
        "say which dtype the server has, with `server_dtype`",
    ),
    "unknown": (
        "no earlier weights, scale or temperature explain the difference",
        "save the adapter, and run `lora-parity check` on it with `--url`",
    ),
}


@dataclass(frozen=True)
class LiveCause:
    """Why the server doesn't agree. It has the attributes of a cell's cause."""

    kind: str
    text: str
    advice: str
    #: The values that the text is made of.
    fields: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, kind: str, **fields: Any) -> "LiveCause":
        text, advice = LIVE_CAUSES[kind]
        return cls(kind, text.format(**fields), advice, fields)

    @property
    def code(self) -> str:
        return self.kind


@dataclass(frozen=True)
class LiveVerdict:
    """Whether the server answers as the model in memory does."""

    status: Literal["agree", "differs", "inconclusive"]
    #: It is None if they agree.
    cause: LiveCause | None
    #: docs/swaps.md explains each one.
    figures: dict[str, float]

    @property
    def reason(self) -> str:
        return f"logprobs differ by {self.figures['mean_abs']:.2g} on average and {self.figures['max_abs']:.2g} at most"

    def __str__(self) -> str:
        text = f"{self.status}: {self.reason}."
        if self.cause:
            text += f" Diagnosis: {self.cause.text}. Try this: {self.cause.advice}."
        return text
