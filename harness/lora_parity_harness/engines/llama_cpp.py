"""llama.cpp's `llama-server`. It is started anew for each adapter, as a user would start it."""

from __future__ import annotations

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lora_parity_harness.conversion import converted
from lora_parity_harness.engines.base import Failure, Lacking, LoadedEngine, Refusal
from lora_parity_harness.engines.chats import chat_parts, openai_messages
from lora_parity_harness.engines.generation import IDLE_WHEN_GREEDY, translate
from lora_parity_harness.engines.gguf_contents import GgufModel
from lora_parity_harness.engines.gguf_conversion import file_in, note_refusal, run_or_note_refusal
from lora_parity_harness.engines.gguf_server import GgufServer, Step, failed_assertion, scratch_folder, thread_count
from lora_parity_harness.engines.http_api import Rejected
from lora_parity_harness.engines.loopback import HOST, api_when_ready, free_port
from lora_parity_harness.engines.recording import scored
from lora_parity_harness.protocol import CONVERTED_GGUF, TOP_TOKENS, Conversion, Item, Setup
from lora_parity_harness.requests import Chat, Prompt, TextOrChat

GENERATION_NAMES = {"max_new_tokens": "max_tokens", "stop_strings": "stop", "repetition_penalty": "repeat_penalty"}
#: The names that transformers has for the server's defaults.
DEFAULT_NAMES = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
DEFAULT_NAMES["repeat_penalty"] = "repetition_penalty"
#: With this added to its logit, a token is sure to be chosen. The logprob that is reported stays the model's own.
FORCING_BIAS = 1000
#: The server holds probabilities in float32, and so can't tell a logprob below this.
LOWEST_LOGPROB = -80
_OVERRIDDEN_STOP = re.compile(r"tokenizer\.ggml\.eo[stm]_token_id=int:(\d+)")
_ERROR_LINE = re.compile(r"^.*?\b((?:error|failed)\b.*)$", re.MULTILINE | re.IGNORECASE)


def start(setup: Setup) -> LoadedEngine:
    return LlamaServer(setup)


def quantize(conversion: Conversion) -> None:
    """Quantises a converted model with `llama-quantize`."""
    program = shutil.which("llama-quantize", path=os.environ["LORA_PARITY_PROGRAMS"])
    output = Path(conversion.target, CONVERTED_GGUF)
    if program is None:
        note_refusal(output, "there is no llama-quantize beside llama-server")
        return
    quantization = conversion.settings["quantization"].upper()
    command = [program, str(file_in(conversion.source)), str(output), quantization]
    run_or_note_refusal(command, output, f"llama-quantize refuses {quantization}")


class LlamaServer(GgufServer):
    """Runs the server with the flags in the setup, and the model's GGUF file."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, "llama.cpp")
        self._model_file = file_in(converted(setup, setup.model))
        self._scratch = scratch_folder()
        self._flags = self._flags_for(setup)
        self._process: subprocess.Popen[bytes] | None = None
        self._start(None)
        self.model = GgufModel(self._model_file)
        self._defaults = self._call("/props")["default_generation_settings"]
        self.context = self._defaults["n_ctx"]

    def _flags_for(self, setup: Setup) -> list[str]:
        """Returns the setup's flags, after those that suit this machine. If a flag comes twice, the last counts."""
        flags = ["--n-gpu-layers", "999" if setup.device == "cuda" else "0"]
        if threads := thread_count():
            flags += ["--threads", threads]
        if setup.dtype == "float32":
            flags += ["--cache-type-k", "f32", "--cache-type-v", "f32"]
            # Flash attention rounds to float16. In older builds it is a switch, and off by default.
            if "[on|off|auto]" in _usage():
                flags += ["--flash-attn", "off"]
        flags += setup.server_flags or ()
        if setup.chat_template is not None:
            template = self._scratch / "template.jinja"
            template.write_text(setup.chat_template, "utf-8")
            flags += ["--chat-template-file", str(template)]
        return flags

    def _start(self, folder: str | None) -> None:
        """Ends the server that runs, and starts one with this adapter. Raises Refusal if that doesn't come up."""
        adapter_flags = []
        if folder is not None:
            adapter_flags = self._adapter_flags(file_in(converted(self.setup, folder)))
        if self._process:
            self._process.kill()
            self._process.wait()
        port = free_port()
        files = ["--model", str(self._model_file), *adapter_flags]
        command = ["llama-server", *files, *self._flags, "--host", HOST, "--port", str(port)]
        # It logs several lines for each token that is scored, so only its start is copied into the run's log.
        log = self._scratch / "server.log"
        with log.open("wb") as output:
            self._process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT)
        api = api_when_ready(self._process, port, "/health")
        text = log.read_text("utf-8", "replace")
        print(text, file=sys.stderr)
        if api is None:
            code = self._process.returncode
            self._process = None
            errors = _ERROR_LINE.findall(text)
            if code < 0 or not errors:
                raise Failure(
                    f"llama-server ended with the code {code}: {failed_assertion(text) or text.strip()[-300:]}"
                )
            raise Refusal(f"llama-server doesn't start: {errors[0]}")
        self._api = api
        self.adapter = folder

    def _adapter_flags(self, file: Path) -> list[str]:
        # The server would take a comma or a colon in the path for the end of it.
        link = self._scratch / "adapter.gguf"
        link.unlink(missing_ok=True)
        link.symlink_to(file)
        scale = self.setup.adapter_scale
        if scale == 1:
            return ["--lora", str(link)]
        if "FNAME:SCALE" in _usage():
            return ["--lora-scaled", f"{link}:{scale}"]
        return ["--lora-scaled", str(link), str(scale)]

    def use_adapter(self, folder: str | None) -> None:
        if folder != self.adapter or self._process is None:
            self._start(folder)

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        if self._process is None:
            self._start(None)
        try:
            return self._api.call(route, body, patient=False)
        except Rejected as error:
            raise Refusal(f"the server refuses the request: {error}") from error
        except ConnectionError as error:
            if "Failed to parse input" in str(error):
                raise Lacking("the server returns no answer that has a broken character") from error
            if "HTTP 500" in str(error):
                raise Refusal(f"the server refuses the request: {error}") from error
            raise

    def server_facts(self) -> dict[str, Any]:
        words = " ".join(self._flags)
        cache_types = dict.fromkeys("kv", "f16") | dict(re.findall(r"--cache-type-([kv]) (\w+)", words))
        parameters = self._defaults.get("params", {})
        return {
            "cache_types": sorted(set(cache_types.values())),
            "adds_bos": self.tokenize("a")[0] != self.encode("a")[0],
            "stop_ids": sorted(self.model.stop_ids | set(map(int, _OVERRIDDEN_STOP.findall(words)))),
            "defaults": {name: round(parameters[key], 4) for key, name in DEFAULT_NAMES.items() if key in parameters},
        }

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        text = prompt if isinstance(prompt, str) else self._call("/apply-template", _chat_fields(prompt))["prompt"]
        return list(self._call("/tokenize", {"content": text, "add_special": True})["tokens"])

    def encode(self, text: str) -> list[int]:
        return list(self._call("/tokenize", {"content": text, "add_special": False})["tokens"])

    def decode(self, ids: list[int]) -> str:
        words = [token for token in ids if token not in self.model.special_ids and token < len(self.model)]
        return str(self._call("/detokenize", {"tokens": words})["content"])

    def steps(self, ids: list[int]) -> list[Step]:
        return [self._step(ids[:length], ids[length]) for length in range(1, len(ids))]

    def _step(self, prefix: list[int], token: int) -> Step:
        """Has the server generate this token. For a part of a character it reports nothing, so another is taken."""
        forced = token if self.model.is_whole(token) else next(iter(self.model.ids_by_text.values()))
        body = {"prompt": prefix, "logit_bias": [[forced, FORCING_BIAS]], "n_predict": 1, "n_probs": TOP_TOKENS}
        reply = self._call("/completion", {**body, "temperature": 0, "id_slot": 0, "stop": []})
        for position in reply.get("completion_probabilities", ()):
            top = _top_tokens(position)
            logprob = dict([*top, (position["id"], _logprob(position))]).get(token)
            return None if logprob is None or logprob < LOWEST_LOGPROB else logprob, top
        return None, ()

    def answer(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        fields = {"temperature": 0, **translate(settings, GENERATION_NAMES, IDLE_WHEN_GREEDY, "llama.cpp")}
        if "repeat_penalty" in fields:
            # As in transformers, the penalty is for all tokens so far.
            fields["repeat_last_n"] = self.context
        if prompt.chat is not None and (item := self._chat_answer(prompt.chat, prompt.ids, fields)):
            return item
        body = {"prompt": prompt.ids, "n_probs": TOP_TOKENS, "return_tokens": True, **fields}
        reply = self._call("/completion", body)
        positions = reply.get("completion_probabilities", [])
        if [position["id"] for position in positions] != reply["tokens"]:
            return {"ids": reply["tokens"]}
        return _generated_item(positions)

    def _chat_answer(self, chat: Chat, ids: list[int], fields: Mapping[str, Any]) -> Item | None:
        """Returns the chat route's answer, if that makes these ids of the chat and names each new token."""
        try:
            if self.tokenize(chat) != ids:
                return None
            body = {**_chat_fields(chat), "logprobs": True, "top_logprobs": TOP_TOKENS, **fields}
            reply = self._call("/v1/chat/completions", body)
        except Refusal:
            # The `tokens` check tells why.
            return None
        positions = (reply["choices"][0].get("logprobs") or {}).get("content") or []
        if len(positions) != reply["usage"]["completion_tokens"]:
            return None
        return _generated_item(positions)


def _usage() -> str:
    """Returns the server's help, which tells how this build spells a flag."""
    return subprocess.run(["llama-server", "--help"], capture_output=True, text=True, errors="replace").stdout


def _chat_fields(chat: Chat) -> dict[str, Any]:
    messages, extras = chat_parts(chat)
    return {"messages": openai_messages(messages), **extras}


def _logprob(entry: Mapping[str, Any]) -> float:
    """Returns an entry's logprob. The server writes NaN as null."""
    return math.nan if entry["logprob"] is None else float(entry["logprob"])


def _top_tokens(position: Mapping[str, Any]) -> list[tuple[int, float]]:
    return [(entry["id"], _logprob(entry)) for entry in position["top_logprobs"]]


def _generated_item(positions: Sequence[Mapping[str, Any]]) -> Item:
    ids = [position["id"] for position in positions]
    return {"ids": ids, **scored((_logprob(position), _top_tokens(position)) for position in positions)}
