"""Real Docker with a fake engine. Each test reaches the daemon through a relay, which it may cut."""

import contextlib
import os
import socket
import tempfile
import threading
from pathlib import Path

import docker
import pytest

from lora_parity.envs.runtimes.ledger import sweep
from support.fixtures import cache, command, index_server, project, run_spec  # noqa: F401

DAEMON = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")


class Relay:
    def __init__(self, path):
        self.cut = False
        self.server = socket.socket(socket.AF_UNIX)
        self.server.bind(str(path))
        self.server.listen()
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self.server.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(DAEMON.removeprefix("unix://"))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, target):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and not self.cut:
                target.sendall(data)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def client():
    """Images are slow to build, so a file's tests share them. A test that interrupts a build must come first."""
    with contextlib.closing(docker.DockerClient(DAEMON)) as found:
        before = found.images.list("lora-parity")
        yield found
        for image in found.images.list("lora-parity"):
            if image not in before:
                found.images.remove(image.tags[0])


@pytest.fixture(autouse=True)
def relay(cache, client, monkeypatch):  # noqa: F811
    with tempfile.TemporaryDirectory() as folder:
        found = Relay(Path(folder, "docker.sock"))
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
        yield found
        found.cut = False
        sweep(cache)
        found.server.close()
