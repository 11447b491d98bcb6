"""What a run on a GPU needs of the driver, the GPU and the host. All of it is checked before anything is built."""

from collections.abc import Mapping
from typing import Any

from packaging.version import Version

from lora_parity.core.errors import RunFailure
from lora_parity.envs.lock import Lock, Target
from lora_parity.envs.quirks import quirks
from lora_parity.envs.resolve import LockRequest
from lora_parity.envs.runtimes.base import Machine, Runtime, RuntimeFacts
from lora_parity.runner.plan import Run

#: The releases of CUDA that torch has builds for, the best first.
BUILDS = ("13.0", "12.9", "12.8", "12.6", "11.8")
#: From each compute capability on, this is the first CUDA that has code for it.
FIRST_CUDA = {"9.0": "11.8", "10.0": "12.8"}
#: From each CUDA on, this is the oldest compute capability that it has code for.
LEAST_CAPABILITY = {"13.0": "7.5"}
#: The oldest compute capability that has bfloat16.
BFLOAT16_CAPABILITY = "8.0"
#: The types of model whose activations overflow in float16, for which vLLM refuses that dtype.
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
#: The index has only the source of these packages, whose build needs torch, nvcc and hours.
NEED_A_WHEEL = ("flash-attn",)


def half_dtype(config: Mapping[str, Any]) -> str:
    """Returns the dtype of half precision that suits the model with this config."""
    return "bfloat16" if config.get("model_type") in NO_FLOAT16 else "float16"


def has_bfloat16(machine: Machine) -> bool:
    """Returns whether the first GPU has bfloat16. One that doesn't tell its compute capability is taken to."""
    capability = machine.gpus[0].get("capability") if machine.gpus else None
    return not capability or Version(capability) >= Version(BFLOAT16_CAPABILITY)


def why_driver_is_too_old(cuda: str | None, machine: Machine) -> str | None:
    """Returns why this machine's driver can't run that CUDA, or None if it can or if that is not known."""
    if not cuda or not machine.gpus:
        return None
    cuda_major = Version(cuda).major
    needs = [driver for since, driver in quirks().drivers.items() if since <= cuda_major]
    least_driver = max(needs, default=0)
    driver = machine.gpus[0]["driver"]
    if not driver[:1].isdigit():
        return None
    driver_major = int(driver.split(".")[0])
    if driver_major >= least_driver:
        return None
    return f"CUDA {cuda} needs NVIDIA driver {least_driver} or later, and this is {driver}"


def builds_for(machine: Machine) -> list[str]:
    """Returns those of torch's builds that the machine's driver can run, the best first."""
    return [cuda for cuda in BUILDS if not why_driver_is_too_old(cuda, machine)]


def check_needs(run: Run, machine: Machine, runtime: RuntimeFacts) -> None:
    """Raises RunFailure if a run on a GPU lacks a plugin, a GPU that is new enough, or a tool of the host."""
    assert run.lock
    if run.device != "cuda" or not run.loads_weights:
        return
    for rule in run.rules:
        if rule.plugin and rule.plugin not in run.lock.pins:
            raise RunFailure("skipped", f"{rule.reason} Pin a plugin for it under `packages`, such as {rule.plugin}.")
    reason = _why_gpu_is_unfit(run, run.lock, machine)
    compiles_kernels = not run.lock.programs
    if not reason and run.variant.engine_row.serving and compiles_kernels and isinstance(runtime, Runtime):
        reason = runtime.lacking_tools(run.lock)
    if reason:
        raise RunFailure("skipped", reason, elsewhere=True)


def _why_gpu_is_unfit(run: Run, lock: Lock, machine: Machine) -> str | None:
    """Returns why the GPU's compute capability doesn't suit the run's CUDA, engine or dtype, if it doesn't."""
    if not machine.gpus:
        return None
    gpu = machine.gpus[0]
    reported = gpu.get("capability")
    if not reported:
        # An old nvidia-smi doesn't tell it.
        return None
    capability = Version(reported)
    opening = f"the {gpu['name']} has compute capability {reported}"

    if lock.cuda:
        first_cuda = _highest_need(FIRST_CUDA, capability)
        if Version(lock.cuda) < first_cuda:
            return f"{opening}, which needs a torch for CUDA {first_cuda} or later, and this one is for {lock.cuda}"
        least_capability = _highest_need(LEAST_CAPABILITY, Version(lock.cuda))
        if capability < least_capability:
            return f"{opening}, and CUDA {lock.cuda} needs {least_capability}"
    for rule in run.rules:
        if rule.capability and capability < Version(rule.capability):
            return f"{opening}, and {rule.package} needs {rule.capability}"
    uses_bfloat16 = "bfloat16" in (run.dtype, run.settings.get("autocast"))
    if uses_bfloat16 and capability < Version(BFLOAT16_CAPABILITY):
        return f"{opening}, and bfloat16 needs {BFLOAT16_CAPABILITY}"
    return None


def _highest_need(needs_since: Mapping[str, str], version: Version) -> Version:
    """Returns the highest value among the rows of a table that start at or below this version, or else 0."""
    needs = [Version(need) for since, need in needs_since.items() if Version(since) <= version]
    return max(needs, default=Version("0"))


def check_wheels(request: LockRequest, target: Target) -> None:
    """Raises RunFailure if the request needs a package for which the spec would have to give a wheel."""
    for name in NEED_A_WHEEL:
        if name in request.extras and not target.wheel_of(name) and not target.indexes:
            raise RunFailure(
                "skipped",
                f"it needs {name}, which the index has only as a source that this tool can't build. Give a wheel "
                "for its torch and CUDA under `wheels`, or an `environment` that has it",
            )
