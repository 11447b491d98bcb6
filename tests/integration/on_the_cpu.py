"""Runs a server's module with the shims that it needs without a GPU: python on_the_cpu.py MODULE ARGUMENT...

The variables SHIMS and KERNELS name them. Nothing else of the tool is between the command and the server.
"""

import os
import runpy
import sys

from lora_parity_harness.cpu import shims

# This runs again in each process that the server spawns.
shims.apply(os.environ["SHIMS"].split(), os.environ["KERNELS"] or None)

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
