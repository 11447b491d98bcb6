"""Imports packages, and writes their versions and the CUDA that torch is built for to a JSON file:

python -m lora_parity_harness.trial_import OUTPUT NAME...
"""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path


def main() -> None:
    modules = {name: importlib.import_module(name) for name in sys.argv[2:]}
    versions = {name: str(module.__version__) for name, module in modules.items()}
    cuda = None
    if "torch" in modules:
        cuda = modules["torch"].version.cuda
    output = Path(sys.argv[1])
    output.write_text(json.dumps({"imported": versions, "cuda": cuda}), "utf-8")


if __name__ == "__main__":
    main()
