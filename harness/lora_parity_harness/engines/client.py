"""Asks a server through its OpenAI-compatible routes."""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType
from typing import Any

from lora_parity_harness.engines.base import EngineWithTokenizer, Failure, Lacking, Refusal, RoutedPrompt
from lora_parity_harness.engines.chats import chat_parts, openai_messages, require_template
from lora_parity_harness.engines.choices import ChoiceReader
from lora_parity_harness.engines.generation import IDLE_WHEN_GREEDY, sampling_settings, translate, uses_beams
from lora_parity_harness.engines.hf import load_tokenizer
from lora_parity_harness.engines.http_api import Api, Rejected
from lora_parity_harness.engines.recording import description
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.requests import DecodeRequest, Prompt, TextOrChat

#: The first two are OpenAI's, and the rest are vLLM's and SGLang's additions.
GENERATION_NAMES = {
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
}
#: These fields ask for ids and not only text. A server that rejects them is asked without.
FIELDS_FOR_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}


class Client(EngineWithTokenizer):
    """Asks any OpenAI-compatible server. `adapter_names` has the server's name for each adapter's folder."""

    lacks = MappingProxyType({DecodeRequest: "an OpenAI-compatible API can't be asked to decode given ids"})
    #: The most requests that are sent at once. A server of someone else's is not put under load.
    most_at_once = 4
    #: It is sent with a chat that has tools. vLLM insists on a parser for their calls, unless it is told to make none.
    tool_choice: str | None = None

    def __init__(self, setup: Setup, api: Api, model_name: str, adapter_names: Mapping[str, str]) -> None:
        super().__init__()
        self.api = api
        self.model_name = model_name
        self.adapter_names = dict(adapter_names)
        self.tokenizer = load_tokenizer(setup)
        self.choices = ChoiceReader(self.tokenizer)
        #: These fields are added to each request for a completion.
        self.further_fields: dict[str, Any] = {}
        self.adapter: str | None = None
        self.fields_for_ids = FIELDS_FOR_IDS
        #: Text is tokenized under this adapter's name, since older servers use the tokenizer that was saved with it.
        self.tokenizing_adapter = next(iter(setup.served_names)) if len(setup.served_names) == 1 else None

    def describe(self) -> dict[str, Any]:
        """Names no tokenizer, since the one here is not the server's and only spells ids."""
        return {**description(self.tokenizer, None, None), "tokenizer": None}

    def use_adapter(self, folder: str | None) -> None:
        self.adapter_fields(folder)
        self.adapter = folder

    def note_loaded(self, name: str) -> None:
        """Lets an adapter that the harness has just loaded be chosen by its name, in the place of a folder."""
        self.adapter_names[name] = name

    def adapter_fields(self, folder: str | None) -> dict[str, Any]:
        """Returns the fields of a request that choose an adapter. It refuses one that the server can't have."""
        if folder is None:
            return {"model": self.model_name}
        if folder not in self.adapter_names:
            raise Lacking("this server can't be given another adapter")
        return {"model": self.adapter_names[folder]}

    def _ask(self, route: str, body: dict[str, Any], optional_fields: Mapping[str, Any]) -> Any:
        """Returns a route's completion. If the server rejects the optional fields, it is asked again without them."""
        body = {**body, **self.further_fields}
        if optional_fields:
            try:
                return _checked_completion(self.api.call(route, {**body, **optional_fields}))
            except Rejected as error:
                if error.status not in (400, 422):
                    raise
        return _checked_completion(self.api.call(route, body))

    def complete(self, routed: RoutedPrompt, **fields: Any) -> Any:
        """Returns the first choice in the server's completion of a prompt."""
        optional_fields = dict(self.fields_for_ids)
        if fields.get("echo"):
            # With both of these, vLLM from 0.36.0 gives no logprobs for the prompt.
            optional_fields.pop("return_token_ids", None)
        try:
            body = {**self.adapter_fields(routed.adapter), "prompt": routed.prompt.ids, **fields}
            reply = self._ask("/v1/completions", body, optional_fields)
        except Rejected as error:
            raise Refusal(f"the server refuses the request: {error}") from error
        choice = reply["choices"][0]
        if not isinstance(choice.get("text"), str):
            raise Failure(f"the server's reply is no completion: its choice has no text: {str(reply)[:120]}")
        return choice

    def _answer(self, routed: RoutedPrompt, **fields: Any) -> Any:
        """Returns a choice from the chat route, if that makes the prompt's ids of its chat. Else it completes them."""
        chat = routed.prompt.chat
        if chat is None or "return_token_ids" not in self.fields_for_ids:
            return self.complete(routed, **fields)
        route, body = self._route_and_body(chat, routed.adapter)
        body.update(fields, logprobs=True, top_logprobs=fields["logprobs"], **self.fields_for_ids)
        try:
            reply = _checked_completion(self.api.call(route, body))
        except Rejected:
            # The `tokens` check tells why.
            return self.complete(routed, **fields)
        choice = reply["choices"][0]
        new_ids = choice.get("token_ids") or choice.get("response_token_ids")
        if not new_ids or _prompt_ids_in(reply) != routed.prompt.ids:
            return self.complete(routed, **fields)
        return _as_completion(choice, new_ids)

    def _complete_all(self, prompts: list[RoutedPrompt], **fields: Any) -> list[Any]:
        # Adapters are loaded first, so that no two threads load the same one.
        for folder in dict.fromkeys(routed.adapter for routed in prompts):
            self.adapter_fields(folder)
        with ThreadPoolExecutor(self.most_at_once) as pool:
            return list(pool.map(lambda routed: self._answer(routed, **fields), prompts))

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        route, body = self._route_and_body(prompt, self.tokenizing_adapter)
        try:
            reply = self._ask(route, {**body, "max_tokens": 1}, {"return_token_ids": True})
        except Rejected as error:
            if not isinstance(prompt, str):
                require_template(self.tokenizer)
            raise Refusal(f"the server refuses the prompt: {error}") from error
        ids = _prompt_ids_in(reply)
        if ids:
            return ids
        try:
            return list(self.api.call("/tokenize", body)["tokens"])
        except Rejected as error:
            raise Lacking("the server doesn't say which ids it makes of a prompt") from error

    def _route_and_body(self, prompt: TextOrChat, adapter: str | None) -> tuple[str, dict[str, Any]]:
        """Returns the request that gives a text or a chat to an adapter, or with None to the base model."""
        model_fields = self.adapter_fields(adapter)
        if isinstance(prompt, str):
            return "/v1/completions", {**model_fields, "prompt": prompt}
        messages, extras = chat_parts(prompt)
        body = {**model_fields, "messages": openai_messages(messages), **extras}
        if "tools" in extras and self.tool_choice:
            body["tool_choice"] = self.tool_choice
        return "/v1/chat/completions", body

    def score(self, prompt: Prompt) -> Item:
        routed = RoutedPrompt(prompt, self.adapter)
        try:
            choice = self.complete(routed, temperature=0, max_tokens=1, echo=True, logprobs=TOP_TOKENS)
        except Refusal as error:
            # If a plain request is refused too, the trouble is not with scoring.
            self.complete(routed, temperature=0, max_tokens=1)
            raise Lacking(f"the server can't score a prompt ({error})") from error
        if _logprob_count(choice) < len(prompt.ids):
            raise Lacking("the server gives no logprobs for a prompt")
        return self.choices.scores(choice["logprobs"], slice(1, len(prompt.ids)))

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        if uses_beams(settings):
            raise Refusal("this server's API has no beam search")
        return self.generate_together([RoutedPrompt(prompt, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        translated = translate(settings, GENERATION_NAMES, IDLE_WHEN_GREEDY, "the API")
        choices = self._complete_all(prompts, temperature=0, logprobs=TOP_TOKENS, **translated)
        return [self._generated_item(choice) for choice in choices]

    def _generated_item(self, choice: Mapping[str, Any]) -> Item:
        """Returns as much as the server tells of what it generated: its text, its ids, or those and their logprobs."""
        try:
            ids = self.choices.new_ids(choice)
        except Lacking:
            return {"ids": self.encode(choice["text"]), "text": choice["text"], "from_text": True}
        if not ids or _logprob_count(choice) != len(ids):
            return {"ids": ids}
        return {"ids": ids, **self.choices.scores(choice["logprobs"], slice(None))}

    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        translated = sampling_settings(settings, GENERATION_NAMES, "the API")
        tokens = []
        for choice in self._complete_all([RoutedPrompt(prompt, self.adapter)] * draws, logprobs=1, **translated):
            ids = self.choices.new_ids(choice)
            tokens.append(ids[0] if ids else self.tokenizer.eos_token_id)
        return tokens


def listed_models(api: Api) -> dict[str, Any]:
    """Returns the models and adapters that a server lists, by name. It is empty if the server doesn't list them."""
    try:
        listing = api.call("/v1/models")
    except Rejected:
        return {}
    if not isinstance(listing, dict):
        return {}
    return {model["id"]: model for model in listing.get("data", ())}


def base_names(models: Mapping[str, Any]) -> list[str]:
    """Returns the names of those listed models that are no adapters."""
    return [name for name, model in models.items() if not model.get("parent")]


def sglang_fields(name: str) -> dict[str, Any]:
    """Returns the fields that ask SGLang for a name. Its releases before 0.5.4 read BASE:ADAPTER only as two fields."""
    if ":" not in name:
        return {"model": name}
    return {"model": name, "lora_path": name.partition(":")[2]}


def _as_completion(choice: Mapping[str, Any], ids: list[int]) -> dict[str, Any]:
    """Returns a choice from the chat route in the form that the completions route has."""
    positions = (choice.get("logprobs") or {}).get("content") or []
    top_logprobs = []
    for position in positions:
        top_logprobs.append({top["token"]: top["logprob"] for top in position.get("top_logprobs") or ()})
    logprobs = {"token_logprobs": [position["logprob"] for position in positions], "top_logprobs": top_logprobs}
    return {"text": "", "token_ids": ids, "logprobs": logprobs}


def _prompt_ids_in(reply: Mapping[str, Any]) -> list[int]:
    """Returns the ids that a server says it made of a prompt. There are none if it doesn't say."""
    return list(reply.get("prompt_token_ids") or reply["choices"][0].get("prompt_token_ids") or ())


def _checked_completion(reply: Any) -> Any:
    """Returns the reply if it is a completion, and otherwise says what it is."""
    choices = reply.get("choices") if isinstance(reply, dict) else None
    if choices and isinstance(choices, list) and isinstance(choices[0], dict):
        return reply
    is_page = isinstance(reply, str) and reply.lstrip().startswith("<")
    problem = "it is an HTML page, as from a proxy or a wrong `url`" if is_page else "it has no choices"
    raise Failure(f"the server's reply is no completion: {problem}: {str(reply)[:120]}")


def _logprob_count(choice: Mapping[str, Any]) -> int:
    """Returns the number of tokens for which a choice has a logprob."""
    logprobs = choice.get("logprobs") or {}
    return len(logprobs.get("token_logprobs") or ())
