"""SGLang's server, with images."""

from __future__ import annotations

from lora_parity_harness.engines.base import LoadedEngine
from lora_parity_harness.engines.sglang_server import SglangServer
from lora_parity_harness.images.client import ImageClient
from lora_parity_harness.protocol import Setup


def start(setup: Setup) -> LoadedEngine:
    return SglangServerWithImages(setup)


class SglangServerWithImages(ImageClient, SglangServer):
    """Starts the server as for text."""

    is_sglang = True
