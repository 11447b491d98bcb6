"""vLLM's OpenAI-compatible server."""

from __future__ import annotations

import os
from typing import Any

from lora_parity_harness.engines import servers
from lora_parity_harness.engines.base import LoadedEngine, Refusal, RoutedPrompt
from lora_parity_harness.engines.generation import IDLE_WITHOUT_SAMPLING, translate, uses_beams
from lora_parity_harness.engines.http_api import Api
from lora_parity_harness.engines.releases import at_least, require
from lora_parity_harness.engines.spec_settings import numbered_names
from lora_parity_harness.engines.vllm_arguments import arguments, expert_layout
from lora_parity_harness.protocol import Item, Setup
from lora_parity_harness.requests import Prompt

BEAM_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "n", "length_penalty": "length_penalty"}


def start(setup: Setup) -> LoadedEngine:
    return VllmServer(setup)


class VllmServer(servers.StartedServer):
    """Runs vLLM's server, with the arguments that the offline engine would get."""

    tool_choice = "none"

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        keywords = arguments(setup)
        given_at_start = {} if at_least("vllm", "0.6.2") else numbered_names(setup.adapters)
        if given_at_start:
            keywords["lora_modules"] = [f"{name}={folder}" for folder, name in given_at_start.items()]
        os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if at_least("vllm", "0.5.4"):
            keywords["return_tokens_as_token_ids"] = True
        super().__init__(setup, _launch(keywords), given_at_start, keywords.get("max_loras", 0))
        self.fields_for_ids = {"return_token_ids": True} if at_least("vllm", "0.10.2") else {}

    def adapter_route(self, action: servers.AdapterAction) -> str:
        return f"/v1/{action}_lora_adapter"

    def load_fields(self, folder: str) -> dict[str, bool]:
        return expert_layout(self.setup, folder)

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
        return {"ids": self.new_ids(choice)}


def _launch(keywords: dict[str, Any]) -> Api:
    """Starts the server through the entry point that this release has."""
    negatable = ["enable_prefix_caching"] if at_least("vllm", "0.6.5") else []
    if not at_least("vllm", "0.7.3"):
        return servers.launch("vllm.entrypoints.openai.api_server", servers.flags(keywords, negatable))
    options = dict(keywords)
    model = options.pop("model")
    return servers.launch("vllm.entrypoints.cli.main", ["serve", model, *servers.flags(options, negatable)])
