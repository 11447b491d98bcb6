"""Runs every engine on this machine's GPU, and holds the verdicts against answers that are known from the CPU.

Other arguments go to `lora-parity run`, such as --runtime docker or --gpus 1.
"""

import json
import subprocess
import sys

from tabulate import tabulate

from lora_parity.core.resources import SPECS

OUT = "results/scratch/gpu-check"


def problems(cell):
    """What is not as it should be."""
    ignores = cell["adapter"] == "alpha-pattern" and cell["engine"] != "hf"
    found = []
    if ignores and (cell["failed_checks"][:1], (cell["cause"] or {}).get("kind")) != (["adapter"], "adapter_scaled"):
        found.append(f"the ignored alpha_pattern was not found: {cell['status']}: {cell['reason']}")
    if not ignores and cell["status"] != "agree":
        found.append(f"{cell['status']}: {cell['reason']}")
    if cell["loaded"] and not (cell["settings"]["device"] == "cuda" and cell["hardware"].get("gpus")):
        found.append("it did not run on a GPU")
    if cell["loaded"] and not cell["calibrated"]:
        found.append("its tolerance was not measured")
    return found


def main():
    command = [sys.executable, "-m", "lora_parity", "run", SPECS / "gpu-check.yaml", "--out", OUT, "--json"]
    done = subprocess.run([*command, *sys.argv[1:]], stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit("The GPU path was not validated.")
    cells = json.loads(done.stdout)["cells"]
    rows = [[cell["label"], cell["adapter"], "; ".join(problems(cell)) or "as expected"] for cell in cells]
    print(tabulate(rows, ["run", "adapter", "result"], disable_numparse=True))
    failed = sum(bool(problems(cell)) for cell in cells)
    gpus = ", ".join(f"{gpu['name']} (driver {gpu['driver']})" for gpu in cells[0]["hardware"].get("gpus", ()))
    print(
        f"\n{len(cells) - failed} of {len(cells)} cells are as expected on {gpus or 'no GPU'}. Details: {OUT}/matrix.md"
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
