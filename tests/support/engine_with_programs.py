"""An engine that finds its programs as the real ones do, and computes as the fake one does.

The variable WRONG_IF is a condition on the `server` and `converter` that it really finds, such as "server >= 8300".
"""

import os
import shutil
import subprocess
from pathlib import Path


def start(setup):
    from fake_engine import Fake

    program = "ollama" if setup.engine == "ollama" else "llama-server"
    server = subprocess.check_output([program, "--version"], text=True).split()[1]
    converter = Path(os.environ["LORA_PARITY_CONVERTERS"], "convert_hf_to_gguf.py").read_text().removeprefix("# ")
    print(f"found: server {server}, converter {converter}")
    print("python:", shutil.which("python"))

    engine = Fake(setup)
    versions = {"server": int(server.replace(".", "")), "converter": converter}
    if eval(os.environ.get("WRONG_IF", "False"), versions):
        engine.faults.append("base")
    return engine
