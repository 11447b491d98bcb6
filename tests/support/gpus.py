"""An nvidia-smi for machines that have none."""

import os

SCRIPT = """#!/bin/sh
case "$1" in *memory.used*) cat "$0.used" ;; *) cat "$0.driver" ;; esac
"""


def plant_gpus(folder, monkeypatch, used, driver="580.1", names=None):
    """`used` is each GPU's memory in use."""
    program = folder / "nvidia-smi"
    program.write_text(SCRIPT)
    program.chmod(0o755)
    rows = [f"{at}, GPU-{at}{at}{at}, {(names or {}).get(at, 'Some GPU')}, 24000" for at in range(len(used))]
    (folder / "nvidia-smi.used").write_text("".join(f"{row}, {mib}\n" for row, mib in zip(rows, used, strict=True)))
    (folder / "nvidia-smi.driver").write_text("".join(f"{row}, {driver}\n" for row in rows))
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
