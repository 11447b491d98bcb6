"""Tries one container, to learn whether this Docker engine can run the harness, and what the machine is like inside."""

import json
import os
import time
from pathlib import Path

import docker

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import RunFailure
from lora_parity.core.resources import harness_digest, harness_path
from lora_parity.envs.runtimes.base import Launch, Machine, RuntimeOptions, wait_for_exit
from lora_parity.envs.runtimes.containers import container, failing_as

PROBE = "lora_parity_harness.probe"
PROBE_SECONDS = 120


def machine_inside(
    client: docker.DockerClient, cache: Cache, image: str, host: Machine, options: RuntimeOptions
) -> Machine:
    """Returns the machine as a container of this image sees it. Raises RunFailure if containers are of no use here.

    A good answer is kept until the image, the host, the Docker engine, the user or the probe changes.
    """
    key = digest(
        image,
        options.gpu,
        vars(host),
        client.api.base_url,
        os.environ.get("DOCKER_HOST"),
        os.getuid(),
        harness_digest(PROBE),
    )
    facts = cache.remember(
        "probes", key, lambda: vars(_run_probe(client, cache, image, options.gpu)), refresh=options.refresh
    )
    return Machine(**facts)


def _run_probe(client: docker.DockerClient, cache: Cache, image: str, gpu: bool) -> Machine:
    """Shows that a container can read a mount, write a file that the caller owns and, if asked, see the GPU."""
    harness = harness_path(cache)
    with cache.scratch() as folder, failing_as("skipped", "a trial container failed"):
        output = folder / "machine.json"
        launch = Launch(
            PROBE,
            [str(output)],
            log=folder / "log",
            env={"PYTHONPATH": str(harness)},
            readable=[harness],
            writable=[folder],
            gpu=gpu,
        )
        with container(client, cache, image, "python3", launch) as poll:
            wait_for_exit(poll, deadline=time.monotonic() + PROBE_SECONDS, pause=0.05)
        if not output.exists():
            raise RunFailure("skipped", _why_no_output(client, launch.log))
        if output.stat().st_uid != os.getuid():
            raise RunFailure("skipped", "files that containers write would not belong to you")
        machine = Machine(**json.loads(output.read_text("utf-8")))
    if gpu and not machine.gpus:
        raise RunFailure("skipped", "containers don't see the GPU (install the NVIDIA Container Toolkit)")
    return machine


def _why_no_output(client: docker.DockerClient, log: Path) -> str:
    if "rootless" in str(client.info().get("SecurityOptions")):
        return "the engine is rootless, so containers can't write to your files as you"
    end_of_log = log.read_text("utf-8", "replace")[-200:]
    return f"a trial container could not run python3 on this machine's files. {end_of_log}"
