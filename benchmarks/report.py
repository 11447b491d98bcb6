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
    return f"{statistics.median(times):.2f} s"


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
        for name, folders in ((f"merged from {FOLDERS} folders", parts), ("from one folder", [whole])):
            command = [sys.executable, "-m", "lora_parity", "report", *folders, "--out", site]
            seconds = median_seconds(lambda words=command: subprocess.run(words, capture_output=True, check=True))
            print(f"every format, {name}: {seconds}")
        with chromium() as browser:

            def show():
                page = browser.new_page()
                page.goto((site / "index.html").as_uri())
                page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
                assert page.locator("#map a").count()

            print(f"opening the page ({(site / 'index.html').stat().st_size / 1e6:.0f} MB): {median_seconds(show)}")


if __name__ == "__main__":
    main()
