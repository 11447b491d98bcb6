"""A bare script: starts one engine, and asks it what the checks asked. BARE_FOLDER has its setup and the requests."""

import os
import time
from pathlib import Path

from lora_parity_harness import engines
from lora_parity_harness.cpu import shims
from lora_parity_harness.measurements import measure
from lora_parity_harness.protocol import Setup, fields_in
from lora_parity_harness.requests import read_request
from lora_parity_harness.shimmed import SETUP_VARIABLE

FOLDER = Path(os.environ["BARE_FOLDER"])
SETUP = Setup(**fields_in(FOLDER / "setup.json"))
os.environ[SETUP_VARIABLE] = str(FOLDER / "setup.json")
# Each process that the engine spawns imports this file again.
shims.apply(SETUP.shims, SETUP.kernels)

if __name__ == "__main__":
    engine = engines.start(SETUP)
    began = time.monotonic()
    for file in sorted(FOLDER.glob("request-*.json")):
        list(measure(engine, SETUP, read_request(file.read_text("utf-8"))))
    (FOLDER / "asking-seconds").write_text(str(time.monotonic() - began))
    os._exit(0)
