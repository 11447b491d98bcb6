"""Starts servers and the converters for their help text, which shows that they have all their libraries:

python -m lora_parity_harness.trial_programs SERVER...
"""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path


def main() -> None:
    # The adapter's converter imports the model's.
    converter = Path(os.environ["LORA_PARITY_CONVERTERS"], "convert_lora_to_gguf.py")
    commands = [[server] for server in sys.argv[1:]]
    commands.append([sys.executable, str(converter)])
    for command in commands:
        process = subprocess.run([*command, "--help"], capture_output=True, text=True, errors="replace", check=False)
        if process.returncode:
            lines = process.stderr.strip().splitlines() or [f"its exit code is {process.returncode}"]
            raise RuntimeError(f"{Path(command[-1]).name}: {lines[-1]}")


if __name__ == "__main__":
    main()
