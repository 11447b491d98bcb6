"""Replaces adapters in SGLang's offline engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from lora_parity_harness.engines.base import Refusal, SwapMethod, Swapper
from lora_parity_harness.variations import config_of, load_tensors


class SglangSwapper(Swapper):
    """Notes each adapter that it has loaded in `adapter_names`, under its own name."""

    methods = ("in_place", "reload", "from_tensors", "new_name")

    def __init__(self, engine: Any, adapter_names: dict[str, str]) -> None:
        self._engine = engine
        self._adapter_names = adapter_names

    def load(self, name: str, folder: str) -> None:
        self._note(name, self._engine.load_lora_adapter(name, folder))

    def replace(self, name: str, folder: str, method: SwapMethod) -> None:
        if method == "from_tensors":
            if not hasattr(self._engine, "load_lora_adapter_from_tensors"):
                raise Refusal("this release can't load an adapter from tensors")
            self.unload(name)
            tensors = load_tensors(folder)
            self._note(name, self._engine.load_lora_adapter_from_tensors(name, tensors, config_of(folder)))
            return
        if method == "reload":
            self.unload(name)
        self.load(name, folder)

    def _note(self, name: str, result: Any) -> None:
        if not result.success:
            raise Refusal(result.error_message)
        self._adapter_names[name] = name

    def unload(self, name: str) -> None:
        if self._adapter_names.pop(name, None):
            self._engine.unload_lora_adapter(name)

    def cache_block(self) -> int | None:
        info = self._engine.get_server_info()
        return 0 if info.get("disable_radix_cache") else info.get("page_size")

    @contextlib.contextmanager
    def without_cached_prefixes(self) -> Iterator[None]:
        self._engine.flush_cache()
        yield
