"""The hardware and system that the harness's probe reports."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from lora_parity.cache import Cache
from lora_parity.resources import HARNESS

#: The glibc releases that uv has a platform name for.
UV_GLIBCS = (17, 28, *range(31, 41))


@dataclass(frozen=True)
class Machine:
    system: str
    arch: str
    glibc: str | None
    python: str
    cpu: str
    cpu_features: list[str]
    compiler: bool
    gpus: list[dict[str, Any]]

    @property
    def platform(self) -> str | None:
        if self.glibc is None or self.arch not in ("x86_64", "aarch64"):
            return None
        minor = int(self.glibc.split(".")[1])
        return f"{self.arch}-manylinux_2_{max((known for known in UV_GLIBCS if known <= minor), default=17)}"

    def hardware(self, device: str) -> dict[str, Any]:
        processor = {"arch": self.arch, "cpu": self.cpu, "cpu_features": self.cpu_features}
        return processor | ({"gpus": self.gpus} if device == "cuda" else {})


def host_machine(cache: Cache) -> Machine:
    with cache.scratch() as folder:
        output = folder / "machine.json"
        subprocess.run([sys.executable, "-I", os.fspath(HARNESS / "probe.py"), output], check=True)
        return Machine(**json.loads(output.read_text("utf-8")))
