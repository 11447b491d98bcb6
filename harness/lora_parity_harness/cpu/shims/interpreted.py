"""These shims send the engines down their GPU code, whose Triton kernels then run in Triton's interpreter.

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

#: This environment variable names the file to which each kernel's name is added as it is launched.
LAUNCHES_VARIABLE = "TRITON_LAUNCHES"
#: The most rows and columns of a block. Triton takes tensors of up to 2**20 values.
MOST_ROWS = 128
MOST_COLUMNS = 2048
SMALLEST_BLOCK = 16


class ShimError(Exception):
    """A shim failed, which says nothing about the engine."""


class LaunchLog:
    """The file to which the interpreter adds each kernel's name, in this process and in any that it starts later."""

    def __init__(self, file: Path) -> None:
        self._file = file
        os.environ[LAUNCHES_VARIABLE] = str(file)

    def clear(self) -> None:
        self._file.write_text("")

    def kernel_names(self) -> list[str]:
        """Returns the kernels that have run since the log was cleared."""
        return sorted(set(self._file.read_text().split()))


def _block_size(size: int, most: int) -> int:
    """Returns the power of two that covers `size`, but no less than SMALLEST_BLOCK and no more than `most`."""
    power_of_two = 1 << (size - 1).bit_length()
    return min(most, max(SMALLEST_BLOCK, power_of_two))


def _replace_function(module_name: str, name: str, replacement: Callable[..., Any]) -> None:
    """Replaces a function in its module, and in each module of the same package that has imported it already."""
    defining_module = importlib.import_module(module_name)
    # Without a GPU, the module may not have defined the function.
    original = getattr(defining_module, name, replacement)
    package = module_name.partition(".")[0]
    package_modules = [module for full_name, module in sys.modules.items() if full_name.startswith(f"{package}.")]
    importers = [module for module in package_modules if vars(module).get(name) is original]
    for module in [defining_module, *importers]:
        setattr(module, name, replacement)


def _find_module(package: str, name: str) -> str:
    """Returns the full name of a module that releases keep in different places within a package."""
    package_file = importlib.import_module(package).__file__
    package_folder = Path(str(package_file)).parent
    module_file = next(package_folder.rglob(f"{name}.py"))
    module_path = module_file.relative_to(package_folder.parent).with_suffix("")
    return ".".join(module_path.parts)


def triton_interpreter(_kernels: str | None) -> None:
    """Lets vLLM use Triton without a driver, notes which kernels run, and spares the interpreter idle work."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from triton.runtime import interpreter

    # The interpreter would look for overflow in each integer operation, and then say nothing unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    launch = interpreter.GridExecutor.__call__
    patch_language = interpreter._patch_lang
    patched_modules: set[str] = set()

    def patch_once(function: Any) -> Any:
        """Patches Triton's language once for each module in a launch, not again for each function that is called."""
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def noted(executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Launches a kernel, and adds its name to the file of launches."""
        patched_modules.clear()
        launch(executor, *args, **kwargs)
        launches_file = os.environ.get(LAUNCHES_VARIABLE)
        if launches_file:
            with open(launches_file, "a", encoding="utf-8") as file:
                file.write(f"{executor.fn.__name__}\n")

    interpreter.GridExecutor.__call__ = noted
    interpreter._patch_lang = patch_once


def vllm_gpu_lora(_kernels: str | None) -> None:
    """Has the CPU platform apply adapters with the class that a GPU uses."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_punica_wrapper = classmethod(lambda _: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU")


def vllm_lora_blocks(_kernels: str | None) -> None:
    """Gives vLLM's LoRA kernels larger blocks, and keeps them from splitting their sums among programs."""
    from vllm.lora.ops.triton_ops.utils import get_lora_op_configs as original

    def configs(op_type: str, *args: Any, **sizes: Any) -> dict[str, Any]:
        config = dict(original(op_type, *args, **sizes))
        hidden_block = _block_size(sizes["hidden_size"], MOST_COLUMNS)
        rank_block = _block_size(sizes["rank"], MOST_ROWS)
        if op_type == "shrink":
            token_block = _block_size(sizes["batch"], MOST_ROWS)
            config.update(block_m=token_block, block_n=rank_block, block_k=hidden_block, split_k=1)
        elif op_type == "expand":
            token_block = _block_size(sizes["batch"], MOST_ROWS)
            config.update(block_m=token_block, block_n=hidden_block, block_k=rank_block)
        return config

    _replace_function("vllm.lora.ops.triton_ops.utils", "get_lora_op_configs", configs)


def vllm_any_float16(_kernels: str | None) -> None:
    """Lets vLLM run every family of models in float16.

    It refuses that for families whose real weights overflow it, such as Gemma. A miniature's weights don't.
    """
    from vllm.config import model

    model._FLOAT16_NOT_SUPPORTED_MODELS.clear()


def vllm_torch_rope(_kernels: str | None) -> None:
    """Has vLLM use its own rotary embedding in torch.

    Its CPU kernel takes whole heads, and latent attention rotates only a part of each.
    """
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native


def vllm_triton_attention(_kernels: str | None) -> None:
    """Has the CPU platform use Triton's attention. It would take its own kernel, whichever is asked for."""
    import torch
    from vllm.platforms.cpu import CpuPlatform

    def chosen(_platform: Any, selected_backend: Any, *_args: Any, **_kwargs: Any) -> str:
        if selected_backend.name != "TRITON_ATTN":
            raise ShimError(f"{selected_backend.name} attention is not written in Triton, so it can't be interpreted")
        return str(selected_backend.get_path())

    CpuPlatform.get_attn_backend_cls = classmethod(chosen)
    # The kernel's tiles are then those of an A100.
    torch.cuda.get_device_capability = lambda _device=None: (8, 0)


def vllm_triton_experts(_kernels: str | None) -> None:
    """Lets vLLM choose its Triton kernel for the experts, which it would take only on a GPU."""
    import torch
    from vllm.model_executor.layers.fused_moe.oracle import unquantized
    from vllm.v1.worker.workspace import init_workspace_manager

    init_workspace_manager(torch.device("cpu"))
    # The module that chooses the kernel gets a platform object to itself, so the rest of vLLM still sees a CPU.
    platform_class = type(unquantized.current_platform)
    unquantized.current_platform = platform_class()
    unquantized.current_platform.is_cpu = lambda: False
    torch.accelerator.current_device_index = lambda: 0
    triton_moe = importlib.import_module(_find_module("vllm", "triton_moe"))
    triton_moe.TritonExperts._supports_current_device = staticmethod(lambda: True)


def vllm_swiglu(_kernels: str | None) -> None:
    """Puts the stand-in for gpt-oss's activation among torch's operators.

    vLLM calls this operator directly, and not through a function that could be replaced.
    """
    import torch

    torch.ops._C.swigluoai_and_mul = operators.swigluoai_and_mul


def sglang_lora_blocks(_kernels: str | None) -> None:
    """Gives SGLang's chunked LoRA kernels larger blocks, in place of those that it looks up by the GPU's name."""

    # The parameters have SGLang's names: K is the module's width, and R is the rank.
    def shrink(K: int, R: int, num_slices: int, chunk_size: int) -> dict[str, int]:
        return {"BLOCK_N": _block_size(R * num_slices, MOST_ROWS), "BLOCK_K": _block_size(K, MOST_COLUMNS)}

    def expand(K: int, R: int, num_slices: int, chunk_size: int) -> dict[str, int]:
        return {"BLOCK_N": _block_size(K, MOST_COLUMNS), "BLOCK_K": _block_size(R, MOST_ROWS)}

    module_name = _find_module("sglang", "lora_tuning_config")
    _replace_function(module_name, "get_lora_shrink_config", shrink)
    _replace_function(module_name, "get_lora_expand_config", expand)


def sglang_moe_blocks(_kernels: str | None) -> None:
    """Has SGLang use its default blocks for the experts' kernel, since it looks tuned ones up by the GPU's name."""
    module_name = _find_module("sglang", "fused_moe_triton_config")
    _replace_function(module_name, "get_moe_configs", lambda *_args, **_kwargs: None)


def sglang_moe_lora_call(_kernels: str | None) -> None:
    """Calls the functions that launch the experts' LoRA kernel directly. SGLang registers them only for GPUs."""
    module_name = _find_module("sglang", "fused_moe_lora_kernel")
    module = importlib.import_module(module_name)
    for name in ("fused_moe_lora", "fused_moe_lora_shrink", "fused_moe_lora_expand"):
        launcher = getattr(module, f"_{name}")
        _replace_function(module_name, name, launcher)


def replace_operator(stand_in: operators.OperatorStandIn, _kernels: str | None) -> None:
    """Puts a function of `operators` in the place of a CUDA operator. Its errors are marked as the shim's."""

    def call(*args: Any, **kwargs: Any) -> None:
        try:
            stand_in.function(*args, **kwargs)
        except Exception as error:
            raise ShimError(f"the stand-in for {stand_in.name} failed: {error!r}") from error

    _replace_function(stand_in.module, stand_in.name, call)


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
