"""Starts and calls a `Node` through Ray, and turns Ray's errors into this tool's."""

import contextlib
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lora_parity.core.errors import RunFailure
from lora_parity.runner.cluster.node import Node
from lora_parity.runner.worker import HostLost
from lora_parity.spec.schema import SpecFile

#: How long an actor may take to end its engine before it is killed.
STOP_SECONDS = 30

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
#: A method of `Node`, such as `Node.facts`. It is passed in place of its name so that mypy checks the call.
NodeMethod = Callable[Concatenate[Node, Arguments], Answer]


class Actor:
    """The driver's handle on a `Node` that runs on one node. `resources` are what Ray sets aside for it."""

    def __init__(
        self, node_id: str, file: SpecFile, resources: dict[str, float], *, offline: bool, refresh: bool = False
    ) -> None:
        self.node_id = node_id
        on_that_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        # It takes two calls at once, so that it can be stopped while it is answering.
        actor_class = ray.remote(Node).options(scheduling_strategy=on_that_node, max_concurrency=2, **resources)
        self._handle: Any = actor_class.remote(file, offline=offline, refresh=refresh)

    def call(self, method: NodeMethod[Arguments, Answer], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        """Calls a method on the node, and returns its answer. Raises HostLost or RunFailure."""
        remote_method = getattr(self._handle, method.__name__)
        try:
            answer: Answer = ray.get(remote_method.remote(*args, **kwargs))
        except RayTaskError as error:
            if isinstance(error.cause, RunFailure):
                raise error.cause from None
            raise RunFailure("not_run", f"node {self.node_id[:8]} failed: {error.cause}") from error
        except RayError as error:
            message = f"its worker on node {self.node_id[:8]} was lost"
            causes = [line for line in str(error).splitlines() if "Error: " in line]
            if causes:
                message += f" ({causes[-1][:200]})"
            raise HostLost(message) from error
        return answer

    def end(self, *, lost: bool = False) -> None:
        """Kills the actor. Unless it is `lost`, it first gets time to end its engine."""
        if not lost:
            with contextlib.suppress(RayError):
                ray.get(self._handle.stop.remote(), timeout=STOP_SECONDS)
        ray.kill(self._handle)
