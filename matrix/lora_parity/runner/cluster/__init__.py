"""Runs engines on the nodes of a Ray cluster, which share no file. Records are stored by the driver alone."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from typing import Any

from lora_parity.core.errors import JobError


def set_up_ray() -> None:
    """Ray reads its variables as it is imported, so this comes first."""
    if importlib.util.find_spec("ray") is None:
        raise JobError("The executor is ray, but Ray is not installed. Install `lora-parity[ray]`, on every node too.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not os.environ.get("RAY_ADDRESS"):
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """The caller's own connection; else the cluster at RAY_ADDRESS; else a new one on this machine alone."""
    import ray

    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    own: dict[str, Any] = {} if address else {"include_dashboard": False}
    try:
        ray.init(address or "local", log_to_driver=False, logging_level=logging.ERROR, **own)
    except (OSError, RuntimeError, ValueError) as error:
        raise JobError(f"Ray could not be joined{f' at {address}' if address else ''}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
