"""Shims are the patches that let the engines run on a CPU. Each cell lists the ones that it ran with.

A shim is a function with one argument: the path of the library that `vllm_kernels` compiles, or None.
This package imports nothing else of the harness, so that a copy works alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from . import delta_net, interpreted, native, network, operators


def _shims_by_name() -> dict[str, Callable[[str | None], None]]:
    shims: dict[str, Callable[[str | None], None]] = {}
    for shim in (*native.SHIMS, *interpreted.SHIMS, delta_net.vllm_delta_net, network.vllm_loopback):
        shims[shim.__name__] = shim
    for name, stand_in in operators.STAND_INS.items():
        shims[name] = functools.partial(interpreted.replace_operator, stand_in)
    return shims


#: Every shim, under the name by which cells and the rules for each release know it.
SHIMS = _shims_by_name()


def apply(names: Iterable[str], kernels: str | None) -> None:
    """Applies the named shims to this process. `kernels` is the library that `vllm_kernels` compiles."""
    for name in sorted(names, key=_turn):
        try:
            SHIMS[name](kernels)
        except Exception as error:
            raise interpreted.ShimError(f"{name} doesn't fit this release: {error!r}") from error


def _turn(name: str) -> int:
    """Returns a shim's place in the order in which they are applied.

    Triton's interpreter must be in place before another shim imports an engine. vLLM's registry imports much that
    other shims change, so it comes last.
    """
    turns = {interpreted.triton_interpreter.__name__: -1, native.vllm_inspect_here.__name__: 1}
    return turns.get(name, 0)
