"""Times `lora-parity report` on 10,000 cells, and opening its page in Chromium.

The cells are those of results/lora-features, repeated under other versions, each run with a lock and a log of its own.
"""

import dataclasses
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lora_parity.analysis.boundaries import with_boundaries
from lora_parity.results.folder import Results, write_folder

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))
CELLS, FOLDERS, REPEATS = 10_000, 4, 3


def enlarged(results, copies):
    """A matrix and its evidence, with these copies of every run."""
    real, files = results.matrix, {}

    def copy(cell, number):
        axes = {axis: f"{number}.{value}" if number else value for axis, value in cell.axes.items()}
        paths = {"lock": f"locks/{number}-{cell.lock}.txt", "log": f"logs/{number}-{cell.lock}.log"}
        files[paths["lock"]] = results.text(cell.evidence["lock"]) if cell.lock else ""
        files[paths["log"]] = f"INFO run {number}: one more line of an engine's log, about as long as they are\n" * 200
        evidence = {name: f"evidence/{path}" for name, path in paths.items()}
        named = {"id": f"{cell.id}-{number}", "label": f"{cell.label} #{number}"}
        return dataclasses.replace(cell, **named, axes=axes, evidence=evidence)

    cells = [copy(cell, 0) for cell in real.cells if cell.reference]
    cells += [copy(cell, number) for number, cell in itertools.product(copies, real.cells) if not cell.reference]
    plain = dataclasses.replace(real, cells=cells, groups=[])
    return with_boundaries(plain, [], lambda cell: cell.packages), files


def median_seconds(action):
    times = []
    for _ in range(REPEATS):
        began = time.monotonic()
        action()
        times.append(time.monotonic() - began)
    return statistics.median(times)


def command_seconds(*arguments):
    return median_seconds(lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True))


def main():
    from support.browser import chromium

    results = Results.read(ROOT / "results/lora-features")
    copies = range(1, 2 + CELLS // sum(not cell.reference for cell in results.matrix.cells))
    with tempfile.TemporaryDirectory() as scratch:
        whole, site = Path(scratch, "whole"), Path(scratch, "site")
        parts = [Path(scratch, str(at)) for at in range(FOLDERS)]
        print(f"{len(write_folder(whole, *enlarged(results, copies)).cells):,} cells; the median of {REPEATS} times")
        for at, part in enumerate(parts):
            write_folder(part, *enlarged(results, copies[at::FOLDERS]))
        loading = command_seconds("-c", "import json, sys; json.load(open(sys.argv[1], 'rb'))", whole / "matrix.json")
        print(f"a Python that only loads matrix.json: {loading:.2f} s")
        for name, folders in ((f"merged from {FOLDERS} folders", parts), ("from one folder", [whole])):
            seconds = command_seconds("-m", "lora_parity", "report", *folders, "--out", site)
            print(f"every format, {name}: {seconds:.2f} s, {seconds / loading:.1f} times that")
        with chromium() as browser:

            def show():
                page = browser.new_page()
                page.goto((site / "index.html").as_uri())
                page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
                assert page.locator("#map a").count()

            megabytes = (site / "index.html").stat().st_size / 1e6
            print(f"opening the page ({megabytes:.0f} MB): {median_seconds(show):.2f} s")


if __name__ == "__main__":
    main()
