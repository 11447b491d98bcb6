"""An nvidia-smi for machines that have none."""

import os

SCRIPT = """#!/bin/sh
case "$1" in
  *memory.used*) cat "$0.used" ;;
  *compute_cap*) cat "$0.capability" ;;
  -L) cat "$0.list" ;;
  *) cat "$0.driver" ;;
esac
"""


def plant_gpus(folder, monkeypatch, used, driver="580.1", names=None, capability="8.6", listing=""):
    """`used` is each GPU's memory in use, and `listing` what `-L` prints."""
    program = folder / "nvidia-smi"
    program.write_text(SCRIPT)
    program.chmod(0o755)
    rows = [f"{at}, GPU-{at}{at}{at}, {(names or {}).get(at, 'Some GPU')}, 24000" for at in range(len(used))]
    (folder / "nvidia-smi.used").write_text("".join(f"{row}, {mib}\n" for row, mib in zip(rows, used, strict=True)))
    (folder / "nvidia-smi.driver").write_text("".join(f"{row}, {driver}\n" for row in rows))
    (folder / "nvidia-smi.capability").write_text("".join(f"{row}, {capability}\n" for row in rows))
    (folder / "nvidia-smi.list").write_text(listing)
    (folder / "nvcc").touch(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
