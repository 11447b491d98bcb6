"""Ollama's server. It takes only text, names tokens by their text, and tells the logprobs of the likeliest 20.

So it is given ids as the text that they spell, and only where it makes the same ids of that text again.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from lora_parity_harness.conversion import converted
from lora_parity_harness.engines.base import Lacking, LoadedEngine, Refusal
from lora_parity_harness.engines.chats import chat_parts
from lora_parity_harness.engines.generation import IDLE_WHEN_GREEDY, translate
from lora_parity_harness.engines.gguf_contents import GgufModel
from lora_parity_harness.engines.gguf_conversion import file_in
from lora_parity_harness.engines.gguf_server import LACKS, GgufServer, Step, scratch_folder, thread_count
from lora_parity_harness.engines.ollama_program import OllamaProgram
from lora_parity_harness.engines.recording import scored
from lora_parity_harness.protocol import Item, Setup
from lora_parity_harness.requests import Chat, ChooseRequest, DecodeRequest, Prompt, TextOrChat

MOST_TOP_TOKENS = 20
GENERATION_NAMES = {"max_new_tokens": "num_predict", "repetition_penalty": "repeat_penalty"}
#: Its documented defaults, and the names that transformers has for them.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.0, "repeat_penalty": 1.1}
DEFAULT_NAMES = {"repeat_penalty": "repetition_penalty"}
#: It reports nothing for a token that ends the answer. Drawing almost at random among the likeliest avoids those.
AT_RANDOM = {"temperature": 1000, "top_k": 40, "top_p": 1, "min_p": 0, "stop": [], "num_predict": 1}
MOST_DRAWS = 16
#: Of a prompt that is too long, it keeps so many tokens at the start, and drops those that follow them.
KEPT_AT_START = 4


def start(setup: Setup) -> LoadedEngine:
    return Ollama(setup)


class Ollama(GgufServer):
    """Creates a model for the base and one for each adapter, all with the instructions of the setup's Modelfile."""

    lacks = MappingProxyType(
        {
            **LACKS,
            DecodeRequest: "Ollama can't be asked to decode given ids",
            ChooseRequest: f"Ollama scores only the {MOST_TOP_TOKENS} likeliest tokens, and a choice may have others",
        }
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, "Ollama")
        self._model_file = file_in(converted(setup, setup.model))
        self._program = OllamaProgram(scratch_folder())
        self._instructions = setup.modelfile or ""
        if threads := thread_count():
            self._instructions += f"\nPARAMETER num_thread {threads}"
        #: The ids of each text so far. Cases share their starts, and each is scored with and without the adapter.
        self._ids_of = functools.cache(self._ask_for_ids)
        #: The name of the model for each adapter's folder.
        self._names: dict[str | None, str] = {}
        self.use_adapter(None)
        self.model = GgufModel(self._program.file_of(self._names[None]))
        self._parameters = self._own_parameters()
        _, self._added_tokens = self._ids_and_surplus("a")
        self.context = self._loaded_context()

    def use_adapter(self, folder: str | None) -> None:
        name = self._names.get(folder)
        if name is None:
            name = f"lora-parity-{len(self._names)}"
            adapter = None if folder is None else file_in(converted(self.setup, folder))
            self._program.create(name, self._model_file, adapter, self._instructions)
            # Without a prompt it only loads the model, and that is when it may refuse an adapter.
            self._program.call("/api/generate", {"model": name, "stream": False})
            self._names[folder] = name
        self.adapter = folder

    def _ask(self, route: str, **fields: Any) -> Any:
        return self._program.call(route, {"model": self._names[self.adapter], "stream": False, **fields})

    def _own_parameters(self) -> dict[str, list[Any]]:
        """Returns the values of each of the model's parameters. Ollama adds some to those of the Modelfile."""
        parameters: dict[str, list[Any]] = {}
        for line in self._ask("/api/show").get("parameters", "").splitlines():
            name, text = line.split(maxsplit=1)
            try:
                value = json.loads(text)
            except ValueError:
                value = text
            parameters.setdefault(name, []).append(value)
        return parameters

    def _loaded_context(self) -> int:
        """Returns the context of the loaded model. Older releases tell it only in their log."""
        for loaded in self._program.call("/api/ps")["models"]:
            if loaded.get("context_length"):
                return int(loaded["context_length"])
        log = self._program.log.read_text("utf-8", "replace")
        return next(map(int, re.findall(r"n_ctx_(?:per_)?seq\s*= (\d+)", log)), self.setup.context)

    @functools.cached_property
    def _stop_ids(self) -> set[int]:
        stop_texts = self._parameters.get("stop", ())
        return self.model.stop_ids | {token for text, token in self.model.ids_by_text.items() if text in stop_texts}

    def server_facts(self) -> dict[str, Any]:
        defaults = {}
        for name, default in DEFAULTS.items():
            defaults[DEFAULT_NAMES.get(name, name)] = self._parameters.get(name, [default])[-1]
        cache_type = os.environ.get("OLLAMA_KV_CACHE_TYPE") or "f16"
        return {
            "cache_types": [cache_type],
            "adds_bos": self._added_tokens > 0,
            "stop_ids": sorted(self._stop_ids),
            "defaults": defaults,
        }

    def _ids_and_surplus(self, text: str) -> tuple[list[int], int]:
        """Returns the ids of a text, and how many more the model gets. That is 1 with BOS, and below 0 if it is cut.

        There is no route to tokenize, but a reply's `context` has the ids of the prompt and the answer together.
        A special token after the text marks where the answer starts.
        """
        if not self.model.special_ids:
            raise Lacking("Ollama can't be asked for a text's ids, since this model has no special token")
        mark = min(self.model.special_ids)
        marked = text + self.spell([mark])
        reply = self._ask("/api/generate", prompt=marked, template="{{ .Prompt }}", context=[], options=AT_RANDOM)
        ids = reply.get("context", [])
        places = [place for place, token in enumerate(ids) if token == mark]
        marks = marked.count(self.spell([mark]))
        if len(places) < marks or _without_spaces(self.spell(ids[: places[marks - 1]])) != _without_spaces(text):
            raise Lacking("Ollama doesn't say which ids it makes of a text")
        end = places[marks - 1]
        return ids[:end], reply["prompt_eval_count"] - (end + 1)

    def encode(self, text: str) -> list[int]:
        return self._ids_and_surplus(text)[0]

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        ids = self._ids_of(prompt if isinstance(prompt, str) else self._rendered(prompt))
        if len(ids) <= self.context:
            return ids
        return ids[:KEPT_AT_START] + ids[KEPT_AT_START - self.context :]

    def _ask_for_ids(self, text: str) -> list[int]:
        """Returns the ids of a text with the BOS token that Ollama adds, if it adds one."""
        ids, surplus = self._ids_and_surplus(text)
        adds_bos = surplus > 0 if surplus >= 0 and len(ids) + 2 < self.context else self._added_tokens > 0
        return [self.model.bos_id, *ids] if adds_bos else ids

    def _rendered(self, chat: Chat) -> str:
        reply = self._ask("/api/chat", **_chat_fields(chat), _debug_render_only=True, options={"num_predict": 1})
        if "_debug_info" not in reply:
            raise Lacking("this release of Ollama doesn't show the text that it makes of a chat")
        return str(reply["_debug_info"]["rendered_template"])

    def _text_for(self, ids: list[int], *, is_safe_start: bool = False) -> str | None:
        """Returns a text of which Ollama makes just these ids, or None if there is none.

        With `is_safe_start` it is not asked, since the ids start a sequence that it was asked about.
        """
        has_added_bos = self._added_tokens > 0 and ids[0] == self.model.bos_id
        own_ids = ids[1:] if has_added_bos else ids
        # SentencePiece puts a space of its own before the text, and after each special token.
        for text in dict.fromkeys([self.spell(own_ids), self._without_added_spaces(own_ids)]):
            if text and "\ufffd" not in text and (is_safe_start or self._ids_of(text) == ids):
                return text
        return None

    def _without_added_spaces(self, ids: list[int]) -> str:
        runs: list[list[int]] = [[]]
        for token in ids:
            runs[-1].append(token)
            if token in self.model.special_ids:
                runs.append([])
        return "".join(self.spell(run).removeprefix(" ") for run in runs)

    def steps(self, ids: list[int]) -> list[Step]:
        is_known = self.model.is_byte_level and self._text_for(ids) is not None
        steps: list[Step] = []
        for length in range(1, len(ids)):
            # Only white space and contractions are cut into words by what follows them.
            end = self.spell(ids[:length][-2:])
            top = self._top_after(ids[:length], is_safe_start=is_known and not re.search(r"\s$|'", end))
            steps.append((dict(top).get(ids[length]), top))
        return steps

    def _top_after(self, ids: list[int], *, is_safe_start: bool = False) -> list[tuple[int, float]]:
        """Returns the likeliest tokens after these ids. There are none if Ollama can't be given the ids."""
        text = self._text_for(ids, is_safe_start=is_safe_start)
        if text is None:
            return []
        for seed in range(1, MOST_DRAWS + 1):
            options = {**AT_RANDOM, "seed": seed}
            fields = {"logprobs": True, "top_logprobs": MOST_TOP_TOKENS, "options": options}
            reply = self._ask("/api/generate", prompt=text, raw=True, **fields)
            if reply["prompt_eval_count"] != len(ids):
                return []
            if reply.get("logprobs"):
                return self._top_tokens(reply["logprobs"][0])
        raise Lacking("this release of Ollama gives no logprobs")

    def _top_tokens(self, position: Mapping[str, Any]) -> list[tuple[int, float]]:
        known = self.model.ids_by_text
        entries = position.get("top_logprobs", ())
        return [(known[entry["token"]], entry["logprob"]) for entry in entries if entry["token"] in known]

    def answer(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        if "stop_strings" in settings:
            raise Lacking("Ollama doesn't say which tokens it generated for a stop string")
        options = {"temperature": 0, **translate(settings, GENERATION_NAMES, IDLE_WHEN_GREEDY, "Ollama")}
        if "repeat_penalty" in options:
            # As in transformers, the penalty is for all tokens so far.
            options["repeat_last_n"] = self.context
        fields = {"logprobs": True, "top_logprobs": MOST_TOP_TOKENS, "options": options}
        if prompt.chat is not None and self._makes_these_ids(prompt.chat, prompt.ids):
            reply = self._ask("/api/chat", **_chat_fields(prompt.chat), **fields)
            return self._generated_item(prompt.ids, reply, reply["message"]["content"])
        text = self._text_for(prompt.ids)
        if text is None:
            raise Lacking("Ollama takes only text, and makes the trainer's ids of none")
        reply = self._ask("/api/generate", prompt=text, raw=True, **fields)
        return self._generated_item(prompt.ids, reply, reply["response"])

    def _makes_these_ids(self, chat: Chat, ids: list[int]) -> bool:
        try:
            return self.tokenize(chat) == ids
        except Refusal:
            # The `tokens` check tells why.
            return False

    def _generated_item(self, prompt_ids: list[int], reply: Mapping[str, Any], text: str) -> Item:
        """Returns the answer's ids with their logprobs, or only its text if not every token can be told."""
        known = self.model.ids_by_text
        positions = reply.get("logprobs", [])
        if all(position["token"] in known for position in positions):
            ids = [known[position["token"]] for position in positions]
            steps = [(position["logprob"], self._top_tokens(position)) for position in positions]
            if reply["eval_count"] == len(ids) + 1 and reply.get("done_reason") == "stop":
                # It leaves out the token at which it stopped. That is the likeliest of those that would stop it.
                top = self._top_after(prompt_ids + ids)
                stops = [(token, logprob) for token, logprob in top if token in self._stop_ids]
                if stops:
                    token, logprob = stops[0]
                    ids.append(token)
                    steps.append((logprob, top))
            if reply["eval_count"] == len(ids):
                return {"ids": ids, **scored(steps)}
        return {"ids": self.encode(text), "text": text, "from_text": True}


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _chat_fields(chat: Chat) -> dict[str, Any]:
    """Returns a chat as Ollama takes it. Of a template's options it has only that for thinking."""
    messages, extras = chat_parts(chat)
    fields: dict[str, Any] = {"messages": messages}
    if "tools" in extras:
        fields["tools"] = extras["tools"]
    if "enable_thinking" in extras.get("chat_template_kwargs", {}):
        fields["think"] = extras["chat_template_kwargs"]["enable_thinking"]
    return fields
