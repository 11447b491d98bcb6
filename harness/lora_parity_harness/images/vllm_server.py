"""vLLM's server, with images."""

from __future__ import annotations

from lora_parity_harness.engines.base import LoadedEngine
from lora_parity_harness.engines.vllm_server import VllmServer
from lora_parity_harness.images.client import ImageClient
from lora_parity_harness.protocol import Setup


def start(setup: Setup) -> LoadedEngine:
    return VllmServerWithImages(setup)


class VllmServerWithImages(ImageClient, VllmServer):
    """Starts the server as for text."""
