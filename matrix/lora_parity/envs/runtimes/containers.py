"""One container's life."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import docker
import requests
from docker.errors import DockerException, NotFound
from docker.types import DeviceRequest, Mount

from lora_parity.core.cache import Cache
from lora_parity.envs.runtimes.base import STARTED, Gpu, Launch, Poll

#: On every image and container of this tool. A container's value is the id of the process that started it.
LABEL = "lora-parity"
#: The SDK lets the HTTP library's errors through.
DOCKER_ERRORS = (DockerException, requests.RequestException)
#: The engines' workers exchange tensors through /dev/shm. This is a ceiling, and reserves nothing.
SHARED_MEMORY = "16g"
POLL_SECONDS = 0.5


def connect() -> docker.DockerClient:
    client = docker.from_env(timeout=10)
    client.api.timeout = 3600  # The engine is silent while it commits a 5 GB layer.
    return client


def mounts(launch: Launch) -> list[Mount]:
    return [Mount(str(target), str(source), "bind", read_only=only) for target, source, only in launch.mounts()]


def gpu_requests(gpus: Sequence[Gpu] = ()) -> list[DeviceRequest]:
    visible = ",".join(gpu.uuid for gpu in gpus) or os.environ.get("CUDA_VISIBLE_DEVICES")
    which: dict[str, Any] = {"device_ids": [name.strip() for name in visible.split(",")]} if visible else {"count": -1}
    return [DeviceRequest(capabilities=[["gpu"]], **which)]


def removed(client: docker.DockerClient, name: str) -> bool:
    try:
        client.api.remove_container(name, force=True)
    except DOCKER_ERRORS as error:
        return isinstance(error, NotFound)
    return True


@contextlib.contextmanager
def _named(client: docker.DockerClient, cache: Cache) -> Iterator[str]:
    """A name whose container is removed with the block; or if Docker doesn't answer then, at the next start."""
    name = f"lora-parity-{uuid.uuid4().hex[:12]}"
    with cache.claim(STARTED) as claim:
        claim.write_text(json.dumps({"container": name}))
        try:
            yield name
        finally:
            if removed(client, name):
                claim.unlink()


@contextlib.contextmanager
def container(client: docker.DockerClient, cache: Cache, image: str, python: str, launch: Launch) -> Iterator[Poll]:
    launch.log.touch()
    # The script is fixed: all that varies arrives as arguments. It also keeps Python from being process 1,
    # which could not be killed from inside.
    script = 'PATH="/opt/env/bin:/opt/env/site/bin:$PATH:/usr/local/cuda/bin" "$@" >>"$0" 2>&1; exit $?'
    with _named(client, cache) as name:
        started = client.containers.create(
            image,
            [str(launch.log), python, "-m", launch.module, *launch.arguments],
            entrypoint=["sh", "-c", script],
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
        asked = 0.0

        def poll() -> int | None:
            nonlocal asked
            if time.monotonic() - asked > POLL_SECONDS:
                started.reload()
                asked = time.monotonic()
            state = started.attrs["State"]
            return None if state["Running"] else int(state["ExitCode"])

        yield poll


def remove_leftovers(client: docker.DockerClient) -> None:
    """Removes the stopped containers whose orchestrator is gone, also where its cache is gone with it."""
    for found in client.api.containers(all=True, filters={"label": LABEL, "status": "exited"}):
        owner = found["Labels"][LABEL]
        if owner.isdigit() and not Path("/proc", owner).exists():
            removed(client, found["Id"])
