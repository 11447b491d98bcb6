"""These small shims let the engines' GPU wheels start on a CPU. None touches how an adapter is applied."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, Callable

VLLM_PLATFORM = "vllm.platforms.cpu.CpuPlatform"
#: This environment variable names the plugin's folder, so that child processes use the same one.
PLUGIN_VARIABLE = "CPU_PLATFORM_PLUGIN"


def vllm_platform() -> str:
    """Returns the name of vLLM's class for the CPU. vLLM calls this as the entry point of the platform plugin."""
    return VLLM_PLATFORM


def _write_plugin(folder: str) -> None:
    """Writes the metadata of a package whose only content is the entry point `vllm_platform`."""
    metadata = Path(folder, "lora_parity_cpu-0.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: lora-parity-cpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nlora_parity = {__name__}:vllm_platform\n")


def _append_to_python_path(folder: str) -> None:
    python_path = os.environ.get("PYTHONPATH")
    if python_path:
        os.environ["PYTHONPATH"] = python_path + os.pathsep + folder
    else:
        os.environ["PYTHONPATH"] = folder


def vllm_cpu_platform(_kernels: str | None) -> None:
    """Selects the CPU through a platform plugin, here and in the processes that vLLM starts."""
    if PLUGIN_VARIABLE not in os.environ:
        folder = tempfile.mkdtemp(prefix="vllm-plugin-")
        os.environ[PLUGIN_VARIABLE] = folder
        _write_plugin(folder)
        _append_to_python_path(folder)
    sys.path.append(os.environ[PLUGIN_VARIABLE])


def vllm_avx2_kernels(kernels: str | None) -> None:
    """Registers the compiled kernels, whichever instruction set vLLM would look for on this processor."""
    import torch

    torch.ops.load_library(kernels)
    for name in ("_C", "_C_AVX2", "_C_AVX512"):
        sys.modules[f"vllm.{name}"] = types.ModuleType(f"vllm.{name}")
    # The AMX code paths call kernels that an AVX2 build lacks.
    torch.cpu._is_amx_tile_supported = lambda: False


def vllm_slot_mapping(_kernels: str | None) -> None:
    """Gives vLLM's CPU version of the Triton kernel for slot mapping the signature with which it is called."""
    import torch
    from vllm.utils import cpu_triton_utils

    def compute(*args: Any, **kwargs: Any) -> None:
        _, _, query_starts, positions, block_table, _, slot_mapping, *further = args
        block_size = further[0] if further else kwargs["KV_CACHE_BLOCK_SIZE"]
        torch.ops._C.compute_slot_mapping_kernel_impl(query_starts, positions, block_table, slot_mapping, block_size)

    cpu_triton_utils._compute_slot_mapping_kernel_impl = compute


def vllm_inspect_here(_kernels: str | None) -> None:
    """Has vLLM look at a model's class in this process, which saves importing all of vLLM in another one.

    vLLM starts that other process only so that the look doesn't initialise CUDA.
    """
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def _without_pinning(make_tensor: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a version of a function of torch that ignores the keyword `pin_memory`."""

    @functools.wraps(make_tensor)
    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        return make_tensor(*args, **kwargs)

    return call


def no_pinned_memory(_kernels: str | None) -> None:
    """Stops torch from pinning memory, which needs a GPU driver and only speeds up copies to the GPU."""
    import torch

    torch.Tensor.pin_memory = lambda tensor, *_args, **_kwargs: tensor
    for name in ("tensor", "zeros", "empty", "arange", "full"):
        original = getattr(torch, name)
        setattr(torch, name, _without_pinning(original))


def sglang_kernel_names(_kernels: str | None) -> None:
    """Provides a module `sgl_kernel` whose CPU kernels can be imported, but raise an error when they are called.

    SGLang imports those kernels by name even where it uses torch's own operators instead.
    """

    def lookup(name: str) -> Callable[..., Any]:
        if not name.endswith("_cpu"):
            raise AttributeError(name)

        def absent(*_args: Any, **_kwargs: Any) -> Any:
            raise NotImplementedError(f"SGLang's CPU kernel {name} is not installed")

        return absent

    module = types.ModuleType("sgl_kernel")
    vars(module)["__getattr__"] = lookup
    sys.modules["sgl_kernel"] = module


SHIMS = (
    vllm_cpu_platform,
    vllm_avx2_kernels,
    vllm_slot_mapping,
    vllm_inspect_here,
    no_pinned_memory,
    sglang_kernel_names,
)
