"""Replaces adapters in a server of vLLM or of SGLang, through its routes for that."""

from __future__ import annotations

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lora_parity_harness.engines.base import Lacking, Refusal, SwapMethod, Swapper
from lora_parity_harness.engines.client import Client
from lora_parity_harness.engines.http_api import Rejected

NO_ROUTE = "the server doesn't let adapters be loaded while it runs; vLLM needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
NO_KEY = "the server wants another key before it loads an adapter; from 1.0, SGLang wants its --admin-api-key"
NOT_LOADED = (
    "the server doesn't load a copy of the adapter from {folder}, which it must be able to read; "
    "set LORA_PARITY_CACHE to a folder that it can ({error})"
)


class ServerSwapper(Swapper):
    """Touches only the names that it is given. It empties no cache, since the server may have other users."""

    methods = ("in_place", "reload", "new_name")
    #: The routes for loading and unloading start with this.
    route_start: str

    def __init__(self, client: Client, load_fields: Callable[[str], Mapping[str, Any]] = lambda _: {}) -> None:
        self._client = client
        self._load_fields = load_fields

    def load(self, name: str, folder: str) -> None:
        try:
            self._load(name, folder)
        except PermissionError as error:
            raise Lacking(NO_KEY) from error
        except (Rejected, ConnectionError) as error:
            has_no_route = isinstance(error, Rejected) and error.status in (404, 405) and name not in str(error)
            raise Lacking(NO_ROUTE if has_no_route else NOT_LOADED.format(folder=folder, error=error)) from error
        self._client.note_loaded(name)

    def replace(self, name: str, folder: str, method: SwapMethod) -> None:
        if method == "reload":
            self.unload(name)
        # The field is vLLM's. SGLang has none for this, and ignores it.
        fields = {"load_inplace": True} if method == "in_place" else {}
        try:
            self._load(name, folder, **fields)
        except Rejected as error:
            raise Refusal(str(error)) from error

    def _load(self, name: str, folder: str, **fields: Any) -> None:
        body = {"lora_name": name, "lora_path": folder, **self._load_fields(folder), **fields}
        self._client.api.call(f"{self.route_start}load_lora_adapter", body, patient=False)

    def unload(self, name: str) -> None:
        # A server rejects a name that it doesn't have, and one that wants another key has loaded none.
        with contextlib.suppress(Rejected, PermissionError):
            self._client.api.call(f"{self.route_start}unload_lora_adapter", {"lora_name": name})

    @contextlib.contextmanager
    def without_cached_prefixes(self) -> Iterator[None]:
        self._client.further_fields = {"cache_salt": secrets.token_hex(16)}
        try:
            yield
        finally:
            self._client.further_fields = {}

    def _optional_reply(self, route: str) -> Any:
        """Returns what a route answers, or None if the server doesn't offer it."""
        with contextlib.suppress(Rejected, PermissionError, ConnectionError):
            return self._client.api.call(route, patient=False)
        return None


class VllmServerSwapper(ServerSwapper):
    """vLLM tells of its cache among its metrics."""

    route_start = "/v1/"

    def cache_block(self) -> int | None:
        line = re.search(r"^vllm:cache_config_info\{(.*)\}", str(self._optional_reply("/metrics")), re.MULTILINE)
        labels = dict(re.findall(r'(\w+)="([^"]*)"', line[1] if line else ""))
        if labels.get("enable_prefix_caching") == "False":
            return 0
        block_size = labels.get("block_size", "")
        return int(block_size) if block_size.isdigit() else None


class SglangServerSwapper(ServerSwapper):
    """SGLang tells of its cache on a route whose name has changed."""

    route_start = "/"

    def cache_block(self) -> int | None:
        info = self._optional_reply("/server_info") or self._optional_reply("/get_server_info")
        if not isinstance(info, dict):
            return None
        return 0 if info.get("disable_radix_cache") else info.get("page_size")
