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

#: torch's builds, the best first.
BUILDS = ("13.0", "12.9", "12.8", "12.6", "11.8")
#: The first CUDA with code for each compute capability; and the oldest capability that each CUDA has code for.
FIRST_CUDA = {"9.0": "11.8", "10.0": "12.8"}
LEAST_CAPABILITY = {"13.0": "7.5"}
BFLOAT16 = "8.0"
#: The types of model whose activations overflow in float16, for which vLLM refuses that.
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
#: The index has only their source, whose build needs torch, nvcc and hours.
NEED_A_WHEEL = ("flash-attn",)


def half_dtype(config: Mapping[str, Any]) -> str:
    return "bfloat16" if config.get("model_type") in NO_FLOAT16 else "float16"


def old_driver(cuda: str | None, machine: Machine) -> str | None:
    """Why this machine's driver can't run that CUDA, if it can't."""
    if not (cuda and machine.gpus):
        return None
    driver = machine.gpus[0]["driver"]
    least = max((least for since, least in quirks().drivers.items() if since <= Version(cuda).major), default=0)
    too_old = driver[:1].isdigit() and int(driver.split(".")[0]) < least
    return f"CUDA {cuda} needs NVIDIA driver {least} or later, and this is {driver}" if too_old else None


def builds_for(machine: Machine) -> list[str]:
    return [cuda for cuda in BUILDS if not old_driver(cuda, machine)]


def _at(table: Mapping[str, str], reached: str) -> Version:
    return max(
        (Version(own) for since, own in table.items() if Version(since) <= Version(reached)), default=Version("0")
    )


def _wrong_gpu(run: Run, lock: Lock, gpu: Mapping[str, Any]) -> str | None:
    """An old nvidia-smi doesn't tell the capability."""
    if not (known := gpu.get("capability")):
        return None
    has, capability = f"the {gpu['name']} has compute capability {known}", Version(known)
    if lock.cuda and Version(lock.cuda) < (first := _at(FIRST_CUDA, known)):
        return f"{has}, which needs a torch for CUDA {first} or later, and this one is for {lock.cuda}"
    if lock.cuda and capability < (least := _at(LEAST_CAPABILITY, lock.cuda)):
        return f"{has}, and CUDA {lock.cuda} needs {least}"
    for rule in run.rules:
        if rule.capability and capability < Version(rule.capability):
            return f"{has}, and {rule.package} needs {rule.capability}"
    if "bfloat16" in (run.dtype, run.settings.get("autocast")) and capability < Version(BFLOAT16):
        return f"{has}, and bfloat16 needs {BFLOAT16}"
    return None


def check_needs(run: Run, machine: Machine, runtime: RuntimeFacts) -> None:
    """Raises RunFailure."""
    assert run.lock
    if run.device != "cuda" or not run.weights:
        return
    for rule in run.rules:
        if rule.plugin and rule.plugin not in run.lock.pins:
            raise RunFailure("skipped", f"{rule.reason} Pin a plugin for it under `packages`, such as {rule.plugin}.")
    reason = _wrong_gpu(run, run.lock, machine.gpus[0]) if machine.gpus else None
    if not reason and run.variant.kind.serving and isinstance(runtime, Runtime):
        reason = runtime.lacking_tools(run.lock)
    if reason:
        raise RunFailure("skipped", reason, elsewhere=True)


def check_wheels(request: LockRequest, target: Target) -> None:
    for name in (name for name in NEED_A_WHEEL if name in request.extras):
        if not (target.wheel_of(name) or target.indexes):
            raise RunFailure(
                "skipped",
                f"it needs {name}, which the index has only as a source that this tool can't build. Give a wheel "
                "for its torch and CUDA under `wheels`, or an `environment` that has it",
            )
