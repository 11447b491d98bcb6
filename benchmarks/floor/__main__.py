"""Times a matrix from empty caches, beside its floor: floor [SPEC]

The floor is what any way of getting these answers has to do, one step after another:
- uv installs each lock into a venv, with one cache, so that each wheel is fetched and unpacked once;
- vLLM's CPU kernels are fetched and compiled, for each release;
- a bare script starts each engine, and asks it what the checks asked.
It has no resolving, no judging, no search for causes and no reports. Both sides find the model in the hub's cache.
"""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

from lora_parity import api
from lora_parity.api.text import terminal_report
from lora_parity.core.cache import Cache
from lora_parity.core.events import LogListener
from lora_parity.core.files import remove
from lora_parity.core.resources import HARNESS, KERNEL_BUILDER, SPECS
from lora_parity.envs.index import Index
from lora_parity.envs.uv import Uv
from lora_parity.models.fetch import Sources
from lora_parity.runner.cpu_kernels import head_sizes
from lora_parity.runner.local import usable_cores
from lora_parity.runner.measurer import Measurer
from lora_parity.runner.process import LocalProcess
from lora_parity.runner.programs import VARIABLES
from lora_parity_harness.protocol import MOST_THREADS, post

BARE_SCRIPT = Path(__file__).with_name("bare.py")


@contextlib.contextmanager
def noting_requests():
    """Yields each run's setup and the requests that its checks make, once the block has run them."""
    setups, requests = {}, defaultdict(list)
    inside = threading.local()
    measure_cell, ask = Measurer._measure_cell, LocalProcess.ask

    def measuring(*arguments):
        inside.checks = True
        try:
            return measure_cell(*arguments)
        finally:
            inside.checks = False

    def asking(process, request, *arguments):
        run = process._run
        if getattr(inside, "checks", False):
            setups[run] = process._setup
            adapter = request.adapter and str(run.adapters[request.adapter].folder())
            requests[run].append(dataclasses.replace(request, adapter=adapter))
        return ask(process, request, *arguments)

    with mock.patch.object(Measurer, "_measure_cell", measuring), mock.patch.object(LocalProcess, "ask", asking):
        yield setups, requests


def floor(folder, setups, requests):
    """Returns the seconds of each part of the floor."""
    parts = Counter()
    cache = Cache(folder / "cache")

    @contextlib.contextmanager
    def part(name):
        began = time.monotonic()
        yield
        parts[name] += time.monotonic() - began

    for number, (run, setup) in enumerate(setups.items()):
        place = folder / str(number)
        python = place / "venv/bin/python"
        with part("installing"):
            Uv(cache).call("venv", "--no-project", "--python", run.lock.target.python, place / "venv")
            Uv(cache).install(run.lock.pins, run.lock.target, "--python", python)
        variables = VARIABLES | run.env | {"HOME": str(place), "BARE_FOLDER": str(place), "CUDA_VISIBLE_DEVICES": "-1"}
        variables |= {"PYTHONPATH": str(HARNESS.parent), "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
        variables["OMP_NUM_THREADS"] = str(min(MOST_THREADS, usable_cores()))
        kernels = None
        if run.needs_kernels:
            kernels = str(place / "kernels.so")
            with part("vLLM's CPU kernels"):
                Index(cache).download_sdist("vllm", run.lock.pins["vllm"], place / "vllm.tar.gz")
                sizes = map(str, head_sizes(Path(setup.model)))
                compiling = [python, "-m", KERNEL_BUILDER, place / "vllm.tar.gz", kernels, *sizes]
                subprocess.run(compiling, env=variables, check=True, capture_output=True)

        post(place / "setup.json", dataclasses.replace(setup, kernels=kernels))
        for position, request in enumerate(requests[run]):
            post(place / f"request-{position:04}.json", request)
        with part("starting the engines"):
            run_bare_script(python, variables, place)
        asking = float((place / "asking-seconds").read_text())
        parts.update({"starting the engines": -asking, "their answers": asking})
    return parts


def run_bare_script(python, variables, place):
    with (place / "log").open("w") as log:
        script = subprocess.Popen([python, BARE_SCRIPT], env=variables, stdout=log, stderr=log, start_new_session=True)
    script.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(script.pid, signal.SIGKILL)
    if script.returncode:
        sys.exit((place / "log").read_text()[-3000:])


def main(spec_path, folder):
    os.environ["LORA_PARITY_CACHE"] = str(folder / "tool")
    os.environ.pop("UV_CACHE_DIR", None)
    spec = api.load_spec(spec_path, device="cpu", runtime="venv")
    Sources(Cache(folder / "sources"), LogListener()).get(spec.subject.model, "model").folder()

    began = time.monotonic()
    with noting_requests() as (setups, requests):
        matrix = api.run(spec, folder / "results")
    own = time.monotonic() - began
    print(terminal_report(matrix), flush=True)
    began = time.monotonic()
    api.run(spec, folder / "results")
    print(f"lora-parity: {own:.0f} s, and {time.monotonic() - began:.1f} s for a rerun", flush=True)

    # The floor needs only the adapters that the tool has made, and the disk may not hold the wheels twice.
    for name in ("uv", "venvs"):
        remove(folder / "tool" / name)
    parts = floor(folder / "floor", setups, requests)
    total = sum(parts.values())
    print(f"the floor: {total:.0f} s; " + ", ".join(f"{name} {seconds:.0f} s" for name, seconds in parts.items()))
    print(f"lora-parity takes {own / total:.2f} times the floor")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else SPECS / "default.yaml", Path(scratch))
