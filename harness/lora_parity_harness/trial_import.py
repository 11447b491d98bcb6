"""Imports packages and writes what they are: python -m lora_parity_harness.trial_import OUTPUT NAME..."""

from __future__ import annotations

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    modules = {name: importlib.import_module(name) for name in sys.argv[2:]}
    found = {name: str(module.__version__) for name, module in modules.items()}
    cuda = modules["torch"].version.cuda if "torch" in modules else None
    Path(sys.argv[1]).write_text(json.dumps({"imported": found, "cuda": cuda}), "utf-8")
