"""Runs one of the harness's programs in a Docker container, and removes the container afterwards."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import docker
import requests
from docker.errors import APIError, DockerException, NotFound
from docker.types import DeviceRequest, Mount

from lora_parity.core.cache import Cache
from lora_parity.core.errors import FailureStatus, RunFailure
from lora_parity.envs.runtimes.base import STARTED, Gpu, Launch, Poll, build_failure
from lora_parity.envs.uv import UvError

#: It is on every image and container of this tool. A container's value is the id of the process that started it.
LABEL = "lora-parity"
#: What a call to Docker may raise. Its SDK lets the HTTP library's errors through.
DOCKER_ERRORS = (DockerException, requests.RequestException)
#: The engines' workers exchange tensors through /dev/shm. This is a ceiling, and reserves nothing.
SHARED_MEMORY = "16g"
#: Docker is asked about a container's state no more often than this.
POLL_SECONDS = 0.5
#: Takes the log's path and then the command, so all that varies arrives as arguments and nothing needs quoting.
#: It also keeps Python from being process 1, which could not be killed from inside.
START_SCRIPT = (
    'PATH="${LORA_PARITY_PROGRAMS:+$LORA_PARITY_PROGRAMS:}/opt/env/bin:/opt/env/site/bin:$PATH:/usr/local/cuda/bin" '
    '"$@" >>"$0" 2>&1; exit $?'
)


def connect() -> docker.DockerClient:
    """Returns a client for the user's Docker engine, which has ten seconds to give its first answer."""
    client = docker.from_env(timeout=10)
    client.api.timeout = 3600  # The engine is silent while it commits a 5 GB layer.
    return client


def explanation(error: Exception) -> str:
    """Returns the Docker engine's own words for an error, without the request around them, or else the error's text."""
    if isinstance(error, APIError) and error.explanation:
        return str(error.explanation)
    return str(error)


@contextlib.contextmanager
def failing_as(status: FailureStatus, what: str) -> Iterator[None]:
    """Turns an error of Docker or uv into a RunFailure with this status, whose reason starts with `what`."""
    try:
        yield
    except (*DOCKER_ERRORS, UvError) as error:
        reason = f"{what}: {explanation(error)}"
        if status == "build_failed":
            raise build_failure(reason, error) from error
        raise RunFailure(status, reason) from error


def mounts(launch: Launch) -> list[Mount]:
    """Returns the launch's mounts in the form that Docker takes."""
    return [Mount(str(mount.target), str(mount.source), "bind", read_only=mount.read_only) for mount in launch.mounts()]


def gpu_requests(gpus: Sequence[Gpu] = ()) -> list[DeviceRequest]:
    """Returns Docker's request for these GPUs. With none, it is for those in CUDA_VISIBLE_DEVICES, or else for all."""
    visible = ",".join(gpu.uuid for gpu in gpus) or os.environ.get("CUDA_VISIBLE_DEVICES")
    if not visible:
        return [DeviceRequest(capabilities=[["gpu"]], count=-1)]
    device_ids = [name.strip() for name in visible.split(",")]
    return [DeviceRequest(capabilities=[["gpu"]], device_ids=device_ids)]


def remove_container(client: docker.DockerClient, name: str) -> bool:
    """Kills and removes a container. Returns whether it is gone, which it also is if it never existed."""
    try:
        client.api.remove_container(name, force=True)
    except NotFound:
        return True
    except DOCKER_ERRORS:
        return False
    return True


@contextlib.contextmanager
def _container_name(client: docker.DockerClient, cache: Cache) -> Iterator[str]:
    """Yields a new name, and removes the container of that name afterwards.

    If Docker doesn't answer then, the name stays noted in the cache, and the next invocation removes the container.
    """
    name = f"lora-parity-{uuid.uuid4().hex[:12]}"
    with cache.claim(STARTED) as claim:
        claim.write_text(json.dumps({"container": name}))
        try:
            yield name
        finally:
            if remove_container(client, name):
                claim.unlink()


@contextlib.contextmanager
def container(client: docker.DockerClient, cache: Cache, image: str, python: str, launch: Launch) -> Iterator[Poll]:
    """Runs the program as the user, in a read-only container of this image, until the block ends."""
    launch.log.touch()
    with _container_name(client, cache) as name:
        started = client.containers.create(
            image,
            [str(launch.log), python, "-m", launch.module, *launch.arguments],
            entrypoint=["sh", "-c", START_SCRIPT],
            name=name,
            labels={LABEL: str(os.getpid())},
            user=f"{os.getuid()}:{os.getgid()}",
            environment=launch.env,
            working_dir="/tmp",
            mounts=mounts(launch),
            network_mode="host" if launch.network else "none",
            # The engines look their own host name up.
            hostname=None if launch.network else "localhost",
            read_only=True,
            tmpfs={"/tmp": "exec,mode=1777"},
            security_opt=["no-new-privileges"],
            shm_size=SHARED_MEMORY,
            device_requests=gpu_requests(launch.gpus) if launch.gpu else None,
        )
        started.start()
        last_asked = 0.0

        def poll() -> int | None:
            nonlocal last_asked
            if time.monotonic() - last_asked > POLL_SECONDS:
                started.reload()
                last_asked = time.monotonic()
            state = started.attrs["State"]
            return None if state["Running"] else int(state["ExitCode"])

        yield poll


def remove_leftovers(client: docker.DockerClient) -> None:
    """Removes the stopped containers whose orchestrator is gone, also where its cache is gone with it."""
    for stopped in client.api.containers(all=True, filters={"label": LABEL, "status": "exited"}):
        owner_pid = stopped["Labels"][LABEL]
        if owner_pid.isdigit() and not Path("/proc", owner_pid).exists():
            remove_container(client, stopped["Id"])
