"""`check` in a venv that was made by hand."""

import sys

from integration.tool import ON_THE_CPU
from support import environments


def test_check_finds_the_fault_in_a_users_venv_and_leaves_it_as_it_was(tool, made, tmp_path):
    venv = tmp_path / "serve"
    tool.uv("venv", "--python", sys.executable, venv)
    tool.uv("pip", "install", "--python", venv, "vllm==0.31.0")
    before = environments.snapshot(venv)
    adapter, model = made / "llama/adapters/alpha_pattern", made / "llama/model"
    matrix = tool.json("check", adapter, "--model", model, "--python", venv / "bin/python", *ON_THE_CPU, cwd=tmp_path)
    cell = matrix["cells"][1]
    assert (cell["label"], cell["cause"]["fields"]["features"]) == ("vllm 0.31.0", ["alpha_pattern"])
    assert environments.snapshot(venv) == before
