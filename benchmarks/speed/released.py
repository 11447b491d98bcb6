"""This checkout beside the released commit: the default matrix from empty caches, a large rerun and a large report."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from tabulate import tabulate
from uv import find_uv_bin

from lora_parity.core.cache import Cache
from lora_parity.core.resources import SPECS
from lora_parity.envs.runtimes.ledger import entries

ROOT = Path(__file__).resolve().parents[2]
RELEASED = "38df880"
REPEATS = 3
PARTS = ("matrix", "rerun", "report")
#: These run in a tree's own benchmarks folder, since its fake engine and its cells fit only its own code.
RERUN = """
import pathlib, sys, scaling, support.index
with support.index.serving() as index:
    print(scaling.measure(pathlib.Path(sys.argv[1]), index.url, 320, 4)[2])
"""
LARGE_FOLDER = """
import pathlib, sys, report
results = report.Results.read(report.ROOT / "results/lora-features")
copies = range(1, 2 + report.CELLS // sum(not cell.reference for cell in results.values.cells))
report.write_folder(pathlib.Path(sys.argv[1]), *report.enlarged(results, copies))
"""


@dataclass(frozen=True)
class Tree:
    root: Path
    python: Path

    def script(self, code, argument):
        return subprocess.check_output([self.python, "-c", code, argument], cwd=self.root / "benchmarks", text=True)

    def seconds(self, *arguments, **variables):
        began, command = time.monotonic(), [self.python, "-m", "lora_parity", *arguments]
        subprocess.run(command, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - began


def released_tree(folder):
    root, venv = folder / RELEASED, folder / "venv"
    root.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASED], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=root, check=True)
    subprocess.run([find_uv_bin(), "venv", "--quiet", "--python", sys.executable, venv], check=True)
    subprocess.run([find_uv_bin(), "pip", "install", "--quiet", "--python", venv, "-e", f"{root}[dev]"], check=True)
    return Tree(root, venv / "bin/python")


def in_turns(trees, folder, measure):
    """Each tree's median. They take turns, since a shared machine's speed drifts."""
    rounds = [[measure(tree, Path(tempfile.mkdtemp(dir=folder), "own")) for tree in trees] for _ in range(REPEATS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def busy_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system


def default_matrix(tree, folder):
    """The seconds, the whole machine's processor seconds, and each cell's status."""
    caches = {"LORA_PARITY_CACHE": str(folder / "cache"), "HF_HUB_CACHE": str(folder / "models")}
    before, flags = busy_seconds(), ["--runtime=venv", "--device=cpu", "--out", folder / "out"]
    seconds = tree.seconds("run", SPECS / "default.yaml", *flags, **caches)
    cells = json.loads((folder / "out/matrix.json").read_bytes())["cells"]
    return seconds, busy_seconds() - before, [cell["status"] for cell in cells]


def time_check(cache):
    """In the environment that the default matrix built for the vLLM that ignores alpha_pattern."""
    built = next(entry for entry in entries(Cache(cache)) if entry.pins.get("vllm") == "0.31.0")
    python = cache / "venvs" / next(iter(built.parts)) / "bin/python"
    env = os.environ | {"LORA_PARITY_CACHE": str(cache)}
    subprocess.run([sys.executable, ROOT / "benchmarks/check.py", python], env=env, check=True)


def against_released(folder, parts):
    for name in ("PYTHONDONTWRITEBYTECODE", "UV_CACHE_DIR"):
        os.environ.pop(name, None)
    old, new = trees = released_tree(folder), Tree(ROOT, Path(sys.executable))
    rows = {}
    if "rerun" in parts:
        rows["a rerun of 320 cases in 20 cells, processor seconds"] = in_turns(
            trees, folder, lambda tree, empty: float(tree.script(RERUN, empty))
        )
    if "report" in parts:
        old.script(LARGE_FOLDER, folder / "large")
        rows["a report of 10,000 cells, seconds"] = in_turns(
            trees, folder, lambda tree, empty: tree.seconds("report", folder / "large", "--out", empty)
        )
    if "matrix" in parts:
        before = default_matrix(old, folder / "before")
        shutil.rmtree(folder / "before")
        os.sync()
        after = default_matrix(new, folder / "after")
        if before[2] != after[2]:
            sys.exit(f"The two did not do the same work: the statuses are {before[2]} and {after[2]}.")
        rows["the default matrix from empty caches, seconds"] = [before[0], after[0]]
        rows["the same, processor seconds"] = [before[1], after[1]]
    table = [[name, *row, row[1] / row[0]] for name, row in rows.items()]
    print(tabulate(table, ["", RELEASED, "this checkout", "ratio"], floatfmt=".2f"))
    if "matrix" in parts:
        time_check(folder / "after/cache")
