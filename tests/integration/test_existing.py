"""`check` in a venv that was made by hand, and a server in Docker with its repro."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

import awkward
from support import environments

pytestmark = pytest.mark.extra


@pytest.fixture
def env(cache, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(cache / "uv"))
    path = f"{Path(find_uv_bin()).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"LORA_PARITY_CACHE": str(cache), "PATH": path}


def test_check_finds_the_fault_in_a_users_venv_and_leaves_it_as_it_was(made, tmp_path, env):
    python = environments.venv(tmp_path / "serve", "vllm==0.31.0")
    before = environments.snapshot(tmp_path / "serve")
    command = ["check", made / "llama/adapters/alpha_pattern", "--model", made / "llama/model", "--python", python]
    flags = ["--device=cpu", "--runtime=venv", "--json"]
    found = json.loads(
        subprocess.check_output([sys.executable, "-m", "lora_parity", *command, *flags], cwd=tmp_path, env=env)
    )
    cell = found["cells"][1]
    assert (cell["label"], cell["cause"]["fields"]["features"]) == ("vllm 0.31.0", ["alpha_pattern"])
    assert environments.snapshot(tmp_path / "serve") == before


def test_a_server_runs_in_docker_and_its_repro_shows_the_fault(job, made, tmp_path, env):
    server = awkward.ENGINES["sglang"] | {"engine": "sglang-server"}
    found = job("run", awkward.write_spec(made / "llama/model", ["rslora"], [server]), runtime="docker")
    assert awkward.outcomes(found["cells"])["rslora"][1] == ("differs", "scaling_ignored")
    assert found["cells"][1]["checks"]["adapter"]["modules"]["wrong"] == ["q_proj", "v_proj"]
    subprocess.run(
        [sys.executable, "-m", "lora_parity", "repro", found["out"], "--out", tmp_path / "repro"], env=env, check=True
    )
    env |= {"MODEL": str(made / "llama/model")}
    done = subprocess.run(["sh", tmp_path / "repro/run.sh"], env=env, stdout=subprocess.PIPE, text=True, check=False)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "The fault shows.")
    assert (tmp_path / "repro/candidate.json").exists()
