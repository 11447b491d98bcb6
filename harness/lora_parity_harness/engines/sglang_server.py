"""SGLang's OpenAI-compatible server."""

from __future__ import annotations

import secrets
from typing import Any

from lora_parity_harness.engines import servers
from lora_parity_harness.engines.base import LoadedEngine, Swapper
from lora_parity_harness.engines.client import sglang_fields
from lora_parity_harness.engines.releases import at_least
from lora_parity_harness.engines.server_swaps import SglangServerSwapper
from lora_parity_harness.engines.sglang import adapter_error
from lora_parity_harness.engines.sglang_arguments import (
    LOADS_LATER,
    adapter_slots,
    arguments,
    arguments_beside_a_command,
    flags_for_settings,
    given_at_start,
    require_usual_cache,
    server_flags,
)
from lora_parity_harness.protocol import Setup


def start(setup: Setup) -> LoadedEngine:
    return SglangServer(setup)


class SglangServer(servers.StartedServer):
    """Runs SGLang's server: with the user's command, or else with the arguments that the offline engine would get."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        if setup.server_flags is None:
            keywords = {**arguments(setup), "served_model_name": servers.MODEL_NAME}
            del keywords["host"]
            names = given_at_start(setup)
            slots = adapter_slots(keywords)
        else:
            keywords = {"model_path": setup.model, **arguments_beside_a_command(setup)}
            names = {}
            has_lora = bool({"--enable-lora", "--lora-paths"}.intersection(setup.server_flags))
            slots = int(has_lora and at_least("sglang", LOADS_LATER))
        key = ""
        if slots and at_least("sglang", "1"):
            # Only with this key does it load adapters while it runs. No answer depends on it.
            key = keywords["admin_api_key"] = secrets.token_hex(16)
        api = servers.launch("sglang.launch_server", [*(setup.server_flags or ()), *server_flags(keywords)], key)
        super().__init__(setup, api, names, slots)
        self.calls["flags"] = flags_for_settings(setup)
        self.fields_for_ids = {"return_token_ids": True} if at_least("sglang", "0.5.20") else {}

    def adapter_route(self, action: servers.AdapterAction) -> str:
        return f"/{action}_lora_adapter"

    def swapper(self) -> Swapper:
        if not self.loads_later:
            return super().swapper()
        require_usual_cache(self.setup)
        return SglangServerSwapper(self)

    def load_error(self, error: Exception) -> Exception:
        return adapter_error(str(error))

    def adapter_fields(self, folder: str | None) -> dict[str, Any]:
        """Returns the name that the user's requests give, or else the base model's with the adapter's beside it."""
        name = super().adapter_fields(folder)["model"]
        if not folder or name == self.served_names.get(folder):
            return sglang_fields(name)
        return {"model": self.model_name, "lora_path": name}
