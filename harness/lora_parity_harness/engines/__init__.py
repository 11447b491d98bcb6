"""The engines. Differences between their releases stay in this package.

The orchestrator imports each engine's module too, so a module imports torch and its engine only inside functions.
"""

from __future__ import annotations

import importlib

from lora_parity_harness.engines.base import LoadedEngine, Unavailable
from lora_parity_harness.protocol import Setup


def start(setup: Setup) -> LoadedEngine:
    """Starts the engine whose module the setup names."""
    if setup.device == "cuda" and setup.weights:
        _require_gpu(setup.cuda)
    module = importlib.import_module(setup.module)
    engine: LoadedEngine = module.start(setup)
    return engine


def _require_gpu(cuda: str | None) -> None:
    """Raises an error unless torch sees a GPU, and is built for the given CUDA if there is one."""
    import torch

    if cuda and torch.version.cuda != cuda:
        raise RuntimeError(f"CUDA {cuda} was asked for, but torch {torch.__version__} has CUDA {torch.version.cuda}")
    # is_available() would initialise CUDA here, and the engines' forked workers could not use it afterwards.
    if not torch.cuda.device_count():
        raise Unavailable(f"torch {torch.__version__} (CUDA {torch.version.cuda}) finds no GPU that it can use")
