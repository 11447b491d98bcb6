"""Times `check` in an environment that exists, beside the server's own start and a bare peft script: check.py PYTHON

PYTHON must have a vLLM before 0.32.0, and its bytecode, as pip leaves it. Nothing else should use the machine.
"""

import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import requests

from lora_parity import api
from lora_parity.core.resources import HARNESS, SPECS
from lora_parity.runner.programs import VARIABLES

MODEL = SPECS / "embedded/model"
ADAPTER = SPECS / "embedded/adapter"
#: It starts vLLM's own command on a CPU.
STARTER = Path(__file__).resolve().parents[1] / "tests/integration/on_the_cpu.py"
CPU_FLAGS = "--dtype=float32 --enforce-eager --max-model-len=1024 --max-num-seqs=16 --max-num-batched-tokens=1024"
PEFT_SCRIPT = """
import sys, peft, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]), sys.argv[2])
with torch.no_grad():
    for number in range(6):
        model(**tokenizer(f"Ticket {number}: my parcel is late.", return_tensors="pt")).logits.log_softmax(-1)
"""


def seconds(*command, **more):
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True, **more)
    return time.monotonic() - began


def received_megabytes():
    by_interface = psutil.net_io_counters(pernic=True)
    return sum(counters.bytes_recv for name, counters in by_interface.items() if name != "lo") / 1e6


def server_start(python, cell, cache, home):
    """The seconds until the plain command answers, with only the shims that it can't start without."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = VARIABLES | cell.setup["variables"] | {"HOME": str(home), "PATH": os.environ["PATH"]}
    variables["SHIMS"] = " ".join(shim for shim in cell.shims if shim != "vllm_inspect_here")
    variables["KERNELS"] = str(next(cache.glob("kernels/*.so")))
    variables["PYTHONPATH"] = str(HARNESS.parent)
    command = [python, STARTER, "vllm.entrypoints.cli.main", "serve", MODEL, "--enable-lora", "--lora-modules"]
    command += [f"adapter={ADAPTER}", "--host=127.0.0.1", f"--port={port}", *CPU_FLAGS.split()]
    began = time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=variables, start_new_session=True, **quiet) as server:
        try:
            while server.poll() is None:
                try:
                    requests.get(f"http://127.0.0.1:{port}/health", timeout=60)
                    return time.monotonic() - began
                except requests.ConnectionError:
                    time.sleep(0.1)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    sys.exit("The server did not start.")


def peft_script(python, cache, bytecode):
    (overlay,) = cache.glob("venvs/*")
    variables = os.environ | {"PYTHONPATH": str(overlay), "PYTHONPYCACHEPREFIX": str(bytecode)}
    return seconds(python, "-c", PEFT_SCRIPT, MODEL, ADAPTER, env=variables)


def main(python, folder):
    def check(name, cache, *flags, **config):
        """Returns its seconds and the megabytes that it fetched. Each has another adapter, so no record is cached."""
        adapter = shutil.copytree(ADAPTER, folder / f"{name}-adapter", dirs_exist_ok=True)
        file = adapter / "adapter_config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"peft_version": "0.22.0", "revision": name} | config)
        )
        measuring = ["--python", python, "--out", folder / name, "--device=cpu"]
        command = [sys.executable, "-m", "lora_parity", "check", adapter, "--model", MODEL, *(flags or measuring)]
        variables = os.environ | {"LORA_PARITY_CACHE": str(cache), "UV_CACHE_DIR": str(cache / "uv")}
        before = received_megabytes()
        return seconds(*command, env=variables), received_megabytes() - before

    first, cache = folder / "first-cache", folder / "cache"
    times = {"cold, and compiling vLLM's CPU kernels": check("compiling", first)}
    shutil.copytree(first / "kernels", cache / "kernels")
    times["cold, with those kernels at hand"] = check("cold", cache)
    times["warm, where it agrees"] = check("agrees", cache)
    times["warm, where it differs, with the remedy"] = check("differs", cache, alpha_pattern={"v_proj": 64})
    quick = statistics.median(check("quick", cache, "--quick")[0] for _ in range(5))

    # The first of each two fills the bytecode and vLLM's own caches, as a user's are.
    cell = api.read_results(folder / "cold").cells[1]
    server = min(server_start(python, cell, cache, folder / "home") for _ in range(2))
    peft = min(peft_script(python, cache, folder / "bytecode") for _ in range(2))
    print(f"the server's own start, {server:.1f} s, and the bare peft script, {peft:.1f} s: {server + peft:.1f} s")
    for name, (own, megabytes) in times.items():
        print(f"check, {name}: {own:.1f} s, {own / (server + peft):.2f} times that; {megabytes:.0f} MB fetched")
    print(f"check --quick: {quick:.2f} s, the median of 5")


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as scratch:
        main(os.path.abspath(sys.argv[1]), Path(scratch))
