"""Starts an engine's OpenAI-compatible server on loopback, where it is then asked like any other."""

from __future__ import annotations

import itertools
import subprocess
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lora_parity_harness.engines.base import Lacking, ServingEngine
from lora_parity_harness.engines.client import Client, base_names, listed_models
from lora_parity_harness.engines.command_line import flags
from lora_parity_harness.engines.http_api import Api, Rejected
from lora_parity_harness.engines.loopback import HOST, api_when_ready, free_port
from lora_parity_harness.protocol import Setup

MODEL_NAME = "base"

AdapterAction = Literal["load", "unload"]


def launch(module: str, arguments: Sequence[str], key: str = "") -> Api:
    """Runs a server's module, and returns once it answers. It is in the harness's process group, so it ends with it."""
    port = free_port()
    address_flags = flags({"host": HOST, "port": port})
    command = [sys.executable, "-m", "lora_parity_harness.shimmed", module, *arguments, *address_flags]
    process = subprocess.Popen(command)
    api = api_when_ready(process, port, "/health", key)
    if api is None:
        # Leaving like this has the orchestrator read the reason from the server's output.
        sys.exit(_failing_exit_code(process.returncode))
    return api


def _failing_exit_code(return_code: int) -> int:
    """Returns the code that tells how a server ended. It is never 0, and a signal is written as shells do."""
    if return_code < 0:
        return 128 - return_code
    return return_code or 1


class StartedServer(Client, ServingEngine):
    """A server that the harness has started, and so may give adapters to and put under load.

    `given_at_start` has the name of each adapter's folder, in the releases that can't load one later. Under a command
    of the user's, an adapter is asked for by the name in `served_names`, and only other folders are loaded.
    """

    most_at_once = 256

    def __init__(self, setup: Setup, api: Api, given_at_start: Mapping[str, str], slots: int) -> None:
        model_name = MODEL_NAME if setup.server_flags is None else base_names(listed_models(api))[0]
        super().__init__(setup, api, model_name, {**given_at_start, **setup.served_names})
        self.loads_later = bool(slots) and not given_at_start
        self.slots = slots if self.loads_later else 0
        self.served_names = setup.served_names
        self.adapter_numbers = itertools.count(1)
        #: The folders that were loaded while it ran, and so can be unloaded.
        self._loaded_later: set[str] = set()

    @abstractmethod
    def adapter_route(self, action: AdapterAction) -> str:
        """Returns the route that loads or unloads an adapter."""

    @abstractmethod
    def load_error(self, error: Exception) -> Exception:
        """Returns the exception to raise when the server is healthy and has not loaded an adapter."""

    def load_fields(self, folder: str) -> Mapping[str, Any]:
        """Returns what the server must be told to load an adapter, beside its name and path."""
        return {}

    def adapter_fields(self, folder: str | None) -> dict[str, Any]:
        if folder is not None and folder not in self.adapter_names:
            self._load(folder, f"lora-parity-{next(self.adapter_numbers)}")
        return super().adapter_fields(folder)

    def _load(self, folder: str, name: str) -> None:
        if not self.loads_later:
            raise Lacking("this server can't load an adapter while it runs")
        try:
            body = {"lora_name": name, "lora_path": folder, **self.load_fields(folder)}
            self.api.call(self.adapter_route("load"), body, patient=False)
        except PermissionError as error:
            raise Lacking("this server wants a key before it loads an adapter while it runs") from error
        except (Rejected, ConnectionError) as error:
            # A bad adapter can be answered with a server error, so the server's health tells the two apart.
            self.api.call("/health")
            raise self.load_error(error) from error
        self.adapter_names[folder] = name
        self._loaded_later.add(folder)

    def unload(self, folder: str) -> None:
        """Unloads an adapter. One that the user's command gave the server stays, under its name."""
        if folder not in self._loaded_later:
            return
        self._loaded_later.remove(folder)
        self.api.call(self.adapter_route("unload"), {"lora_name": self.adapter_names.pop(folder)})
        if folder in self.served_names:
            self.adapter_names[folder] = self.served_names[folder]

    def replace(self, old: str, new: str) -> None:
        name = self.adapter_names[old]
        self.unload(old)
        self._load(new, name)
