"""A server that is already running, with images."""

from __future__ import annotations

from lora_parity_harness.engines.base import LoadedEngine
from lora_parity_harness.engines.openai import RunningServer
from lora_parity_harness.images.client import ImageClient
from lora_parity_harness.protocol import Setup


def start(setup: Setup) -> LoadedEngine:
    return RunningServerWithImages(setup)


class RunningServerWithImages(ImageClient, RunningServer):
    """Asks the server as for text."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.is_sglang = self.needs_base_in_name
