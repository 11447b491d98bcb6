"""Where releases and commits come from."""

from __future__ import annotations

from lora_parity.cache import Cache
from lora_parity.environments.index import Index
from lora_parity.environments.wheels import Wheels
from lora_parity.errors import InputError
from lora_parity.events import Listener
from lora_parity.spec.load import Spec


class Supply:
    def __init__(
        self,
        spec: Spec,
        cache: Cache,
        listener: Listener,
        *,
        refresh: bool = False,
        wheel_urls: dict[str, str] | None = None,
    ) -> None:
        if refresh and cache.offline:
            raise InputError("--refresh asks the network again, so it can't go with --offline.")
        self.cache = cache
        self.refresh = refresh
        entries = [side.entry for side in filter(None, [spec.reference, *spec.matrix])]
        # One for each CUDA only has other builds of the same releases.
        others = [
            url
            for given in (spec.file.indexes, *(entry.indexes for entry in entries))
            for url in given
            if "{cuda}" not in url
        ]
        self.index = Index(cache, refresh=refresh, others=list(dict.fromkeys(others)))
        self.wheels = Wheels(cache, listener, templates=wheel_urls, refresh=refresh)
