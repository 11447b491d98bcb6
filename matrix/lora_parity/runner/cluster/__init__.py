"""Runs engines on the nodes of a Ray cluster, which share no file. Records are stored by the driver alone."""

import contextlib
import importlib.util
import logging
import os
from collections.abc import Iterator

from lora_parity.core.errors import JobError


def set_up_ray() -> None:
    """Sets the variables that Ray reads as it is imported. Raises JobError if Ray is not installed."""
    if importlib.util.find_spec("ray") is None:
        raise JobError("The executor is ray, but Ray is not installed. Install `lora-parity[ray]`, on every node too.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not os.environ.get("RAY_ADDRESS"):
        # Despite its name, this is what keeps Ray on loopback on Linux too.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Keeps this process connected to Ray for the length of the block.

    It uses the caller's own connection; else the cluster at RAY_ADDRESS; else a new one on this machine alone.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS")
    try:
        if address:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        else:
            ray.init("local", log_to_driver=False, logging_level=logging.ERROR, include_dashboard=False)
    except (OSError, RuntimeError, ValueError) as error:
        where = f" at {address}" if address else ""
        raise JobError(f"Ray could not be joined{where}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
