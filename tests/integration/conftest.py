"""Real engines, real Docker and the real index. What is missing fails, but for a model that the hub withholds."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import docker
import pytest

import awkward
from lora_parity.core.cache import Cache
from lora_parity.core.errors import HubError
from lora_parity.core.events import LogListener
from lora_parity.core.resources import SPECS
from lora_parity.envs.runtimes.containers import LABEL
from lora_parity.models.fetch import Sources
from lora_parity.spec.locations import Location
from support import adapters


@pytest.fixture(scope="session")
def client():
    return docker.from_env(timeout=600)


@pytest.fixture(scope="session")
def specs(tmp_path_factory):
    """The ready specs with three of their cases, which keeps CI short. Beam search parts at the last two."""
    folder = shutil.copytree(SPECS, tmp_path_factory.mktemp("ready") / "specs")
    cases = folder / "ticket-router/cases.jsonl"
    lines = cases.read_text().splitlines()
    cases.write_text("\n".join([lines[0], lines[10], lines[11]]))
    # Starting engines takes most of CI's time, so each fault and each check is shown in one place.
    ladder = "checks: [tokens, base, adapter, greedy, generation%s]\nstress: none\n"
    for name, more in {"transformers-history.yaml": "", "vllm-beam-search.yaml": ", batch"}.items():
        (folder / name).write_text((folder / name).read_text() + ladder % more)
    adapters.saved_after_compile(folder / "compiled")
    adapters.with_dora(folder / "dora")
    return folder


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    """For the tests that need its own weights or tokenizer. All others use the embedded model."""
    sources = Sources(Cache(tmp_path_factory.mktemp("hub")), LogListener())
    try:
        sources.get(Location("HuggingFaceTB/SmolLM2-135M-Instruct", "this test"), "model").folder()
    except HubError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """It starts empty, unless LORA_PARITY_TEST_CACHE names one to keep."""
    if kept := os.environ.get("LORA_PARITY_TEST_CACHE"):
        yield Path(kept)
        return
    yield (folder := tmp_path_factory.mktemp("cache"))
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def with_peft(cache):
    return functools.partial(awkward.with_peft, env=os.environ | {"UV_CACHE_DIR": str(cache / "uv")})


@pytest.fixture(scope="session")
def made(tmp_path_factory, with_peft):
    """Small models, with adapters that peft saved for them."""
    with_peft(awkward.MAKER, folder := tmp_path_factory.mktemp("made"))
    return folder


@pytest.fixture(scope="session")
def job(tmp_path_factory, client, cache):
    """Runs a command on the CPU, and returns its JSON."""

    def images():
        return [tag for image in client.images.list("lora-parity") for tag in image.tags]

    def call(*arguments, runtime="venv"):
        out = tmp_path_factory.mktemp("out")
        command = [sys.executable, "-m", "lora_parity", *arguments, "--out", out, "--json"]
        done = subprocess.run(
            [*command, "--device", "cpu", "--runtime", runtime],
            env=os.environ | {"LORA_PARITY_CACHE": str(cache)},
            capture_output=True,
            text=True,
            check=False,
        )
        sys.stderr.write(done.stderr)
        done.check_returncode()
        found = json.loads(done.stdout) | {"stderr": done.stderr}
        keys = ("package", "from", "to", "change", "check", "adapter", "exact")
        steps = [tuple(boundary[key] for key in keys) for boundary in found["boundaries"]]
        causes = [boundary["cause"]["kind"] for boundary in found["boundaries"]]
        markdown = (out / "matrix.md").read_text("utf-8")
        return found | {"steps": steps, "causes": causes, "markdown": markdown, "out": out, "cache": cache}

    before = images()
    yield call
    left = client.containers.list(all=True, filters={"label": LABEL})
    for tag in images():
        if tag not in before:
            client.images.remove(tag)
    assert left == []
