"""What a machine can run, in which dtype, and on how many GPUs."""

import math
import os
from collections.abc import Sequence

from lora_parity.core.engines import ENGINES, engine_type
from lora_parity.core.errors import RunFailure
from lora_parity.envs.lock import Lock
from lora_parity.envs.quirks import Rule
from lora_parity.envs.runtimes.base import Machine
from lora_parity.runner.gpu_needs import why_driver_is_too_old
from lora_parity.spec.serving.trimming import gpus_taken
from lora_parity.spec.variants import Variant

#: The bytes of memory that a parameter takes, with room to work in.
FLOAT32_BYTES = 5
HALF_BYTES = 2.5
_MIB = 2**20


def _lacking_hardware(reason: str) -> RunFailure:
    return RunFailure("skipped", reason, elsewhere=True)


def check_gpu(variant: Variant, machine: Machine, device: str) -> None:
    """Raises RunFailure if the variant or the plan asks for a GPU that it can't have. `device` is the plan's."""
    cuda = variant.axes.get("cuda")
    wants_gpu = cuda or device == "cuda"
    if wants_gpu and not machine.gpus and not variant.engine_row.remote:
        wanted = f"CUDA {cuda}" if cuda else "CUDA"
        raise _lacking_hardware(f"it asks for {wanted}, and this machine has no NVIDIA GPU")
    if cuda and device != "cuda":
        raise _lacking_hardware(f"it asks for CUDA {cuda}, but the device is the CPU")


def check_runnable(
    variant: Variant, lock: Lock, rules: Sequence[Rule], machine: Machine, device: str, gpus: int
) -> None:
    """Raises RunFailure if the machine lacks the driver, the number of GPUs or the CPU that a run needs."""
    check_gpu(variant, machine, device)
    available = 0
    if device == "cuda":
        if reason := why_driver_is_too_old(lock.cuda, machine):
            raise _lacking_hardware(reason)
        available = len(usable_gpu_sizes(machine))
    if gpus > max(available, 1):
        raise _lacking_hardware(f"it needs {gpus} GPUs of one kind, and {available or 'none'} can be used here")
    if any(rule.kernels for rule in rules) and "avx2" not in machine.cpu_features:
        processor = machine.cpu or machine.arch
        raise RunFailure("skipped", f"vLLM on the CPU needs Linux on x86-64 with AVX2, and this is {processor}")


def usable_gpu_sizes(machine: Machine) -> list[int]:
    """Returns the bytes of memory of each GPU that runs may use.

    Only those of the first one's kind are used, so that records are comparable.
    """
    if not machine.gpus:
        return []
    first_name = machine.gpus[0]["name"]
    sizes = [gpu["memory_mib"] * _MIB for gpu in machine.gpus if gpu["name"] == first_name]
    if " MIG " in first_name:
        # A process can use only one slice of a GPU that MIG divides.
        return sizes[:1]
    return sizes


def gpus_asked_for(variant: Variant, device: str = "cuda") -> int:
    """Returns the number of GPUs that the variant's settings and options ask for. Options count only on a GPU."""
    factors = [variant.axes.get("settings.tensor_parallel", 1)]
    if device == "cuda":
        options = variant.under(f"options.{variant.engine}.")
        factors.extend(options.get(name, 1) for name in variant.engine_row.parallel_options)
    return math.prod(factor for factor in factors if isinstance(factor, int))


def gpus_needed(variant: Variant, dtype: str, parameters: int, machine: Machine, device: str) -> int:
    """Returns as many GPUs as the spec asks for; or for transformers, as many as the model takes and there are."""
    asked_for = gpus_asked_for(variant, device)
    gpu_sizes = usable_gpu_sizes(machine)
    if variant.loaded_entry.deployment and device == "cuda":
        asked_for *= gpus_taken(variant.loaded_entry.deployment.command, len(gpu_sizes))
    spreads_by_itself = asked_for == 1 and variant.engine_row.training_library and device == "cuda"
    if not spreads_by_itself or not any(gpu_sizes):
        return asked_for
    bytes_each = FLOAT32_BYTES if dtype == "float32" else HALF_BYTES
    enough = max(1, math.ceil(parameters * bytes_each / gpu_sizes[0]))
    return min(len(gpu_sizes), enough)


def memory_needed(variant: Variant, parameters: int, device: str) -> int:
    """Returns an estimate of the host's bytes that a run takes. Weights pass through them on their way to a GPU."""
    bytes_each = FLOAT32_BYTES if device == "cpu" else HALF_BYTES
    return int(ENGINES[variant.family].memory + parameters * bytes_each)


def host_memory() -> int:
    """Returns the bytes of this machine's memory."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def float32_fits(engine: str, parameters: int, machine: Machine, device: str) -> bool:
    """Returns whether the engine can run the model in float32. On a GPU only transformers applies LoRA in that."""
    needed = parameters * FLOAT32_BYTES
    if device == "cpu":
        return needed <= host_memory()
    return engine_type(engine).training_library and needed <= sum(usable_gpu_sizes(machine))


def default_dtype(engine: str, reference: bool, parameters: int, machine: Machine, device: str) -> str:
    """Returns the dtype of a run whose entry names none. `reference` says whether the run is the reference."""
    if engine_type(engine).remote:
        # A running server doesn't say what it computes in, so it is held to the coarsest dtype.
        return "bfloat16"
    if device == "cpu":
        return "float32"
    if reference and float32_fits(engine, parameters, machine, device):
        return "float32"
    return "float16"
