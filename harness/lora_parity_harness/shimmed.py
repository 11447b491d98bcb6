"""Runs an engine's own program with the shims in place: python -m lora_parity_harness.shimmed MODULE ARGUMENT..."""

from __future__ import annotations

import os
import runpy
import sys
import threading
from pathlib import Path

from lora_parity_harness.cpu import shims
from lora_parity_harness.imported import keep_listing
from lora_parity_harness.protocol import Setup, fields_in

SETUP_VARIABLE = "LORA_PARITY_SETUP"


def prepare_worker() -> None:
    """For each process that the harness or an engine starts. A spawned one imports the main module again."""
    setup = Path(os.environ[SETUP_VARIABLE])
    threading.Thread(target=keep_listing, args=[setup.parent], daemon=True).start()
    chosen = Setup(**fields_in(setup))
    shims.apply(chosen.shims, chosen.kernels)


if __name__ in ("__main__", "__mp_main__"):
    prepare_worker()
if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
