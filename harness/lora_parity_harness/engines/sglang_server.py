"""SGLang's OpenAI-compatible server."""

from __future__ import annotations

from typing import Any

from lora_parity_harness.engines import servers
from lora_parity_harness.engines.base import at_least
from lora_parity_harness.engines.sglang import arguments, given_at_start, refusal, slots
from lora_parity_harness.protocol import Setup


class SglangServer(servers.StartedServer):
    def __init__(self, setup: Setup) -> None:
        chosen = arguments(setup)
        del chosen["host"]
        api = servers.launch("sglang.launch_server", servers.flags(chosen))
        super().__init__(setup, api, given_at_start(setup), slots(chosen))
        self.with_ids = {"return_token_ids": True} if at_least("sglang", "0.5.20") else {}

    def route(self, action: str) -> str:
        return f"/{action}_lora_adapter"

    def refusal(self, error: Exception) -> Exception:
        return refusal(str(error))

    def target(self, folder: str | None) -> dict[str, Any]:
        name = super().target(folder)["model"]
        return {"model": self.model, **({"lora_path": name} if folder else {})}


start = SglangServer
