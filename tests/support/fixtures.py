"""Fixtures for the tests that need no network."""

import dataclasses
import json
import os
import sys
import textwrap

import numpy as np
import pytest
from hypothesis import settings
from safetensors.numpy import save_file

from lora_parity.cli import main
from lora_parity.core.cache import Cache
from lora_parity.envs import index
from lora_parity.envs.quirks import Quirks
from lora_parity.envs.runtimes.base import Launch
from lora_parity.runner import programs
from lora_parity.spec.load import load_spec
from lora_parity.workflows.run import run
from support.index import serving

REFERENCE = "reference: {engine: hf, packages: {torch: 2.5.0, transformers: 5.0.0, peft: 0.5.0}}\n"

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def index_server():
    with serving() as server:
        yield server


def with_pythons_own_bytecode(*arguments, **keywords):
    """Otherwise each of the many tiny environments would compile the standard library again."""
    launch = Launch(*arguments, **keywords)
    del launch.env["PYTHONPYCACHEPREFIX"]
    return launch


@pytest.fixture(autouse=True)
def cache(tmp_path, tmp_path_factory, monkeypatch, index_server):
    """Every test has its own cache, and reaches nothing but the test index."""
    monkeypatch.setenv("LORA_PARITY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "uv"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", index_server.url)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # uv knows the address of PyTorch's index by itself. The test index declines to be a proxy for it.
    monkeypatch.setenv("HTTPS_PROXY", index_server.url.removesuffix("/simple"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-docker.sock")
    monkeypatch.setattr(index, "PAUSES", (0, 0))
    monkeypatch.setattr(programs, "Launch", with_pythons_own_bytecode)
    return Cache.default()


class Project:
    """A folder with a model, cases and adapters, in which to write a spec."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "model").mkdir(parents=True)
        (folder / "model/config.json").write_text("{}")
        (folder / "model/tokenizer.json").write_text("{}")
        (folder / "cases.jsonl").write_text('{"prompt": "first"}\n{"prompt": "the second"}\n')
        self.adapter("good")

    def adapter(self, name, **config):
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "adapter_config.json").write_text(json.dumps(config))
        weights = {f"base_model.model.q_proj.lora_{part}.weight": np.ones((1, 1), np.float32) for part in "AB"}
        save_file(weights, self.folder / name / "adapter_model.safetensors")

    def spec(self, text):
        """The text starts on line 3."""
        path = self.folder / "matrix.yaml"
        path.write_text("model: ./model\ncases: cases.jsonl\n" + textwrap.dedent(text).lstrip("\n"), "utf-8")
        return path


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "my project")


@pytest.fixture
def run_spec(project, tmp_path, monkeypatch):
    # The fake engine has no kernels to compile and nothing to shim.
    applying = Quirks.applying

    def plain(*arguments):
        return [dataclasses.replace(rule, shims=(), kernels=False) for rule in applying(*arguments)]

    monkeypatch.setattr(Quirks, "applying", plain)
    return lambda text, reference=REFERENCE: run(load_spec(project.spec(reference + text)), tmp_path / "out")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def call(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["lora-parity", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return call
