"""A server that is already running, through its OpenAI-compatible completion and chat routes."""

from __future__ import annotations

import functools
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lora_parity_harness.engines import base
from lora_parity_harness.protocol import KEY_VARIABLE, TOP_TOKENS, Item, Setup

#: Seconds before each further try, unless the server asks for another pause.
PAUSES = (1, 2, 4, 8)
LONGEST_PAUSE = 60
#: The orchestrator's own timeout is what ends a silent server.
TIMEOUT = 24 * 3600


class Rejected(Exception):
    """The server is up, and will not do this."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {message}")
        self.status = status


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to another address."""

    def redirect_request(self, *_args: Any, **_kwargs: Any) -> None:
        return None


class Api:
    def __init__(self, url: str, key: str = "") -> None:
        self.root = url.rstrip("/").removesuffix("/v1")
        self._key = key
        self._opener = urllib.request.build_opener(_NoRedirects)

    def call(self, route: str, body: dict[str, Any] | None = None, *, patient: bool = True) -> Any:
        """A POST if there is a body. A busy or failing server, or a lost connection, is tried again."""
        headers = {
            "Content-Type": "application/json",
            **({"Authorization": f"Bearer {self._key}"} if self._key else {}),
        }
        request = urllib.request.Request(
            self.root + route, None if body is None else json.dumps(body).encode(), headers
        )
        for pause in (*(PAUSES if patient else ()), None):
            try:
                with self._opener.open(request, timeout=TIMEOUT) as response:
                    return _content(response.read())
            except urllib.error.HTTPError as error:
                problem, asked = self._rejection(error), error.headers.get("Retry-After", "")
                if error.code in (401, 403):
                    raise PermissionError(
                        f"the server turns the key down ({problem}); see `api_key_variable`"
                    ) from None
                if error.code != 429 and (error.code < 500 or error.code == 501):
                    raise problem from None
                failure, pause = str(problem), pause and (min(int(asked), LONGEST_PAUSE) if asked.isdigit() else pause)
            except (OSError, http.client.HTTPException) as error:
                failure = str(getattr(error, "reason", error))
            if pause is None:
                break
            time.sleep(pause)
        raise ConnectionError(f"{route} gives no answer: {failure}")

    def _rejection(self, error: urllib.error.HTTPError) -> Rejected:
        content = _content(error.read())
        for key in ("error", "message", "error_message", "detail"):
            content = content.get(key) or content if isinstance(content, dict) else content
        # Some servers quote the key that they were sent.
        return Rejected(error.code, str(content).replace(self._key or "\0", "<key>")[:300])


def _content(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return data.decode("utf-8", "replace")


#: The first two are OpenAI's, and the rest vLLM's and SGLang's additions.
NAMES = {
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
}
#: Ways of asking for ids and not only text. A server that rejects them is asked without.
WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}
ID_PREFIX = "token_id:"


def _completion(reply: Any) -> Any:
    choices = reply.get("choices") if isinstance(reply, dict) else None
    if choices and isinstance(choices, list) and isinstance(choices[0], dict):
        return reply
    page = isinstance(reply, str) and reply.lstrip().startswith("<")
    what = "it is an HTML page, as from a proxy or a wrong `url`" if page else "it has no choices"
    raise base.Failure(f"the server's reply is no completion: {what}: {str(reply)[:120]}")


class Client(base.HasTokenizer):
    """`names` has the server's name for each adapter's folder."""

    lacks = {"decode": "an OpenAI-compatible API can't be asked to decode given ids"}  # noqa: RUF012
    #: Requests at once. A server of someone else's is not put under load.
    most_at_once = 4
    #: For a chat with tools. vLLM insists on a parser for their calls, unless it is told to make none.
    tool_choice: str | None = None

    def __init__(self, setup: Setup, api: Api, model: str, names: Mapping[str, str]) -> None:
        from lora_parity_harness.engines.hf import load_tokenizer

        self.api = api
        self.model = model
        self.names = dict(names)
        self.tokenizer = load_tokenizer(setup)
        self.adapter: str | None = None
        self.with_ids = WITH_IDS

    def describe(self) -> dict[str, Any]:
        """The tokenizer is not the server's, and only spells ids."""
        return {**base.description(self.tokenizer, None, None), "tokenizer": None}

    def use_adapter(self, folder: str | None) -> None:
        self.target(folder)
        self.adapter = folder

    def target(self, folder: str | None) -> dict[str, Any]:
        """The part of a request that chooses the adapter."""
        if folder is not None and folder not in self.names:
            raise base.Lacking("this server can't be given another adapter")
        return {"model": self.model if folder is None else self.names[folder]}

    def _ask(self, route: str, body: dict[str, Any], extras: Mapping[str, Any]) -> Any:
        try:
            if extras:
                return _completion(self.api.call(route, {**body, **extras}))
        except Rejected as error:
            if error.status not in (400, 422):
                raise
        return _completion(self.api.call(route, body))

    def complete(self, prompt: base.Prompt, **body: Any) -> Any:
        try:
            answer = self._ask(
                "/v1/completions", {**self.target(prompt[1]), "prompt": prompt[0], **body}, self.with_ids
            )
        except Rejected as error:
            raise base.Refusal(f"the server refuses the request: {error}") from error
        if not isinstance(answer["choices"][0].get("text"), str):
            raise base.Failure(f"the server's reply is no completion: its choice has no text: {str(answer)[:120]}")
        return answer["choices"][0]

    def tokenize(self, prompt: str | base.Chat) -> list[int]:
        route, body = "/v1/completions", {"model": self.model, "prompt": prompt}
        if not isinstance(prompt, str):
            messages, tools = base.chat_parts(prompt)
            tools = {**tools, "tool_choice": self.tool_choice} if tools and self.tool_choice else tools
            route, body = (
                "/v1/chat/completions",
                {"model": self.model, "messages": base.openai_messages(messages), **tools},
            )
        try:
            answer = self._ask(route, {**body, "max_tokens": 1}, {"return_token_ids": True})
        except Rejected as error:
            if "messages" in body:
                base.require_template(self.tokenizer)
            raise base.Refusal(f"the server refuses the prompt: {error}") from error
        if ids := answer.get("prompt_token_ids") or answer["choices"][0].get("prompt_token_ids"):
            return list(ids)
        try:
            return list(self.api.call("/tokenize", body)["tokens"])
        except Rejected as error:
            raise base.Lacking("the server doesn't say which ids it makes of a prompt") from error

    @functools.cached_property
    def _ids_by_text(self) -> dict[str, int]:
        """Without the texts that several ids have, such as parts of a character."""
        texts = [self.spell([token]) for token in range(len(self.tokenizer))]
        counts = Counter(texts)
        return {text: token for token, text in enumerate(texts) if counts[text] == 1}

    def _id(self, text: str) -> int | None:
        return int(text[len(ID_PREFIX) :]) if text.startswith(ID_PREFIX) else self._ids_by_text.get(text)

    def _scored(self, logprobs: Mapping[str, Any], part: slice) -> Item:
        chosen = logprobs["token_logprobs"][part]
        tops = (logprobs.get("top_logprobs") or [None] * len(logprobs["token_logprobs"]))[part]
        named = ([(self._id(text), value) for text, value in (top or {}).items()] for top in tops)
        return base.scored(
            (float("nan") if value is None else value, [(token, v) for token, v in top if token is not None])
            for value, top in zip(chosen, named)
        )

    def new_ids(self, choice: Mapping[str, Any]) -> list[int]:
        ids = choice.get("token_ids") or [self._id(text) for text in (choice.get("logprobs") or {}).get("tokens", ())]
        if None in ids or (choice["text"] and not ids):
            raise base.Lacking("the server doesn't say which tokens it generates")
        return list(ids)

    def score(self, ids: list[int]) -> Item:
        try:
            choice = self.complete((ids, self.adapter), temperature=0, max_tokens=1, echo=True, logprobs=TOP_TOKENS)
        except base.Refusal as error:
            # If a plain request is refused too, the trouble is not with scoring.
            self.complete((ids, self.adapter), temperature=0, max_tokens=1)
            raise base.Lacking(f"the server can't score a prompt ({error})") from error
        logprobs = choice.get("logprobs") or {}
        if len(logprobs.get("token_logprobs") or ()) < len(ids):
            raise base.Lacking("the server gives no logprobs for a prompt")
        return self._scored(logprobs, slice(1, len(ids)))

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) > 1:
            raise base.Refusal("this server's API has no beam search")
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def _all(self, prompts: list[base.Prompt], **body: Any) -> list[Any]:
        for folder in dict.fromkeys(folder for _, folder in prompts):
            self.target(folder)
        with ThreadPoolExecutor(self.most_at_once) as pool:
            return list(pool.map(lambda prompt: self.complete(prompt, **body), prompts))

    def generate_together(self, prompts: list[base.Prompt], settings: dict[str, Any]) -> list[Item]:
        named = base.translate(settings, NAMES, base.IDLE_SETTINGS + base.BEAM_SETTINGS, "the API")
        items = []
        for choice in self._all(prompts, temperature=0, logprobs=TOP_TOKENS, **named):
            try:
                ids, logprobs = self.new_ids(choice), choice.get("logprobs") or {}
            except base.Lacking:
                items.append({"ids": self.encode(choice["text"]), "text": choice["text"], "from_text": True})
                continue
            whole = len(logprobs.get("token_logprobs") or ()) == len(ids) > 0
            items.append({"ids": ids, **(self._scored(logprobs, slice(None)) if whole else {})})
        return items

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        choices = self._all(
            [(ids, self.adapter)] * draws, logprobs=1, **base.sampling_settings(settings, NAMES, "the API")
        )
        return [next(iter(self.new_ids(choice)), self.tokenizer.eos_token_id) for choice in choices]


class RunningServer(Client):
    def __init__(self, setup: Setup) -> None:
        base.checked_settings(setup, (), "a server that is already running")
        api = Api(str(setup.url), os.environ.get(KEY_VARIABLE, ""))
        try:
            listing = api.call("/v1/models")
        except Rejected:
            listing = {}
        self.served = {model["id"]: model for model in listing.get("data", ())} if isinstance(listing, dict) else {}
        bases = [name for name, model in self.served.items() if not model.get("parent")]
        bases = [name for name in bases if name not in setup.served_names.values()]
        if "model" not in setup.options and len(bases) != 1:
            raise RuntimeError(f"set the base model's name in `options: {{openai: {{model: NAME}}}}`; {self._listed()}")
        super().__init__(setup, api, setup.options.get("model") or bases[0], setup.served_names)

    def describe(self) -> dict[str, Any]:
        """The packages here are not the server's either."""
        return {**super().describe(), "versions": {}}

    def _listed(self) -> str:
        return f"the server lists {', '.join(list(self.served)[:10]) or 'no models'}"

    def target(self, folder: str | None) -> dict[str, Any]:
        target = super().target(folder)
        # Some servers answer for the base model, whatever name they are given.
        if folder and self.served and target["model"].rpartition(":")[2] not in self.served:
            raise base.Refusal(f"there is no adapter named {target['model']}: {self._listed()}. Set `served_as`")
        return target


start = RunningServer
