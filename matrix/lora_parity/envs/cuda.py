"""Turns a lock into one for the CUDA that an entry asks for, and checks that its engines are built for that."""

import contextlib
import dataclasses

from packaging.version import Version

from lora_parity.core.engines import families
from lora_parity.core.errors import RunFailure
from lora_parity.envs.lock import Lock, cuda_of
from lora_parity.envs.quirks import quirks
from lora_parity.envs.resolve import LockRequest, Resolver
from lora_parity.spec.versions import cuda_tag


def for_cuda(resolver: Resolver, request: LockRequest, lock: Lock, cuda: str, label: str) -> Lock:
    """Returns a lock for this CUDA, given the `lock` that the request resolves to as it is. Raises RunFailure.

    The torch release stays, in another build if need be.
    """
    if "torch" not in lock.pins:
        return lock
    if not lock.target.indexes:
        # No other index has the engine's wheels, so this is known before PyTorch's is asked.
        _check_engine_builds(resolver, request, lock, cuda)
    if lock.cuda != cuda:
        lock = _with_torch_for(resolver, request, lock, cuda, label)
    _check_engine_builds(resolver, request, lock, cuda)
    return lock


def _with_torch_for(resolver: Resolver, request: LockRequest, lock: Lock, cuda: str, label: str) -> Lock:
    """Returns a lock with torch's build for this CUDA, from the spec's own indexes or else from PyTorch's."""
    torch = Version(lock.pins["torch"]).public
    request = dataclasses.replace(
        request,
        pins=request.pins | {"torch": torch},
        undated=(*quirks().built_with_torch, *_cuda_wheels(request)),
        # Named in full, or uv would fall back on the plain build where the other one's libraries are undated.
        also=(*request.also, f"torch=={torch}+{cuda_tag(cuda)}"),
    )
    label = f"{label} for CUDA {cuda}"
    if lock.target.indexes:
        with contextlib.suppress(RunFailure):
            return resolver.lock(request, [lock.target], label)
    with_pytorch_index = dataclasses.replace(lock.target, torch_backend=cuda_tag(cuda))
    try:
        return resolver.lock(request, [with_pytorch_index], label)
    except RunFailure as failure:
        # uv names the option when it knows no such build.
        if failure.status == "unresolvable" or "--torch-backend" in failure.reason:
            raise RunFailure("unresolvable", f"no build of torch {torch} for CUDA {cuda} fits: {failure}") from failure
        reason = f"the index's torch {torch} is for CUDA {lock.cuda}, and PyTorch's own index did not answer"
        raise RunFailure("not_run", f"{reason}. Give a mirror of it under `indexes`.") from failure


def _cuda_wheels(request: LockRequest) -> list[str]:
    """Returns the engines' packages that are built for one major release of CUDA."""
    packages: list[str] = []
    for engine in request.engines:
        packages += families()[engine].cuda_wheels
    return packages


def _check_engine_builds(resolver: Resolver, request: LockRequest, lock: Lock, cuda: str) -> None:
    """Raises RunFailure if an engine is built for another major release of CUDA. Builds for the same work together.

    A commit, or a wheel that the spec brings, is taken on trust.
    """
    for package in _cuda_wheels(request):
        pin = lock.pins.get(package)
        if pin is None or "+git." in pin or lock.target.wheel_of(package):
            continue
        # An engine's build tag reads like torch's. Without one, it is built for the same CUDA as the index's torch.
        built_for = cuda_of({"torch": pin}) or resolver.default_cuda(lock)
        if built_for and Version(built_for).major != Version(cuda).major:
            raise RunFailure(
                "unresolvable",
                f"{package} {pin} is built for CUDA {Version(built_for).major}, not {cuda}. If its makers publish "
                f"a {cuda_tag(cuda)} build, give it under `wheels` or `indexes`.",
            )
