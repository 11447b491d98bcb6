"""The patches that let the engines run on a CPU. Each cell lists the ones that it ran with.

This package imports nothing else of the harness, so that a copy works alone.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from . import delta_net, interpreted, native, network, operators

SHIMS = {shim.__name__: shim for shim in (*native.SHIMS, *interpreted.SHIMS, delta_net.vllm_delta_net)}
SHIMS[network.vllm_loopback.__name__] = network.vllm_loopback
SHIMS |= {name: functools.partial(interpreted.stand_in, *place) for name, place in operators.STAND_INS.items()}


def apply(names: Iterable[str], kernels: str | None) -> None:
    """`kernels` is the library that `vllm_kernels` compiles."""
    # The interpreter must be in place before an engine is imported.
    for name in sorted(names, key=lambda name: SHIMS[name] is not interpreted.triton_interpreter):
        try:
            SHIMS[name](kernels)
        except Exception as error:
            raise interpreted.ShimError(f"{name} doesn't fit this release: {error!r}") from error
