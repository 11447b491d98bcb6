"""Stands in for all three engines inside the test index's packages, to test the orchestrator's logic.

It says nothing about real engines: tests/integration runs those. Its faults follow the installed versions,
the adapter's `behaviour` and the variables FAKE and FAULTS. FAULTS is like "base if lib >= 1.4 and lib < 1.6; ...".
"""

import contextlib
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace


def faults():
    """Of those that the installed versions have: base, adapter, generation, tokens, or an exception's name."""
    installed = dict.fromkeys(("lib", "helper", "base", "other"), 0)
    for name in installed:
        with contextlib.suppress(ImportError):
            installed[name] = getattr(importlib.import_module(name), "LEVEL", None) or float(version(name))
    installed["transformers"] = float(version("transformers")[:3])
    rules = [rule.strip().split(" if ") for rule in os.environ.get("FAULTS", "").split(";") if rule]
    return [fault for fault, condition in rules if eval(condition, installed)]


def has_quantised_weights(setup):
    """Whether bitsandbytes holds the model, or it was dequantised from such a one."""
    config = Path(setup.model, "config.json")
    is_stored = config.is_file() and any(word in config.read_text() for word in ("bitsandbytes", "dequantised"))
    return is_stored or setup.settings.get("quantization") in ("bitsandbytes", "nf4", "fp4", "int8")


class Transformers:
    """Is what the harness's dequantiser takes for transformers. It marks a copy of the model as dequantised."""

    def __init__(self, setup):
        self.base = self
        self.folder = Path(setup.model)

    def named_modules(self):
        return [("layer", SimpleNamespace(weight=SimpleNamespace(quant_state="packed")))]

    def dequantize(self):
        return self

    def save_pretrained(self, folder):
        config = json.loads((self.folder / "config.json").read_text()) | {"dequantised": True}
        config.pop("quantization_config", None)
        shutil.copytree(self.folder, folder)
        Path(folder, "config.json").write_text(json.dumps(config))


class FakeMethods:
    """The engine's methods, which `fake_class` joins with `LoadedEngine`."""

    def __init__(self, setup):
        super().__init__()
        if os.environ.get("FAKE") == "no-start":
            raise ImportError("this release is broken")
        if os.environ.get("FAKE") == "memory":
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        if os.environ.get("FAKE") == "child":
            print("(EngineCore pid=7) ERROR 01-01 [core.py:9] ValueError: no kernel image", flush=True)
            raise RuntimeError("Engine core initialization failed. See root cause above.")
        if os.environ.get("FAKE") == "one-rank" and len(setup.adapters) > 1:
            raise AssertionError
        print(f"INFO [cuda.py:527] Using FLASH_ATTN attention backend out of [FLASHINFER]; free: {setup.free_share}")
        print("variables:", *sorted(os.environ))
        print("flags:", setup.server_flags)
        print("GPUs:", os.environ.get("CUDA_VISIBLE_DEVICES"))
        if setup.engine != "hf":
            warnings.warn("this is not transformers", stacklevel=1)
        self.quantised = has_quantised_weights(setup)
        if os.environ.get("FAKE") == "only-quantised" and not self.quantised:
            raise MemoryError("the unquantised model doesn't fit")
        self.faults = faults()
        for fault in self.faults:
            if fault.endswith("Error"):
                raise eval(fault)("planted")
        if os.environ.get("FAKE") == "worker":
            print(f"worker {subprocess.Popen(['sleep', '600']).pid} of process {os.getpid()}")
        if os.environ.get("FAKE") == "confined":
            places = ["/opt/env", "/etc", setup.model, *setup.adapters, os.environ["PYTHONPATH"], os.environ["HOME"]]
            print("writable:", [os.access(place, os.W_OK) for place in places])
            print("sockets:", list(Path("/run").glob("**/*.sock")), "networks:", os.listdir("/sys/class/net"))
            print("value:", os.environ["VALUE"], setup.options)
        self.setup = setup
        self.calls = {"start": {}}
        self.shift = 0.0
        self.rounding = {"float16": 0.004, "bfloat16": 0.04}.get(setup.dtype, 0) * (2 if setup.settings else 1)

    def describe(self):
        return {"dtype": self.setup.dtype, "bos_token_id": 1}

    def use_adapter(self, folder):
        from lora_parity_harness.engines.base import Refusal

        self.shift = 0.0
        if folder is None:
            return
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        behaviour = config.get("behaviour") if self.setup.engine != "hf" or os.environ.get("FAKE") else None
        if behaviour == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if behaviour == "crowded" and os.environ.get("OMP_WAIT_POLICY"):
            time.sleep(1)
            raise MemoryError("another engine has it")
        if behaviour == "full disk":
            raise Refusal("[Errno 28] No space left on device")
        if behaviour == "hang":
            print(f"hanging in process {os.getpid()}")
            time.sleep(600)
        if behaviour == "refuse" or config.get("behaviour") == "refused everywhere":
            raise Refusal("no such adapters")
        self.shift = (config.get("shift", 1.0) + self.faults.count("adapter")) * config.get("lora_alpha", 16) / 16
        if self.setup.engine in ("vllm", "vllm-server") and version("vllm") == "1.1.0":
            self.shift /= 2
        if self.setup.engine == "hf" and (version("transformers"), version("peft")) == ("5.1.0", "0.6.0"):
            self.shift /= 2

    def tokenize(self, prompt):
        return [1] * (os.environ.get("FAKE") == "bos" or "tokens" in self.faults) + list(str(prompt).encode())

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")

    spell = decode

    def encode(self, text):
        return list(text.encode())

    def score(self, prompt):
        return self._scores(prompt.ids)

    def _scores(self, ids):
        if self.shift and os.environ.get("FAKE") == "long" and len(ids) > 256:
            raise IndexError("too long for the adapter's buffers")
        if self.shift and os.environ.get("FAKE") == "kernels":
            Path(os.environ["TRITON_LAUNCHES"]).write_text("_lora_kernel\nother_kernel\n")
        if self.shift and os.environ.get("FAKE") == "interpreter":
            raise type("InterpreterError", (Exception,), {})("no such operation")
        shift = self.shift + self.faults.count("base") + (self.setup.settings.get("attention") == "flashinfer")
        if self.quantised:
            shift = 1.25 * shift + 0.3
        logprobs = [-token / 10 - shift + self.rounding * (-1) ** at for at, token in enumerate(ids[1:])]
        if os.environ.get("FAKE") == "window":
            logprobs[256:] = [logprob - 1 for logprob in logprobs[256:]]
        return {
            "logprobs": logprobs,
            "top": [[[token, logprob]] for token, logprob in zip(ids[1:], logprobs, strict=True)],
        }

    def generate_together(self, prompts, settings):
        padded = os.environ.get("FAKE") == "padding" and len(prompts) > 1
        return [self.generate(prompt.with_ids(prompt.ids + [0] * padded), settings) for prompt, _ in prompts]

    def sample(self, prompt, settings, draws):
        return [draw % settings.get("top_k", 8) for draw in range(draws)]

    def generate(self, prompt, settings):
        beams = self.faults.count("generation") + 2 * self.faults.count("base") if "num_beams" in settings else 0
        new = [65 + len(prompt.ids) % 26 + beams] * settings["max_new_tokens"]
        return {"ids": new, **self._scores([0, *new])}


class Tokenizer:
    eos_token_id = 0

    def __len__(self):
        return 128

    def __call__(self, text):
        return {"input_ids": self.encode(text)}

    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, ids, **_):
        return bytes(ids).decode(errors="replace")


def load_tokenizer(setup):
    return Tokenizer()


def fake_class():
    """Makes the class late, since a .pth file imports this module also into processes that have no harness."""
    from lora_parity_harness.engines.base import LoadedEngine

    class Fake(FakeMethods, LoadedEngine):
        pass

    return Fake


def __getattr__(name):
    """Lets another test engine say `from fake_engine import Fake`."""
    if name == "Fake":
        return fake_class()
    raise AttributeError(name)


def start(setup):
    return fake_class()(setup)


for engine in ("hf", "vllm", "sglang", "vllm_server", "sglang_server"):
    sys.modules[f"lora_parity_harness.engines.{engine}"] = sys.modules[__name__]
