"""Stands in for all three engines inside the test index's packages, to test the orchestrator's logic.

It says nothing about real engines: tests/integration runs those. Its faults follow the installed versions,
the adapter's `behaviour` and the variables FAKE and FAULTS. FAULTS is like "base if lib >= 1.4 and lib < 1.6; ...".
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import time
from importlib.metadata import version
from pathlib import Path


def faults():
    """Of those that the installed versions have: base, adapter, generation, tokens, or an exception's name."""
    installed = dict.fromkeys(("lib", "helper", "base", "other"), 0)
    for name in installed:
        with contextlib.suppress(ImportError):
            installed[name] = getattr(importlib.import_module(name), "LEVEL", None) or float(version(name))
    installed["transformers"] = float(version("transformers")[:3])
    rules = [rule.strip().split(" if ") for rule in os.environ.get("FAULTS", "").split(";") if rule]
    return [fault for fault, condition in rules if eval(condition, installed)]


class Fake:
    def __init__(self, setup):
        if os.environ.get("FAKE") == "no-start":
            raise ImportError("this release is broken")
        print("variables:", *sorted(os.environ))
        self.faults = faults()
        for fault in self.faults:
            if fault.endswith("Error"):
                raise eval(fault)("planted")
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
        self.shift = config.get("shift", 1.0) + self.faults.count("adapter")
        if self.setup.engine == "vllm" and version("vllm") == "1.1.0":
            self.shift /= 2
        if self.setup.engine == "hf" and (version("transformers"), version("peft")) == ("5.1.0", "0.6.0"):
            self.shift /= 2

    def tokenize(self, prompt):
        return [1] * (os.environ.get("FAKE") == "bos" or "tokens" in self.faults) + list(str(prompt).encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")

    def score(self, ids):
        return {"logprobs": [-token / 10 - self.shift - self.faults.count("base") for token in ids[1:]], "top": []}

    def generate(self, ids, settings):
        beams = self.faults.count("generation") + 2 * self.faults.count("base") if "num_beams" in settings else 0
        new = [65 + len(ids) % 26 + beams] * settings["max_new_tokens"]
        return {"ids": new, **self.score([0, *new])}


start = Fake
for engine in ("hf", "vllm", "sglang"):
    sys.modules[f"lora_parity_harness.engines.{engine}"] = sys.modules[__name__]
