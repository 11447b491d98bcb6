"""SGLang's OpenAI-compatible server."""

from __future__ import annotations

from typing import Any

from lora_parity_harness.engines import servers
from lora_parity_harness.engines.base import LoadedEngine
from lora_parity_harness.engines.releases import at_least
from lora_parity_harness.engines.sglang import adapter_error
from lora_parity_harness.engines.sglang_arguments import adapter_slots, arguments, given_at_start
from lora_parity_harness.protocol import Setup


def start(setup: Setup) -> LoadedEngine:
    return SglangServer(setup)


class SglangServer(servers.StartedServer):
    """Runs `sglang.launch_server`, with the arguments that the offline engine would get."""

    def __init__(self, setup: Setup) -> None:
        keywords = arguments(setup)
        del keywords["host"]
        api = servers.launch("sglang.launch_server", servers.flags(keywords))
        super().__init__(setup, api, given_at_start(setup), adapter_slots(keywords))
        self.fields_for_ids = {"return_token_ids": True} if at_least("sglang", "0.5.20") else {}

    def adapter_route(self, action: servers.AdapterAction) -> str:
        return f"/{action}_lora_adapter"

    def load_error(self, error: Exception) -> Exception:
        return adapter_error(str(error))

    def adapter_fields(self, folder: str | None) -> dict[str, Any]:
        """Returns the base model's name, with the adapter's in a field of its own."""
        name = super().adapter_fields(folder)["model"]
        if not folder:
            return {"model": self.model_name}
        return {"model": self.model_name, "lora_path": name}
