"""Real engines, real Docker and the real index. Nothing here is skipped: what is missing fails."""

import json
import os
import shutil
import subprocess
import sys

import docker
import pytest

from lora_parity.runtimes.containers import LABEL


@pytest.fixture(scope="session")
def client():
    return docker.from_env(timeout=600)


@pytest.fixture(scope="session")
def run(tmp_path_factory, client):
    """Runs a spec on the CPU through the command line, with a cache that starts empty, and returns its JSON."""
    cache = tmp_path_factory.mktemp("cache")

    def images():
        return [tag for image in client.images.list("lora-parity") for tag in image.tags]

    def call(spec, runtime):
        out = tmp_path_factory.mktemp("out")
        command = [sys.executable, "-m", "lora_parity", "run", spec, "--out", out, "--json"]
        done = subprocess.run(
            [*command, "--device", "cpu", "--runtime", runtime],
            env=os.environ | {"LORA_PARITY_CACHE": str(cache)},
            stdout=subprocess.PIPE,
            check=True,
        )
        return json.loads(done.stdout) | {"markdown": (out / "matrix.md").read_text("utf-8")}

    before = images()
    yield call
    shutil.rmtree(cache)
    left = client.containers.list(all=True, filters={"label": LABEL})
    for tag in images():
        if tag not in before:
            client.images.remove(tag)
    assert left == []
