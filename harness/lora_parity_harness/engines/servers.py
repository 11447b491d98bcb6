"""An engine's own OpenAI-compatible server, started on loopback and asked like any other."""

from __future__ import annotations

import itertools
import json
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from lora_parity_harness.engines.base import Lacking
from lora_parity_harness.engines.openai import Api, Client, Rejected
from lora_parity_harness.protocol import Setup

HOST = "127.0.0.1"
MODEL_NAME = "base"


def flags(arguments: Mapping[str, Any], negatable: Sequence[str] = ()) -> list[str]:
    """False is the default of a switch, unless it is `negatable`."""
    found = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            found += [f"--{flag}"] if value else [f"--no-{flag}"] * (name in negatable)
        elif isinstance(value, list):
            found += [f"--{flag}", *map(str, value)]
        else:
            found += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return found


def launch(module: str, arguments: Sequence[str]) -> Api:
    """Returns when it answers. It is in the harness's process group, and so ends with it."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    where = flags({"host": HOST, "port": port, "served_model_name": MODEL_NAME})
    process = subprocess.Popen([sys.executable, "-m", "lora_parity_harness.shimmed", module, *arguments, *where])
    api = Api(f"http://{HOST}:{port}")
    while (code := process.poll()) is None:
        try:
            api.call("/health", patient=False)
            return api
        except ConnectionError:
            time.sleep(0.5)
    # Leaving like this has the orchestrator read the reason from the server's output.
    sys.exit(code if code > 0 else 128 - code if code else 1)


class StartedServer(Client):
    """`fixed` are the adapters that it was given at the start, in releases that can't load one later."""

    most_at_once = 256
    caches_prefixes = False

    def __init__(self, setup: Setup, api: Api, fixed: Mapping[str, str], slots: int) -> None:
        super().__init__(setup, api, MODEL_NAME, fixed)
        self.fixed = bool(fixed)
        self.slots = 0 if fixed else slots
        self.numbers = itertools.count(1)

    def route(self, action: str) -> str:
        """Where to `load` and `unload` an adapter."""
        raise NotImplementedError

    def refusal(self, error: Exception) -> Exception:
        raise NotImplementedError

    def about(self, folder: str) -> Mapping[str, Any]:
        """What else it must be told to load an adapter."""
        return {}

    def target(self, folder: str | None) -> dict[str, Any]:
        if folder is not None and folder not in self.names:
            self._load(folder, f"adapter-{next(self.numbers)}")
        return super().target(folder)

    def _load(self, folder: str, name: str) -> None:
        if self.fixed:
            raise Lacking("this release can't load an adapter while it runs")
        try:
            body = {"lora_name": name, "lora_path": folder, **self.about(folder)}
            self.api.call(self.route("load"), body, patient=False)
        except (Rejected, ConnectionError) as error:
            # A bad adapter can be answered with a server error, so the server's health tells the two apart.
            self.api.call("/health")
            raise self.refusal(error) from error
        self.names[folder] = name

    def forget(self) -> None:
        pass

    def unload(self, folder: str) -> None:
        self.api.call(self.route("unload"), {"lora_name": self.names.pop(folder)})

    def replace(self, old: str, new: str) -> None:
        name = self.names[old]
        self.unload(old)
        self._load(new, name)
