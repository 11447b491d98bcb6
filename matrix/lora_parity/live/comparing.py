"""Gives the verdict on a server, against the model that is being trained."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from lora_parity.core.tolerances import DEFAULT_LIMITS, Limits
from lora_parity.live.explaining import TIMES_SMALLER, Explanation, ScoredRollouts
from lora_parity.live.gaps import LogprobGap
from lora_parity.live.policy import Policy, Weights
from lora_parity.live.server import RolloutServer
from lora_parity.live.verdict import LiveCause, LiveVerdict
from lora_parity_harness.engines.chats import text_or_chat_ids
from lora_parity_harness.engines.http_api import Api
from lora_parity_harness.protocol import coarsest

#: A text, a chat's messages, or token ids.
LivePrompt = str | list[dict[str, Any]] | list[int]

#: A mean difference below this is rounding in float32, and needs no explanation.
PLAINLY_ROUNDING = 0.00002
#: With fewer new tokens than this, chance could halve a difference. Only one beyond the limits is then explained.
LEAST_TOKENS = 16
#: Rollouts past the cache may have other tokens, so they must be this many times nearer to the model.
TIMES_NEARER_PAST_CACHE = 4.0


def compare(
    model: Any,
    tokenizer: Any,
    *,
    url: str,
    served_as: str,
    prompts: Sequence[LivePrompt],
    temperature: float | None = None,
    after_temperature: bool = True,
    server_dtype: str | None = None,
    new_tokens: int = 16,
    api_key: str = "",
    timeout: float = 120,
) -> LiveVerdict:
    """Returns whether the server at `url`, asked for `served_as`, answers as this model with its adapter does now.

    The server continues each prompt by `new_tokens` tokens, at `temperature` or else at its own default.
    `after_temperature` says whether the trainer divides its logits by that temperature, as TRL does.
    `server_dtype` is float32, float16 or bfloat16. `timeout` is the most seconds to wait for one reply.

    The model's weights, mode, gradients and random state are left as they were.
    It raises ValueError for a wrong argument, and ServerError if the server gives no usable answer.
    """
    _refuse_wrong_arguments(url, prompts, temperature, new_tokens)
    policy = Policy(model)
    dtype, limits, widest = _limits(policy.dtype, server_dtype)
    # A processor holds its tokenizer.
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    prompt_ids = [_ids_of(prompt, tokenizer) for prompt in prompts]
    server = RolloutServer(Api(url, api_key, timeout), tokenizer, served_as, new_tokens, temperature)
    trainers_temperature = temperature if temperature and after_temperature else 1.0

    scored = ScoredRollouts(policy, server.rollouts(prompt_ids), trainers_temperature)
    figures = _figures(scored, policy, limits)
    explanation = None
    has_enough_tokens = len(scored.served) >= LEAST_TOKENS
    if not scored.gap.is_within(limits) or (scored.gap.mean_abs > PLAINLY_ROUNDING and has_enough_tokens):
        past_cache = ScoredRollouts(policy, server.rollouts(prompt_ids, past_cache=True), trainers_temperature)
        explanation = past_cache.best_explanation(_other_versions(policy, server), limits, widest)
        explanation = explanation or _stale_cache(scored.gap, past_cache.gap, widest)

    if explanation:
        verdict = LiveVerdict("differs", explanation.cause, figures | {"left_over": explanation.left_over.mean_abs})
    elif not scored.gap.is_within(widest):
        verdict = LiveVerdict("differs", LiveCause.of("unknown"), figures)
    elif not scored.gap.is_within(limits):
        verdict = LiveVerdict("inconclusive", LiveCause.of("half_precision", dtype=dtype), figures)
    elif figures["from_base"] <= TIMES_SMALLER * max(scored.gap.mean_abs, PLAINLY_ROUNDING):
        verdict = LiveVerdict("inconclusive", LiveCause.of("adapter_unseen"), figures)
    else:
        verdict = LiveVerdict("agree", None, figures)
    policy.remember(served=verdict.status != "differs")
    return verdict


def remember(model: Any) -> None:
    """Keeps a copy of the model's adapter on the CPU, so that `compare` can tell if a server still has it later.

    `compare` does so itself. Call this where the weights change and you don't compare.
    """
    Policy(model).remember()


def _refuse_wrong_arguments(url: str, prompts: object, temperature: float | None, new_tokens: int) -> None:
    if urlsplit(url).scheme not in ("http", "https"):
        raise ValueError("`url` must start with http:// or https://, as in http://localhost:8000/v1.")
    if isinstance(prompts, str) or not prompts:
        raise ValueError("`prompts` must be a list with at least one prompt.")
    if temperature is not None and not temperature >= 0:
        raise ValueError("`temperature` must be 0 or more.")
    if new_tokens < 1:
        raise ValueError("`new_tokens` must be at least 1.")


def _limits(model_dtype: str, server_dtype: str | None) -> tuple[str, Limits, Limits]:
    """Returns the coarsest known dtype, its limits, and those of the coarsest that the server may have."""
    named = str(server_dtype).removeprefix("torch.")
    if server_dtype is not None and named not in DEFAULT_LIMITS:
        raise ValueError(f"`server_dtype` must be one of {', '.join(DEFAULT_LIMITS)}.")
    dtype = coarsest([model_dtype, named])
    widest = coarsest(DEFAULT_LIMITS) if server_dtype is None else dtype
    return dtype, DEFAULT_LIMITS[dtype], DEFAULT_LIMITS[widest]


def _ids_of(prompt: Any, tokenizer: Any) -> list[int]:
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    ids: list[int]
    if _is_list_of(int, prompt):
        ids = prompt
    elif isinstance(prompt, str) or _is_list_of(dict, prompt):
        ids = text_or_chat_ids(tokenizer, prompt)
    else:
        raise ValueError("Each prompt must be a text, a list of a chat's messages, or a list of token ids.")
    if not ids:
        raise ValueError("A prompt is empty.")
    return ids


def _is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(isinstance(member, kind) for member in value)


def _figures(scored: ScoredRollouts, policy: Policy, limits: Limits) -> dict[str, float]:
    figures = {
        "mean_abs": scored.gap.mean_abs,
        "max_abs": scored.gap.max_abs,
        "tokens": len(scored.served),
        "tolerance": limits.mean_abs,
        "from_base": scored.gap_with(policy.scaled(0)).mean_abs,
    }
    if earlier := policy.earlier_versions():
        figures["from_previous"] = scored.gap_with(earlier[0]).mean_abs
    return figures


def _other_versions(policy: Policy, server: RolloutServer) -> dict[str, list[Weights]]:
    """Returns the weights that the server may have in the place of the model's, under the words for their source."""
    versions = {"the model's earlier weights": policy.earlier_versions()}
    folder = server.adapter_folder()
    if folder and (saved := policy.saved_in(folder)):
        versions[f"the weights in {folder}"] = [saved]
    return versions


def _stale_cache(gap: LogprobGap, past_cache: LogprobGap, widest: Limits) -> Explanation | None:
    if past_cache.is_within(widest) and TIMES_NEARER_PAST_CACHE * past_cache.mean_abs < gap.mean_abs:
        return Explanation(LiveCause.of("stale_cache"), past_cache)
    return None
