"""What a machine can run, and in which dtype."""

from __future__ import annotations

import os

from packaging.version import Version

from lora_parity.environments.lock import Lock
from lora_parity.environments.quirks import Rule
from lora_parity.errors import RunFailure
from lora_parity.runtimes.machine import Machine
from lora_parity.spec.variants import Variant

#: Bytes of memory that a parameter takes in float32, with room to work in.
FLOAT32_BYTES = 5


def check_runnable(variant: Variant, lock: Lock, rules: list[Rule], machine: Machine, device: str) -> None:
    cuda = variant.axes.get("cuda")
    if (cuda or device == "cuda") and not machine.gpus:
        raise RunFailure("skipped", f"it asks for CUDA{f' {cuda}' if cuda else ''}, and this machine has no NVIDIA GPU")
    if cuda and device != "cuda":
        raise RunFailure("skipped", f"it asks for CUDA {cuda}, but the device is the CPU")
    if cuda and lock.cuda and cuda != lock.cuda:
        reason = f"the index's torch {lock.pins['torch']} is built for CUDA {lock.cuda}, not {cuda}"
        raise RunFailure("unresolvable", f"{reason}, and builds from other indexes are not supported")
    if device == "cuda" and lock.cuda and Version(lock.cuda).major >= 13:
        driver = machine.gpus[0]["driver"]
        if int(driver.split(".")[0]) < 580:
            raise RunFailure("skipped", f"CUDA {lock.cuda} needs NVIDIA driver 580 or later, and this is {driver}")
    for rule in rules:
        if rule.skip:
            raise RunFailure("skipped", rule.reason)
        if rule.kernels and "avx2" not in machine.cpu_features:
            raise RunFailure(
                "skipped", f"vLLM on the CPU needs Linux on x86-64 with AVX2, and this is {machine.cpu or machine.arch}"
            )


def float32_fits(engine: str, parameters: int, machine: Machine, device: str) -> bool:
    """On a GPU only transformers applies LoRA in float32."""
    if device == "cpu":
        return parameters * FLOAT32_BYTES <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = machine.gpus[0]["memory_mib"] * 2**20 if machine.gpus else 0
    return engine == "hf" and parameters * FLOAT32_BYTES <= memory


def default_dtype(engine: str, reference: bool, parameters: int, machine: Machine, device: str) -> str:
    return (
        "float32" if device == "cpu" or (reference and float32_fits(engine, parameters, machine, device)) else "float16"
    )
