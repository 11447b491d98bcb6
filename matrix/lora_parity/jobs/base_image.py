"""Makes the local base image."""

from __future__ import annotations

from lora_parity.cache import Cache
from lora_parity.events import Listener, Silent
from lora_parity.runtimes.base_image import make_base_image


def base_image(*, again: bool = False, listener: Listener | None = None) -> str:
    """Returns the image's name. One that exists is kept, unless `again`."""
    return make_base_image(Cache.default(), listener or Silent(), again=again)
