"""The engines' own servers: those that the tool starts, and one that is running already."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

import awkward

MODEL = "model: ./embedded/model"
START_SECONDS = 600


def test_a_servers_wrong_template_and_own_codes_second_bos_differ_at_tokens_alone(job, specs):
    (specs / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Where is my charger?"}]}')
    (specs / "wrong.jinja").write_text("{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}{% endfor %}")
    doubled = "plain = Mine.tokenize\nMine.tokenize = lambda self, prompt: [1, *plain(self, prompt)]\n"
    (specs / "bos_twice.py").write_text((specs / "own_engine.py").read_text() + doubled)
    (specs / "others.yaml").write_text(f"""
{MODEL}
adapters: {{router: ./embedded/adapter}}
cases: chat.jsonl
generation: {{max_new_tokens: 2}}
checks: [tokens, base, adapter, greedy]
stress: none
reference:
  engine: hf
  packages: &stack {{torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}}
  settings: {{attention: eager}}
matrix:
  - {{engine: vllm-server, packages: {{vllm: 0.31.0}}, options: {{vllm-server: {{chat_template: ./wrong.jinja}}}}}}
  - {{engine: ./bos_twice.py, packages: *stack}}
""")
    _, *cells = job("run", specs / "others.yaml")["cells"]
    assert [cell["cause"]["kind"] for cell in cells] == ["template", "bos_doubled"]
    for cell in cells:
        assert [check["status"] for check in cell["checks"].values()] == ["differs", "agree", "agree", "agree"]


@pytest.fixture(scope="module")
def sglang_server(job, made):
    server = awkward.ENGINES["sglang"] | {"engine": "sglang-server"}
    return job("run", awkward.write_spec(made / "llama/model", ["rslora"], [server]), runtime="docker")


def test_sglangs_server_runs_in_docker_and_ignores_rslora(sglang_server):
    assert awkward.outcomes(sglang_server["cells"])["rslora"][1] == ("differs", "scaling_ignored")
    assert sglang_server["cells"][1]["checks"]["adapter"]["modules"]["wrong"] == ["q_proj", "v_proj"]


@pytest.mark.extra
def test_a_servers_repro_shows_the_fault(tool, sglang_server, made, tmp_path):
    tool.call("repro", sglang_server["out"], "--out", tmp_path / "repro")
    assert tool.run_repro(tmp_path / "repro", MODEL=made / "llama/model") == (1, "The fault shows.")
    assert (tmp_path / "repro/candidate.json").exists()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until_listening(server, port):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    pytest.fail(f"vLLM's server did not start. Its exit code is {server.returncode}.")


@pytest.fixture
def running_server(vllm_repro, made, tmp_path):
    """The address of `vllm serve` 0.31.0 with two adapters. A repro folder has all that it takes to run on a CPU."""
    folder, port, adapters = vllm_repro["folder"], free_port(), made / "llama/adapters"
    script = shutil.copy(Path(__file__).with_name("serve_vllm.py"), folder)
    programs = folder / ".candidate/bin"
    command = [programs / "python", script, "serve", made / "llama/model", "--served-model-name=base"]
    command += ["--host=127.0.0.1", f"--port={port}", "--api-key=secret", "--dtype=float32", "--enforce-eager"]
    command += ["--max-model-len=1024", "--max-num-seqs=16", "--max-num-batched-tokens=1024", "--enable-lora"]
    command += ["--lora-modules", f"plain={adapters / 'plain'}", f"router-v2={adapters / 'alpha_pattern'}"]
    env = vllm_repro["variables"] | {"HOME": str(tmp_path), "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    env |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as server:
        try:
            wait_until_listening(server, port)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_a_running_server_is_asked_with_its_key_and_its_names_for_the_adapters(
    job, tool, made, running_server, monkeypatch
):
    monkeypatch.setitem(tool.env, "SERVER_KEY", "secret")
    entry = {
        "engine": "openai",
        "url": running_server,
        "api_key_variable": "SERVER_KEY",
        "served_as": {"alpha_pattern": "router-v2"},
        "dtype": "float32",
    }
    cells = job("run", awkward.write_spec(made / "llama/model", ["plain", "alpha_pattern"], [entry]))["cells"]
    plain, patterned = cells[2:]
    assert [check["status"] for check in plain["checks"].values()] == ["agree"] * 4
    assert (patterned["failed_checks"][0], patterned["cause"]["code"]) == ("adapter", "scaling_ignored")
    assert patterned["cause"]["fields"]["features"] == ["alpha_pattern"]
