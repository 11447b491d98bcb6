"""vLLM's OpenAI-compatible server."""

from __future__ import annotations

import os
import re
from typing import Any

from lora_parity_harness.engines import servers
from lora_parity_harness.engines.base import LoadedEngine, Refusal, RoutedPrompt, Swapper
from lora_parity_harness.engines.generation import IDLE_WITHOUT_SAMPLING, translate, uses_beams
from lora_parity_harness.engines.http_api import Api
from lora_parity_harness.engines.releases import at_least, require
from lora_parity_harness.engines.server_swaps import VllmServerSwapper
from lora_parity_harness.engines.spec_settings import numbered_names
from lora_parity_harness.engines.vllm_arguments import (
    arguments,
    arguments_beside_a_command,
    expert_layout,
    flags_for_settings,
    server_flags,
)
from lora_parity_harness.protocol import Item, Setup
from lora_parity_harness.requests import Prompt

OLD_MODULE = "vllm.entrypoints.openai.api_server"
DATA_PARALLEL = re.compile(r"-dp\b|--data[-_]parallel")
BEAM_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "n", "length_penalty": "length_penalty"}


def start(setup: Setup) -> LoadedEngine:
    return VllmServer(setup)


class VllmServer(servers.StartedServer):
    """Runs vLLM's server: with the user's command, or else with the arguments that the offline engine would get."""

    tool_choice = "none"

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        loads_later = at_least("vllm", "0.6.2")
        given_at_start: dict[str, str] = {}
        if setup.server_flags is None:
            keywords = {**arguments(setup), "served_model_name": servers.MODEL_NAME}
            slots = keywords.get("max_loras", 0)
            if setup.adapters and not loads_later:
                given_at_start = numbered_names(setup.adapters)
                keywords["lora_modules"] = [f"{name}={folder}" for folder, name in given_at_start.items()]
        else:
            keywords = arguments_beside_a_command(setup)
            # With data parallelism it has several API servers, and refuses to load adapters later.
            loads_later = loads_later and not any(DATA_PARALLEL.match(word) for word in setup.server_flags)
            slots = int(loads_later and "--enable-lora" in setup.server_flags)
        # Neither of these changes an answer. They let the harness load parts of an adapter, and read tokens as ids.
        if loads_later:
            os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if at_least("vllm", "0.5.4"):
            keywords["return_tokens_as_token_ids"] = True
        super().__init__(setup, _launch(setup, keywords), given_at_start, slots)
        self.fields_for_ids = {"return_token_ids": True} if at_least("vllm", "0.10.2") else {}
        self.calls["flags"] = flags_for_settings(setup)

    def adapter_route(self, action: servers.AdapterAction) -> str:
        return f"/v1/{action}_lora_adapter"

    def load_fields(self, folder: str) -> dict[str, bool]:
        return expert_layout(self.setup, folder)

    def swapper(self) -> Swapper:
        return VllmServerSwapper(self, self.load_fields) if self.loads_later else super().swapper()

    def load_error(self, error: Exception) -> Exception:
        if "memory" in str(error).lower():
            return MemoryError(error)
        return Refusal(f"vLLM refuses the adapter: {error}")

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        if not uses_beams(settings):
            return super().generate(prompt, settings)
        require("vllm", "0.10.2", "getting the ids of a beam from the server")
        translated = translate(settings, BEAM_NAMES, IDLE_WITHOUT_SAMPLING, "vLLM's beam search")
        choice = self.complete(RoutedPrompt(prompt, self.adapter), temperature=0, use_beam_search=True, **translated)
        return {"ids": self.choices.new_ids(choice)}


def _launch(setup: Setup, keywords: dict[str, Any]) -> Api:
    """Starts the server through the entry point that the user's command names, or else the one of this release."""
    options = dict(keywords)
    model = options.pop("model", setup.model)
    words = [*(setup.server_flags or ()), *server_flags(options)]
    if setup.server_module == OLD_MODULE or not at_least("vllm", "0.7.3"):
        return servers.launch(OLD_MODULE, ["--model", model, *words])
    return servers.launch("vllm.entrypoints.cli.main", ["serve", model, *words])
