"""What a machine can run, in which dtype, and on how many GPUs."""

import math
import os
from collections.abc import Sequence

from lora_parity.core.engines import ENGINES, engine_type
from lora_parity.core.errors import RunFailure
from lora_parity.envs.lock import Lock
from lora_parity.envs.quirks import Rule
from lora_parity.envs.runtimes.base import Machine
from lora_parity.runner.gpu_needs import old_driver
from lora_parity.spec.variants import Variant

#: Bytes of memory that a parameter takes, with room to work in.
FLOAT32_BYTES = 5
HALF_BYTES = 2.5


def _lacks(reason: str) -> RunFailure:
    return RunFailure("skipped", reason, elsewhere=True)


def check_gpu(variant: Variant, machine: Machine, device: str) -> None:
    """`device` is the plan's."""
    cuda = variant.axes.get("cuda")
    if (cuda or device == "cuda") and not machine.gpus and not variant.kind.remote:
        raise _lacks(f"it asks for CUDA{f' {cuda}' if cuda else ''}, and this machine has no NVIDIA GPU")
    if cuda and device != "cuda":
        raise _lacks(f"it asks for CUDA {cuda}, but the device is the CPU")


def check_runnable(
    variant: Variant, lock: Lock, rules: Sequence[Rule], machine: Machine, device: str, gpus: int
) -> None:
    check_gpu(variant, machine, device)
    if device == "cuda" and (reason := old_driver(lock.cuda, machine)):
        raise _lacks(reason)
    available = len(alike(machine)) if device == "cuda" else 0
    if gpus > max(available, 1):
        raise _lacks(f"it needs {gpus} GPUs of one kind, and {available or 'none'} can be used here")
    for rule in rules:
        if rule.kernels and "avx2" not in machine.cpu_features:
            raise RunFailure(
                "skipped", f"vLLM on the CPU needs Linux on x86-64 with AVX2, and this is {machine.cpu or machine.arch}"
            )


def alike(machine: Machine) -> list[int]:
    """The bytes of memory of each GPU of the first one's kind. Only those are used, so that records are comparable."""
    sizes = [gpu["memory_mib"] * 2**20 for gpu in machine.gpus if gpu["name"] == machine.gpus[0]["name"]]
    # A process can use only one slice of a GPU that MIG divides.
    return sizes[:1] if sizes and " MIG " in machine.gpus[0]["name"] else sizes


def parallel_ways(variant: Variant, device: str = "cuda") -> int:
    options = variant.under(f"options.{variant.engine}.") if device == "cuda" else {}
    asked = [
        variant.axes.get("settings.tensor_parallel", 1),
        *(options.get(name, 1) for name in variant.kind.parallel_options),
    ]
    return math.prod(value for value in asked if isinstance(value, int))


def gpus_needed(variant: Variant, dtype: str, parameters: int, machine: Machine, device: str) -> int:
    """As many as the spec asks for; for transformers, as many as the model takes."""
    count, memory = parallel_ways(variant, device), alike(machine)
    if count == 1 and variant.kind.training_library and device == "cuda" and any(memory):
        size = parameters * (FLOAT32_BYTES if dtype == "float32" else HALF_BYTES)
        return min(len(memory), max(1, math.ceil(size / memory[0])))
    return count


def memory_needed(variant: Variant, parameters: int, device: str) -> int:
    """An estimate of the host's bytes. Weights pass through them on their way to a GPU."""
    return int(ENGINES[variant.family].memory + parameters * (FLOAT32_BYTES if device == "cpu" else HALF_BYTES))


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def float32_fits(engine: str, parameters: int, machine: Machine, device: str) -> bool:
    """On a GPU only transformers applies LoRA in float32."""
    if device == "cpu":
        return parameters * FLOAT32_BYTES <= host_memory()
    return engine_type(engine).training_library and parameters * FLOAT32_BYTES <= sum(alike(machine))


def default_dtype(engine: str, reference: bool, parameters: int, machine: Machine, device: str) -> str:
    """A running server doesn't say what it computes in, so it is held to the coarsest dtype."""
    if engine_type(engine).remote:
        return "bfloat16"
    fits = device == "cpu" or (reference and float32_fits(engine, parameters, machine, device))
    return "float32" if fits else "float16"
