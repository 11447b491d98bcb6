"""Replaces adapters in vLLM's offline engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from lora_parity_harness.engines.base import Refusal, SwapMethod, Swapper
from lora_parity_harness.engines.releases import at_least
from lora_parity_harness.engines.vllm_arguments import expert_layout
from lora_parity_harness.protocol import Setup


class VllmSwapper(Swapper):
    """Keeps each adapter's `LoRARequest` in `lora_requests`, under its name, and takes new ids from `numbers`."""

    methods = ("in_place", "reload", "new_id", "new_name", "same_id")

    def __init__(self, setup: Setup, llm: Any, lora_requests: dict[str, Any], numbers: Iterator[int]) -> None:
        self._setup = setup
        self._llm = llm
        self._lora_requests = lora_requests
        self._numbers = numbers

    def load(self, name: str, folder: str) -> None:
        self._add(name, next(self._numbers), folder)

    def replace(self, name: str, folder: str, method: SwapMethod) -> None:
        from vllm.lora.request import LoRARequest

        number = self._lora_requests[name].lora_int_id
        if method == "in_place":
            if not hasattr(LoRARequest, "load_inplace"):
                raise Refusal("this release has no load_inplace")
            self._add(name, number, folder, load_inplace=True)
        elif method == "same_id":
            self._add(name, number, folder)
        else:
            self.unload(name)
            self._add(name, number if method == "reload" else next(self._numbers), folder)

    def _add(self, name: str, number: int, folder: str, **keywords: bool) -> None:
        from vllm.lora.request import LoRARequest

        request = LoRARequest(name, number, folder, **expert_layout(self._setup, folder), **keywords)
        self._llm.llm_engine.add_lora(request)
        self._lora_requests[name] = request

    def unload(self, name: str) -> None:
        if name in self._lora_requests:
            self._llm.llm_engine.remove_lora(self._lora_requests.pop(name).lora_int_id)

    def cache_block(self) -> int:
        config = cache_config(self._llm)
        return int(config.block_size) if getattr(config, "enable_prefix_caching", False) else 0

    @contextlib.contextmanager
    def without_cached_prefixes(self) -> Iterator[None]:
        if self.cache_block() and at_least("vllm", "0.7"):
            self._llm.reset_prefix_cache()
        yield

    def forget_images(self) -> bool:
        reset = getattr(self._llm.llm_engine, "reset_encoder_cache", None)
        if reset:
            reset()
        return bool(reset)


def cache_config(llm: Any) -> Any:
    """Returns the settings of an engine's cache, wherever its release keeps them."""
    engine = llm.llm_engine
    return getattr(engine, "cache_config", None) or engine.vllm_config.cache_config
