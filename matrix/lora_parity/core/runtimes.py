"""The table of runtimes."""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class RuntimeType:
    #: As `module:Class`, which must be an `envs.runtimes.base.Runtime`. It is imported only when it is needed.
    implementation: str
    #: What messages call it, and the system from which its environments take programs such as g++.
    title: str
    system: str
    #: The key under which it notes a program that it has started, for `end_leftover`.
    started_key: str
    #: Whether it holds a copy of each layer beside the unpacked wheels.
    copies_layers: bool = False

    def load(self) -> Any:
        return pkgutil.resolve_name(self.implementation)


#: `runtime: auto` takes the first that works. The last must work anywhere.
RUNTIMES = {
    "docker": RuntimeType(
        "lora_parity.envs.runtimes.docker:DockerRuntime", "Docker", "the base image", "container", copies_layers=True
    ),
    "venv": RuntimeType("lora_parity.envs.runtimes.venv:VenvRuntime", "venvs", "this machine", "session"),
}
