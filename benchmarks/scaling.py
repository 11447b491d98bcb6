"""The orchestrator's own processor time and peak memory, for ten times the cases and ten times the cells.

The engine is the tests' fake one, since no engine's time or memory is counted.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
#: Cases, and runs of 5 adapters each. Those after the first have ten times one of them.
SIZES = [(32, 4), (320, 4), (32, 40)]
ADAPTERS = 5
#: The baseline of a rerun: a Python that only loads the records. Each line of a record's file is JSON.
LOADING = """
import json, pathlib, sys, time
for file in pathlib.Path(sys.argv[1]).iterdir():
    for line in file.read_bytes().splitlines():
        json.loads(line)
print(time.process_time())
"""


def measured_run():
    from lora_parity.cli import main

    try:
        main()
    finally:
        own = resource.getrusage(resource.RUSAGE_SELF)
        # ru_maxrss can start at the parent's.
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
        print(json.dumps([own.ru_utime + own.ru_stime, peak / 1024]))


def measure(folder, index, cases, runs):
    from support.fixtures import REFERENCE, Project

    project = Project(folder)
    lines = (json.dumps({"prompt": f"Ticket {n}: my parcel is late again.", "expected": "x"}) for n in range(cases))
    (folder / "cases.jsonl").write_text("\n".join(lines))
    for number in range(ADAPTERS):
        project.adapter(f"a{number}", shift=1.0 + number)
    spec = project.spec(
        f"{REFERENCE}max_cases: {cases}\nstress: none\ngeneration: {{max_new_tokens: 8}}\n"
        f"adapters: {json.dumps({f'a{number}': f'a{number}' for number in range(ADAPTERS)})}\n"
        f"matrix: [{{engine: hf, packages: {{peft: 0.5.0}}, env: {{NUMBER: {list(range(runs - 1))}}}}}]"
    )
    env = os.environ | {"LORA_PARITY_CACHE": str(folder / "cache"), "UV_DEFAULT_INDEX": index}
    command = [sys.executable, __file__, "run", spec, "--runtime=venv", "--device=cpu", "--out", folder / "out"]
    outputs = (subprocess.run(command, env=env, capture_output=True, check=True).stdout for _ in range(2))
    figures = [figure for output in outputs for figure in json.loads(output.splitlines()[-1])]
    return [*figures, float(subprocess.check_output([sys.executable, "-c", LOADING, folder / "cache/records"]))]


def compare():
    from support.index import serving

    with serving() as index, tempfile.TemporaryDirectory() as scratch:
        found = [measure(Path(scratch, str(at)), index.url, *size) for at, size in enumerate(SIZES)]
    rows = [
        [cases, runs * ADAPTERS, *(f"{own:.1f} ({own / base:.1f}×)" for own, base in zip(row, found[0], strict=True))]
        for (cases, runs), row in zip(SIZES, found, strict=True)
    ]
    print(tabulate(rows, ["cases", "cells", "first run s", "MB", "rerun s", "MB", "loading the JSON s"]))
    for (cases, runs), (*_, rerun, _, loading) in zip(SIZES, found, strict=True):
        print(f"a rerun of {cases} cases in {runs * ADAPTERS} cells: {rerun / loading:.1f} times {loading:.2f} s")


if __name__ == "__main__":
    measured_run() if sys.argv[1:] else compare()
