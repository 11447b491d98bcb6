"""`check --serve` in a venv and in an image that were made by hand."""

import shutil
import sys

import pytest

from integration.tool import ON_THE_CPU
from support import environments

SCRIPT = """#!/bin/bash
export VLLM_API_KEY=first-key-of-mine
vllm serve {model} \\
  --enable-lora --lora-modules router=./adapter \\
  --tensor-parallel-size 2 --host 0.0.0.0 --port 8000 --api-key second-key-of-mine
"""


def test_a_users_script_is_judged_and_mended_in_their_venv_which_stays_as_it_was(tool, made, tmp_path):
    venv = tmp_path / "serve"
    tool.uv("venv", "--python", sys.executable, venv)
    tool.uv("pip", "install", "--python", venv, "vllm==0.31.0")
    before = environments.snapshot(venv)
    model = made / "llama/model"
    shutil.copytree(made / "llama/adapters/alpha_pattern", tmp_path / "adapter")
    (tmp_path / "serve.sh").write_text(SCRIPT.format(model=model))
    arguments = ["--model", model, "--serve=@serve.sh", "--python", venv, "--out=out", *ON_THE_CPU]
    matrix = tool.json("check", "adapter", *arguments, cwd=tmp_path)

    cell, remedy = matrix["cells"][1], matrix["remedy"]
    assert (cell["label"], cell["cause"]["fields"]["features"]) == ("vllm-server 0.31.0", ["alpha_pattern"])
    reference = matrix["cells"][0]
    assert (reference["axes"]["environment"], reference["packages"]["torch"]) == (str(venv / "bin/python"), "2.13.0")
    assert cell["not_measured"] == ["--tensor-parallel-size 2"]
    assert (remedy["proved"], remedy["repairs"][0], remedy["served_as"]) == (True, "alpha_pattern", "router")
    assert "router=out/repaired" in remedy["command"]
    assert environments.snapshot(venv) == before
    written = [file for file in [*(tmp_path / "out").rglob("*"), *tool.cache.glob("logs/*")] if file.is_file()]
    assert [file for file in written if b"key-of-mine" in file.read_bytes()] == []


@pytest.mark.extra
def test_a_compose_file_is_judged_in_its_own_image(tool, client, made, tmp_path):
    """It takes 10 GB more. tests/containers has images without a real engine."""
    context = tmp_path / "context"
    tool.uv("pip", "install", "--python", sys.executable, "--target", context / "packages", "vllm==0.31.0")
    base = tool.json("base-image")["image"]
    copy = "COPY packages /opt/venv/lib/python3.11/site-packages"
    steps = [f"FROM {base}", "RUN python3 -m venv --without-pip /opt/venv", copy, 'ENTRYPOINT ["vllm", "serve"]']
    (context / "Dockerfile").write_text("\n".join(steps))
    image, _ = client.images.build(path=str(context), tag="my-server:1", rm=True)
    (tmp_path / "compose.yaml").write_text(f"""
services:
  llm:
    image: my-server:1
    entrypoint: [vllm, serve]
    command: /model --enable-lora --lora-modules router=/adapters/plain
    volumes: ["{made}/llama/model:/model", "{made}/llama/adapters:/adapters"]
""")
    try:
        arguments = ["--model", made / "llama/model", "--serve=@compose.yaml", *ON_THE_CPU]
        cell = tool.json("check", made / "llama/adapters/plain", *arguments, cwd=tmp_path)["cells"][1]
    finally:
        client.images.remove(image.id, force=True)
    assert (cell["status"], cell["axes"]["environment"], cell["not_measured"]) == ("agree", "my-server:1", [])
