"""Stands in for all three engines inside the test index's packages, to test the orchestrator's logic.

It says nothing about real engines: tests/integration runs those. Its faults follow the installed versions,
the adapter's `behaviour` and the variable FAKE.
"""

import json
import os
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path


class Fake:
    def __init__(self, setup):
        if os.environ.get("FAKE") == "no-start":
            raise ImportError("this release is broken")
        print("variables:", *sorted(os.environ))
        self.setup = setup
        self.shift = 0.0

    def describe(self):
        return {"dtype": self.setup.dtype}

    def use_adapter(self, folder):
        from lora_parity_harness.engines.base import Refusal

        self.shift = 0.0
        if folder is None:
            return
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        behaviour = config.get("behaviour") if self.setup.engine != "hf" or os.environ.get("FAKE") else None
        if behaviour == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if behaviour == "hang":
            print(f"hanging in process {os.getpid()}")
            time.sleep(600)
        if behaviour == "refuse" or config.get("behaviour") == "refused everywhere":
            raise Refusal("no such adapters")
        self.shift = config.get("shift", 1.0)
        if self.setup.engine == "vllm" and version("vllm") == "1.1.0":
            self.shift /= 2
        if self.setup.engine == "hf" and (version("transformers"), version("peft")) == ("5.1.0", "0.6.0"):
            self.shift /= 2

    def tokenize(self, prompt):
        return [1] * (os.environ.get("FAKE") == "bos") + list(str(prompt).encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")

    def score(self, ids):
        return {"logprobs": [-token / 10 - self.shift for token in ids[1:]], "top": []}

    def generate(self, ids, settings):
        new = [65 + len(ids) % 26] * settings["max_new_tokens"]
        return {"ids": new, **self.score([0, *new])}


start = Fake
for engine in ("hf", "vllm", "sglang"):
    sys.modules[f"lora_parity_harness.engines.{engine}"] = sys.modules[__name__]
