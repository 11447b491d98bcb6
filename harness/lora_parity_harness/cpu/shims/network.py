"""Keeps old releases on loopback, on a GPU too."""

from __future__ import annotations

import importlib


def vllm_loopback(_kernels: str | None) -> None:
    """Its engine has imported the function by name."""
    for module in ("vllm.utils", "vllm.engine.llm_engine"):
        vars(importlib.import_module(module))["get_ip"] = lambda: "127.0.0.1"
