"""This tool, timed from outside."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from datetime import datetime

from work import SCENARIOS, Figures, disk_of

COMMAND = [sys.executable, "-m", "lora_parity"]
BUILDING = re.compile(r"(?:resolving .*|.*: building the environment): done \(([\d.]+) s\)")
ANSWERED = re.compile(r"^--- ok after ([\d.]+) s, at (\S+)$", re.MULTILINE)


def covered(spans):
    """The seconds in which at least one of them was going on."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def timed_run(arguments, cache):
    """An engine's time runs from each request until its answer is written, and is read from the logs."""
    env = os.environ | {"LORA_PARITY_CACHE": str(cache)}
    env.pop("UV_CACHE_DIR", None)
    building, began = [], time.time()
    command = [*COMMAND, "--verbose", "run", *arguments]
    with subprocess.Popen(command, env=env, text=True, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        for line in process.stderr:
            if step := BUILDING.search(line):
                building.append((time.time() - float(step[1]), time.time()))
    wall = time.time() - began
    if process.returncode:
        sys.exit(f"lora-parity failed: {line}")
    answers = [
        (datetime.fromisoformat(at).timestamp(), float(seconds))
        for log in cache.glob("logs/*.log")
        for seconds, at in ANSWERED.findall(log.read_text("utf-8", "replace"))
    ]
    return Figures(wall, covered(building), covered((end - seconds, end) for end, seconds in answers if end > began))


def tool(work, runtime):
    cache, out, found = work.folder / f"cache-{runtime}", work.folder / f"out-{runtime}", {}

    def ask(*arguments):
        env = os.environ | {"LORA_PARITY_CACHE": str(cache)}
        return json.loads(subprocess.check_output([*COMMAND, *arguments, "--json"], env=env))

    disk = images = 0
    for scenario in SCENARIOS:
        figures = found[scenario] = timed_run([work.spec(scenario), "--runtime", runtime, "--out", out], cache)
        statuses = {cell["status"] for cell in json.loads((out / "matrix.json").read_text())["cells"]}
        if statuses != {"agree"}:
            sys.exit(f"The work was not done: the statuses are {statuses}.")
        figures.images = ask("cache")["bytes"]["images"] - images
        images += figures.images
        figures.disk = disk_of(cache) + images - disk
        disk += figures.disk
        print(f"  {scenario}: {figures}", file=sys.stderr)
    ask("cache", "prune", "--all")
    shutil.rmtree(cache)
    return found
