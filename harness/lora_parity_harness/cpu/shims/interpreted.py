"""Patches that send the engines down their GPU code, whose Triton kernels then run in Triton's interpreter.

None changes a kernel's source. The interpreter runs each program of a grid as a Python call, so some choose larger
blocks, as the engines' own tuning files do for each GPU.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import sys
from pathlib import Path
from typing import Any, Callable

from . import operators

#: Names the file to which each kernel's name is added as it is launched.
LAUNCHES_VARIABLE = "TRITON_LAUNCHES"
#: The most rows and columns of a block. Triton takes tensors of up to 2**20 values.
MOST_ROWS, MOST_COLUMNS = 128, 2048


class ShimError(Exception):
    """A shim failed, which says nothing about the engine."""


def _block(size: int, most: int) -> int:
    return min(most, max(16, 1 << (size - 1).bit_length()))


def _replace(module: str, name: str, new: Callable[..., Any]) -> None:
    """Also where other modules have imported it already. Without a GPU, the module may not have defined it."""
    home = importlib.import_module(module)
    original, package = getattr(home, name, new), module.partition(".")[0]
    loaded = [other for key, other in sys.modules.items() if key.startswith(f"{package}.")]
    for other in [home, *(other for other in loaded if vars(other).get(name) is original)]:
        setattr(other, name, new)


def _module_named(package: str, name: str) -> str:
    """For one that releases keep in different places."""
    root = Path(str(importlib.import_module(package).__file__)).parent
    return ".".join(next(root.rglob(f"{name}.py")).relative_to(root.parent).with_suffix("").parts)


def triton_interpreter(_kernels: str | None) -> None:
    """Lets vLLM use Triton without a driver, notes which kernels run, and spares the interpreter idle work."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from triton.runtime import interpreter

    # It would look for overflow in each integer operation, and then say nothing unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    launch, patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[str] = set()

    def patch_once(function: Any) -> Any:
        """It would patch the whole language again for each function that a kernel calls."""
        first = function.__module__ not in patched
        patched.add(function.__module__)
        return patch(function) if first else None

    def noted(executor: Any, *args: Any, **kwargs: Any) -> Any:
        patched.clear()
        launch(executor, *args, **kwargs)
        if path := os.environ.get(LAUNCHES_VARIABLE):
            with open(path, "a", encoding="utf-8") as file:
                file.write(f"{executor.fn.__name__}\n")

    interpreter.GridExecutor.__call__, interpreter._patch_lang = noted, patch_once


def vllm_gpu_lora(_kernels: str | None) -> None:
    """Has the CPU platform apply adapters with the class that a GPU uses."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_punica_wrapper = classmethod(lambda _: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU")


def vllm_lora_blocks(_kernels: str | None) -> None:
    """Larger blocks for the LoRA kernels, and no split of their sums among programs."""
    from vllm.lora.ops.triton_ops.utils import get_lora_op_configs as original

    def configs(op_type: str, *args: Any, **sizes: Any) -> dict[str, Any]:
        chosen = dict(original(op_type, *args, **sizes))
        wide, narrow = _block(sizes["hidden_size"], MOST_COLUMNS), _block(sizes["rank"], MOST_ROWS)
        if op_type == "shrink":
            chosen.update(block_m=_block(sizes["batch"], MOST_ROWS), block_n=narrow, block_k=wide, split_k=1)
        elif op_type == "expand":
            chosen.update(block_m=_block(sizes["batch"], MOST_ROWS), block_n=wide, block_k=narrow)
        return chosen

    _replace("vllm.lora.ops.triton_ops.utils", "get_lora_op_configs", configs)


def vllm_any_float16(_kernels: str | None) -> None:
    """vLLM refuses float16 for families whose real weights overflow it, such as Gemma. A miniature's don't."""
    from vllm.config import model

    model._FLOAT16_NOT_SUPPORTED_MODELS.clear()


def vllm_torch_rope(_kernels: str | None) -> None:
    """vLLM's own rotary embedding in torch. Its CPU kernel takes whole heads, and latent attention rotates a part."""
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native


def vllm_triton_attention(_kernels: str | None) -> None:
    """The CPU platform would take its own attention kernel, whichever is asked for. Tiles are those of an A100."""
    import torch
    from vllm.platforms.cpu import CpuPlatform

    def chosen(_platform: Any, selected_backend: Any, *_args: Any, **_kwargs: Any) -> str:
        if selected_backend.name != "TRITON_ATTN":
            raise ShimError(f"{selected_backend.name} attention is not written in Triton, so it can't be interpreted")
        return str(selected_backend.get_path())

    CpuPlatform.get_attn_backend_cls = classmethod(chosen)
    torch.cuda.get_device_capability = lambda _device=None: (8, 0)


def vllm_triton_experts(_kernels: str | None) -> None:
    """Lets vLLM choose its Triton kernel for the experts, which it would take only on a GPU."""
    import torch
    from vllm.model_executor.layers.fused_moe.oracle import unquantized
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))
    unquantized.current_platform = type(unquantized.current_platform)()
    unquantized.current_platform.is_cpu = lambda: False
    torch.accelerator.current_device_index = lambda: 0
    experts = importlib.import_module(_module_named("vllm", "triton_moe")).TritonExperts
    experts._supports_current_device = staticmethod(lambda: True)


def vllm_swiglu(_kernels: str | None) -> None:
    """vLLM calls this operator directly, and not through a function that could be replaced."""
    import torch

    torch.ops._C.swigluoai_and_mul = operators.swigluoai_and_mul


def sglang_lora_blocks(_kernels: str | None) -> None:
    """Larger blocks for the chunked LoRA kernels, in place of those that SGLang looks up by the GPU's name."""

    def shrink(K: int, R: int, num_slices: int, chunk_size: int) -> dict[str, int]:
        return {"BLOCK_N": _block(R * num_slices, MOST_ROWS), "BLOCK_K": _block(K, MOST_COLUMNS)}

    def expand(K: int, R: int, num_slices: int, chunk_size: int) -> dict[str, int]:
        return {"BLOCK_N": _block(K, MOST_COLUMNS), "BLOCK_K": _block(R, MOST_ROWS)}

    module = _module_named("sglang", "lora_tuning_config")
    _replace(module, "get_lora_shrink_config", shrink)
    _replace(module, "get_lora_expand_config", expand)


def sglang_moe_blocks(_kernels: str | None) -> None:
    """SGLang's default blocks for the experts' kernel, since it looks tuned ones up by the GPU's name."""
    _replace(_module_named("sglang", "fused_moe_triton_config"), "get_moe_configs", lambda *_args, **_kwargs: None)


def sglang_moe_lora_call(_kernels: str | None) -> None:
    """Calls the functions that launch the experts' LoRA kernel directly. SGLang registers them only for GPUs."""
    module = _module_named("sglang", "fused_moe_lora_kernel")
    for name in ("fused_moe_lora", "fused_moe_lora_shrink", "fused_moe_lora_expand"):
        _replace(module, name, getattr(importlib.import_module(module), f"_{name}"))


def stand_in(module: str, name: str, function: Callable[..., None], _kernels: str | None) -> None:
    """Puts a function of `operators` in the place of a CUDA operator."""

    def call(*args: Any, **kwargs: Any) -> None:
        try:
            function(*args, **kwargs)
        except Exception as error:
            raise ShimError(f"the stand-in for {name} failed: {error!r}") from error

    _replace(module, name, call)


SHIMS = (
    triton_interpreter,
    vllm_gpu_lora,
    vllm_lora_blocks,
    vllm_any_float16,
    vllm_torch_rope,
    vllm_triton_attention,
    vllm_triton_experts,
    vllm_swiglu,
    sglang_lora_blocks,
    sglang_moe_blocks,
    sglang_moe_lora_call,
)
