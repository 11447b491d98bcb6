"""Asks a running server for rollouts, with the logprobs of the likeliest tokens at each step."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity_harness.engines.base import Lacking
from lora_parity_harness.engines.choices import ChoiceReader
from lora_parity_harness.engines.http_api import Api, Rejected
from lora_parity_harness.protocol import TOP_TOKENS

#: A server writes a logprob far below this for a token that it would never draw.
NEVER_DRAWN = -1000.0


class ServerError(Exception):
    """The server can't be reached, refuses the request, or gives no logprobs."""


@dataclass(frozen=True)
class Rollout:
    """A prompt, and how the server continued it."""

    prompt: list[int]
    new_ids: list[int]
    #: For each new token, the server's logprobs of that token and of the likeliest ones, by their ids.
    candidates: list[dict[int, float]]


class RolloutServer:
    """Generates, as for a rollout, since a request for a prompt's logprobs would pass the prefix cache by."""

    def __init__(self, api: Api, tokenizer: Any, served_as: str, new_tokens: int, temperature: float | None) -> None:
        self._api = api
        self._reader = ChoiceReader(tokenizer)
        self._served_as = served_as
        self._body: dict[str, Any] = {
            "model": served_as,
            "max_tokens": new_tokens,
            "ignore_eos": True,
            "seed": 0,
            "logprobs": TOP_TOKENS,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if temperature is not None:
            self._body["temperature"] = temperature

    def rollouts(self, prompts: Sequence[list[int]], *, past_cache: bool = False) -> list[Rollout]:
        """Returns a rollout for each prompt. With `past_cache`, no prefix that was cached before is used."""
        fields = {"cache_salt": secrets.token_hex(16)} if past_cache else {}
        return [self._rollout(prompt, fields) for prompt in prompts]

    def _rollout(self, prompt: list[int], fields: dict[str, str]) -> Rollout:
        reply = self._call("/v1/completions", {**self._body, **fields, "prompt": prompt})
        try:
            choice = reply["choices"][0]
            new_ids = self._reader.new_ids(choice)
            scores = self._reader.scores(choice["logprobs"], slice(None))
        except (Lacking, LookupError, TypeError) as error:
            raise ServerError(f"The server's reply has no tokens with logprobs: {str(reply)[:200]}") from error
        if not new_ids or len(scores["logprobs"]) != len(new_ids):
            raise ServerError("The server doesn't give a logprob for each token that it generates.")

        candidates = []
        for token, logprob, top in zip(new_ids, scores["logprobs"], scores["top"], strict=True):
            drawable = {candidate: value for candidate, value in top if value > NEVER_DRAWN}
            candidates.append(drawable | {token: float("nan") if logprob is None else logprob})
        return Rollout(prompt, new_ids, candidates)

    def adapter_folder(self) -> Path | None:
        """Returns the folder from which the server says that it loaded the adapter, if it says so."""
        try:
            models = self._call("/v1/models")["data"]
        except (ServerError, LookupError, TypeError):
            return None
        names = (self._served_as, self._served_as.rpartition(":")[2])
        roots = [model.get("root") for model in models if model.get("parent") and model.get("id") in names]
        return Path(roots[0]) if roots and roots[0] else None

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        try:
            return self._api.call(route, body, patient=False)
        except PermissionError as error:
            raise ServerError("The server turns the key down. Give the right one as `api_key`.") from error
        except Rejected as error:
            raise ServerError(f"The server refuses the request for `{self._served_as}`: {error}") from error
        except ConnectionError as error:
            raise ServerError(f"The server can't be asked: {error}") from error
