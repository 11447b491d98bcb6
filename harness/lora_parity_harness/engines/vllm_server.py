"""vLLM's OpenAI-compatible server."""

from __future__ import annotations

import os
from typing import Any

from lora_parity_harness.engines import servers
from lora_parity_harness.engines.base import IDLE_SETTINGS, Refusal, at_least, require, translate
from lora_parity_harness.engines.vllm import arguments, expert_layout
from lora_parity_harness.protocol import Item, Setup

BEAM_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "n", "length_penalty": "length_penalty"}


class VllmServer(servers.StartedServer):
    tool_choice = "none"

    def __init__(self, setup: Setup) -> None:
        self.setup, chosen = setup, arguments(setup)
        early = setup.adapters if not at_least("vllm", "0.6.2") else []
        fixed = {folder: f"adapter-{number}" for number, folder in enumerate(early, 1)}
        if fixed:
            chosen["lora_modules"] = [f"{name}={folder}" for folder, name in fixed.items()]
        os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        if at_least("vllm", "0.5.4"):
            chosen["return_tokens_as_token_ids"] = True
        negatable = ["enable_prefix_caching"] if at_least("vllm", "0.6.5") else []
        if at_least("vllm", "0.7.3"):
            command = ["serve", chosen.pop("model"), *servers.flags(chosen, negatable)]
            api = servers.launch("vllm.entrypoints.cli.main", command)
        else:
            api = servers.launch("vllm.entrypoints.openai.api_server", servers.flags(chosen, negatable))
        super().__init__(setup, api, fixed, chosen.get("max_loras", 0))
        self.with_ids = {"return_token_ids": True} if at_least("vllm", "0.10.2") else {}

    def route(self, action: str) -> str:
        return f"/v1/{action}_lora_adapter"

    def about(self, folder: str) -> dict[str, bool]:
        return expert_layout(self.setup, folder)

    def refusal(self, error: Exception) -> Exception:
        return MemoryError(error) if "memory" in str(error).lower() else Refusal(f"vLLM refuses the adapter: {error}")

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) == 1:
            return super().generate(ids, settings)
        require("vllm", "0.10.2", "getting the ids of a beam from the server")
        named = translate(settings, BEAM_NAMES, IDLE_SETTINGS, "vLLM's beam search")
        return {"ids": self.new_ids(self.complete((ids, self.adapter), temperature=0, use_beam_search=True, **named))}


start = VllmServer
