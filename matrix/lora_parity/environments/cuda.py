"""Picks torch's build and the engine's wheel for the CUDA that an entry asks for."""

from __future__ import annotations

import contextlib
import dataclasses

from packaging.version import Version

from lora_parity.environments.lock import Lock, Target, cuda_of
from lora_parity.environments.quirks import quirks
from lora_parity.environments.resolve import Resolver, Wish
from lora_parity.environments.uv import UvError
from lora_parity.errors import RunFailure
from lora_parity.spec.versions import cuda_tag


def for_cuda(resolver: Resolver, wish: Wish, lock: Lock, cuda: str, label: str) -> Lock:
    """`lock` is what the wish resolves to as it is. Its torch release stays, in another build if need be."""
    if "torch" not in lock.pins:
        return lock
    torch = Version(lock.pins["torch"]).public
    if not lock.target.indexes:
        # No other index has the engine's wheels, so this is known before PyTorch's is asked.
        _check_engines(resolver, wish, lock, cuda)
    if lock.cuda != cuda:
        lock = _with_other_torch(resolver, wish, lock, torch, cuda, label)
    _check_engines(resolver, wish, lock, cuda)
    return lock


def _with_other_torch(resolver: Resolver, wish: Wish, lock: Lock, torch: str, cuda: str, label: str) -> Lock:
    """From the spec's own indexes, or else from PyTorch's."""
    undated = (*quirks().built_with_torch, *_cuda_wheels(wish))
    # Named in full, or the resolver would fall back on the plain build where the other one's libraries are undated.
    also = (*wish.also, f"torch=={torch}+{cuda_tag(cuda)}")
    wish = dataclasses.replace(wish, pins=wish.pins | {"torch": torch}, undated=undated, also=also)
    label = f"{label} for CUDA {cuda}"
    if lock.target.indexes:
        with contextlib.suppress(RunFailure):
            return resolver.lock(wish, [lock.target], label)
    try:
        return resolver.lock(wish, [dataclasses.replace(lock.target, torch_backend=cuda_tag(cuda))], label)
    except RunFailure as failure:
        if failure.status == "unresolvable" or "--torch-backend" in failure.reason:
            raise RunFailure("unresolvable", f"no build of torch {torch} for CUDA {cuda} fits: {failure}") from failure
        reason = f"the index's torch {torch} is for CUDA {lock.cuda}, and PyTorch's own index did not answer"
        raise RunFailure("not_run", f"{reason}. Give a mirror of it under `indexes`.") from failure


def _cuda_wheels(wish: Wish) -> list[str]:
    return [name for engine in wish.engines for name in quirks().engines[engine].cuda_wheels]


def _check_engines(resolver: Resolver, wish: Wish, lock: Lock, cuda: str) -> None:
    """Builds for one major release of CUDA work together. A wheel that the spec brings is taken on trust."""
    for name in _cuda_wheels(wish):
        if name not in lock.pins or lock.target.wheel_of(name) or "+git." in lock.pins[name]:
            continue
        built = cuda_of({"torch": lock.pins[name]}) or _default_cuda(resolver, lock)
        if built and Version(built).major != Version(cuda).major:
            raise RunFailure(
                "unresolvable",
                f"{name} {lock.pins[name]} is built for CUDA {Version(built).major}, not {cuda}. If its makers publish "
                f"a {cuda_tag(cuda)} build, give it under `wheels` or `indexes`.",
            )


def _default_cuda(resolver: Resolver, lock: Lock) -> str | None:
    if "+" not in lock.pins["torch"]:
        return lock.cuda
    try:
        plain = Target(lock.target.python, lock.target.platform)
        return cuda_of(resolver.torch_alone(Version(lock.pins["torch"]).public, plain))
    except UvError:
        return None
