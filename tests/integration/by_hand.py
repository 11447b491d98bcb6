"""Starts a server's command as a user would, in an environment that the tool has built."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import requests

from integration.tool import ROOT
from lora_parity.core.cache import Cache
from lora_parity.core.events import LogListener
from lora_parity.envs.runtimes.ledger import environment_key, home_of
from lora_parity.runner import open_executor
from lora_parity.runner.planner import make_plan
from lora_parity.runner.programs import VARIABLES
from lora_parity.runner.setups import prepare
from lora_parity.spec.load import load_spec

START_SECONDS = 600
#: For each server, the words of its program, the module that those run, and the flags that it needs on a CPU.
SERVERS = {
    "vllm": (
        ["vllm"],
        "vllm.entrypoints.cli.main",
        "--enforce-eager --max-model-len=1024 --max-num-seqs=16 --max-num-batched-tokens=1024",
    ),
    "sglang": (
        ["python3", "-m", "sglang.launch_server"],
        "sglang.launch_server",
        "--device=cpu --attention-backend=torch_native --lora-backend=torch_native --sampling-backend=pytorch "
        "--grammar-backend=none --disable-cuda-graph --disable-overlap-schedule "
        "--mem-fraction-static=0.8 --max-total-tokens=4096",
    ),
}


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until_healthy(server, address):
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(requests.ConnectionError):
            if requests.get(f"{address}/health", timeout=START_SECONDS).ok:
                return
        time.sleep(0.5)
    pytest.fail(f"The server did not start. Its exit code is {server.returncode}.")


def _variables_for_cpu(tool, spec_path, package, version):
    """Returns the variables with which the spec's run of that release can start on a CPU."""
    spec = load_spec(spec_path, device="cpu", runtime="venv")
    cache = Cache(tool.cache)
    with open_executor(spec.file, cache, LogListener()) as executor:
        plan = make_plan(spec, cache, executor, LogListener())
        run = next(run for run in plan.runs if run.lock.pins.get(package) == version)
        setup = prepare(plan, run, run.lock, Path(os.devnull), LogListener())
    bytecode = home_of(cache, environment_key(plan.runtime, run.lock)) / "bytecode"
    shims = {"SHIMS": " ".join(setup.shims), "KERNELS": setup.kernels or ""}
    return VARIABLES | run.env | shims | {"PYTHONPYCACHEPREFIX": str(bytecode), "PYTHONPATH": str(ROOT / "harness")}


@contextlib.contextmanager
def started(tool, spec_path, release, command, folder, variables=None):
    """Yields the address of the server that `command` starts in `folder`. The spec has a run of that `release`."""
    package, version = release.split("==")
    program, module, cpu_flags = SERVERS[package]
    assert command[: len(program)] == program
    env = _variables_for_cpu(tool, spec_path, package, version) | (variables or {})
    installed = next(tool.cache.glob(f"venvs/*/lib/*/site-packages/{package}-{version}.dist-info"))
    python = installed.parents[3] / "bin/python"
    port = _free_port()
    words = [python, Path(__file__).with_name("on_the_cpu.py"), module, *command[len(program) :]]
    words += [*cpu_flags.split(), "--dtype=float32", "--host=127.0.0.1", f"--port={port}"]

    with tempfile.TemporaryDirectory() as home:
        env |= {"HOME": home, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
        # torch's own store would listen on every interface.
        env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{home}/store"
        with subprocess.Popen(words, cwd=folder, env=env, start_new_session=True) as server:
            try:
                _wait_until_healthy(server, f"http://127.0.0.1:{port}")
                yield f"http://127.0.0.1:{port}/v1"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)
