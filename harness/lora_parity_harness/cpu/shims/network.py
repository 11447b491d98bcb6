"""This shim keeps old releases of vLLM on the loopback address. It is needed on a GPU too."""

from __future__ import annotations

import importlib


def vllm_loopback(_kernels: str | None) -> None:
    """Replaces vLLM's `get_ip` where it is defined, and in the engine's module, which has imported it by name."""
    for name in ("vllm.utils", "vllm.engine.llm_engine"):
        module = importlib.import_module(name)
        vars(module)["get_ip"] = lambda: "127.0.0.1"
