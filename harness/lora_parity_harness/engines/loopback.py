"""Finds a server a place on loopback, and waits until it answers there."""

from __future__ import annotations

import socket
import subprocess
import time

from lora_parity_harness.engines.http_api import Api

HOST = "127.0.0.1"
#: The pause between two tries grows from the first of these to the second.
FIRST_PAUSE = 0.02
LONGEST_PAUSE = 0.5


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


def api_when_ready(process: subprocess.Popen[bytes], port: int, route: str, key: str = "") -> Api | None:
    """Returns the routes of a server once `route` answers, or None if its process ends first."""
    api = Api(f"http://{HOST}:{port}", key)
    pause = FIRST_PAUSE
    while process.poll() is None:
        try:
            api.call(route, patient=False)
            return api
        except ConnectionError:
            time.sleep(pause)
            pause = min(1.5 * pause, LONGEST_PAUSE)
    return None
