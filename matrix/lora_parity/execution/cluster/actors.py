"""Calls a node's actor, and words Ray's errors as this tool's."""

from __future__ import annotations

import contextlib
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lora_parity.errors import RunFailure
from lora_parity.execution.cluster.node import Node
from lora_parity.execution.executor import PlaceLost
from lora_parity.spec.schema import SpecFile

STOP_SECONDS = 30


class Actor:
    """`resources` are what Ray sets aside for it."""

    def __init__(self, node: str, file: SpecFile, resources: dict[str, float], **flags: bool) -> None:
        self.node = node
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        remote: Any = ray.remote(Node)
        self._handle = remote.options(scheduling_strategy=there, max_concurrency=2, **resources).remote(file, **flags)

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises PlaceLost or RunFailure."""
        try:
            return ray.get(getattr(self._handle, method).remote(*arguments))
        except RayTaskError as error:
            if isinstance(error.cause, RunFailure):
                raise error.cause from None
            raise RunFailure("not_run", f"node {self.node[:8]} failed: {error.cause}") from error
        except RayError as error:
            cause = next((line for line in reversed(str(error).splitlines()) if "Error: " in line), "")
            raise PlaceLost(f"its worker on node {self.node[:8]} was lost{cause and f' ({cause[:200]})'}") from error

    def end(self, *, lost: bool = False) -> None:
        with contextlib.suppress(RayError):
            if not lost:
                ray.get(self._handle.stop.remote(), timeout=STOP_SECONDS)
        ray.kill(self._handle)
