"""Small patches that let the engines' GPU wheels start on a CPU. None touches how an adapter is applied."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
import types
from pathlib import Path
from typing import Any, Callable

VLLM_PLATFORM = "vllm.platforms.cpu.CpuPlatform"
PLUGIN_VARIABLE = "CPU_PLATFORM_PLUGIN"


def vllm_platform() -> str:
    """The entry point that `vllm_cpu_platform` registers."""
    return VLLM_PLATFORM


def vllm_cpu_platform(_kernels: str | None) -> None:
    """Selects the CPU through a platform plugin, here and in the processes that vLLM starts."""
    if PLUGIN_VARIABLE not in os.environ:
        folder = os.environ[PLUGIN_VARIABLE] = tempfile.mkdtemp(prefix="vllm-plugin-")
        info = Path(folder, "lora_parity_cpu-0.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lora-parity-cpu\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nlora_parity = {__name__}:vllm_platform\n")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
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
    """Gives the CPU stand-in for a Triton kernel the signature with which it is called."""
    import torch
    from vllm.utils import cpu_triton_utils

    def compute(*args: Any, **kwargs: Any) -> None:
        _, _, starts, positions, table, _, slots, *rest = args
        block_size = rest[0] if rest else kwargs["KV_CACHE_BLOCK_SIZE"]
        torch.ops._C.compute_slot_mapping_kernel_impl(starts, positions, table, slots, block_size)

    cpu_triton_utils._compute_slot_mapping_kernel_impl = compute


def no_pinned_memory(_kernels: str | None) -> None:
    """Pinning memory needs a GPU driver, and only speeds up copies to the GPU."""
    import torch

    def unpinned(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def call(*args: Any, **kwargs: Any) -> Any:
            kwargs.pop("pin_memory", None)
            return make(*args, **kwargs)

        return call

    torch.Tensor.pin_memory = lambda tensor, *_args, **_kwargs: tensor
    for name in ("tensor", "zeros", "empty", "arange", "full"):
        setattr(torch, name, unpinned(getattr(torch, name)))


def sglang_kernel_names(_kernels: str | None) -> None:
    """SGLang imports its CPU kernels by name even where it uses torch's own operators instead."""

    def lookup(name: str) -> Callable[..., Any]:
        if not name.endswith("_cpu"):
            raise AttributeError(name)

        def absent(*_args: Any, **_kwargs: Any) -> Any:
            raise NotImplementedError(f"SGLang's CPU kernel {name} is not installed")

        return absent

    module = types.ModuleType("sgl_kernel")
    vars(module)["__getattr__"] = lookup
    sys.modules["sgl_kernel"] = module


SHIMS = (vllm_cpu_platform, vllm_avx2_kernels, vllm_slot_mapping, no_pinned_memory, sglang_kernel_names)
