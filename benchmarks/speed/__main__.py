"""Times this tool in both runtimes, beside two ways of doing its work by hand."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

from baselines import dockerfile, plain_nox
from lora_parity.envs.runtimes.containers import connect
from lora_parity.workflows.machine import base_image
from tool import COMMAND, tool
from work import ADAPTER, FIRST, RELEASE, RELEASES, RERUN, SCENARIOS, Work

CONTENDERS = {
    "dockerfile": lambda work: dockerfile(work, base_image()),
    "docker": lambda work: tool(work, "docker"),
    "nox": plain_nox,
    "venv": lambda work: tool(work, "venv"),
}
#: The baseline, this tool, the scenario and the figure.
RATIOS = [
    ("dockerfile", "docker", FIRST, "building"),
    ("dockerfile", "docker", FIRST, "images"),
    ("dockerfile", "docker", RELEASE, "building"),
    ("nox", "venv", FIRST, "wall"),
    ("nox", "venv", ADAPTER, "wall"),
    ("nox", "venv", RERUN, "wall"),
]


def help_seconds():
    times = []
    for _ in range(11):
        began = time.monotonic()
        subprocess.run([*COMMAND, "--help"], check=True, capture_output=True)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def table(found):
    rows = [
        [name, scenario, f.wall, f.building, f"{1 - f.engines / f.wall:.0%}", f.disk / 1e9, f.images / 1e9]
        for name, figures in found.items()
        for scenario, f in zip(SCENARIOS, map(figures.get, SCENARIOS), strict=True)
    ]
    headers = ["contender", "scenario", "wall s", "building s", "not the engines'", "disk GB", "images GB"]
    return tabulate(rows, headers, floatfmt=".2f")


def against_baselines(names, releases):
    found = {}
    if "docker" in names and any(image.attrs["Size"] > 3e9 for image in connect().images.list("lora-parity")):
        sys.exit("Docker holds a torch layer of this tool, so it would not start cold. `lora-parity cache prune --all`")
    with tempfile.TemporaryDirectory(prefix="lp-bench-") as folder:
        work = Work(Path(folder), releases)
        for name in names:
            print(f"{name} ...", file=sys.stderr)
            found[name] = CONTENDERS[name](work)
            print(table({name: found[name]}), file=sys.stderr)
    print(table(found), end="\n\n")
    for baseline, ours, scenario, figure in RATIOS:
        if {baseline, ours} <= found.keys():
            ratio = getattr(found[baseline][scenario], figure) / getattr(found[ours][scenario], figure)
            print(f"{scenario}, {figure}: {baseline} / {ours} = {ratio:.2f}")
    print(f"--help: {help_seconds():.2f} s, the median of 11")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=CONTENDERS, help="It can be given several times.")
    parser.add_argument("--releases", type=int, default=len(RELEASES), choices=range(2, len(RELEASES) + 1))
    given = parser.parse_args()
    against_baselines(given.only or list(CONTENDERS), given.releases)


if __name__ == "__main__":
    main()
