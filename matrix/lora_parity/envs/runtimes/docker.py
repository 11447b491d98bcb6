"""Builds environments as Docker images, in layers that images share: the base, torch, the engine, and the rest."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener, Update
from lora_parity.core.resources import DOCKERFILES
from lora_parity.envs.index import PYTHONS
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes.base import Launch, Machine, Poll, RunningPrograms, Runtime, RuntimeOptions
from lora_parity.envs.runtimes.containers import (
    DOCKER_ERRORS,
    connect,
    container,
    failing_as,
    remove_container,
    remove_leftovers,
)
from lora_parity.envs.runtimes.images import LOCAL_BASE, build_image, can_stack, image_id, stack_image
from lora_parity.envs.runtimes.trial_container import machine_inside
from lora_parity.envs.uv import Uv

#: It has g++ and Python's headers, which Triton and vLLM's CPU kernels need.
DEFAULT_BASE = "python:{python}-bookworm"
ENVIRONMENT_FILE = DOCKERFILES / "environment.Dockerfile"
LAYER_FILE = DOCKERFILES / "layer.Dockerfile"
TOOLKIT_FILE = DOCKERFILES / "toolkit.Dockerfile"
#: The interpreter inside every environment's image.
PYTHON = "/opt/env/bin/python"
#: For this long, an image that could not be pulled is not asked for again.
PULL_RETRY_SECONDS = 3600


@dataclass(frozen=True)
class ImageStep:
    """One image in the chain that makes up an environment. The digest in its tag covers all that lies under it."""

    tag: str
    dockerfile: Path
    #: The packages that it adds, if it adds any.
    layer: Layer | None = None
    build_arguments: dict[str, str] = field(default_factory=dict)


class DockerRuntime(Runtime):
    """Unpacks packages with the host's uv and puts them into images, so that Docker's builds need no network."""

    name = "docker"

    def __init__(self, cache: Cache, host: Machine, listener: Listener, options: RuntimeOptions) -> None:
        self.running = RunningPrograms()
        self._cache = cache
        self._listener = listener
        self._refresh = options.refresh
        self._cuda_image = options.cuda_image
        #: If the spec names a base image, no other is used.
        self._named_base = options.base_image
        if _is_remote(os.environ.get("DOCKER_HOST", "")):
            raise RunFailure("skipped", "DOCKER_HOST names another machine, whose containers can't mount your files")
        with failing_as("skipped", "no Docker engine answers"):
            self._client = connect()
            base_name = self._first_base_name()
        base_id = self._find_or_pull(base_name)
        self.machine = machine_inside(self._client, cache, base_id, host, options)
        #: The id of the base image for each Python.
        self._bases = {self.machine.python: base_id}

    def _first_base_name(self) -> str:
        if self._named_base:
            return self._named_base
        if image_id(self._client, LOCAL_BASE):
            return LOCAL_BASE
        return DEFAULT_BASE.format(python=PYTHONS[0])

    def _find_or_pull(self, name: str) -> str:
        """Returns the id of an image, which is pulled if it is not here. Raises RunFailure if it can't be had."""
        with failing_as("skipped", "Docker failed"):
            local_id = image_id(self._client, name)
        if local_id:
            return local_id
        if not self._cache.pulls:
            raise RunFailure("skipped", f"the image {name} is not here yet. A run pulls it, as does `doctor --pull`")
        if not self._cache.offline and not self._pull_failed_lately(name):
            try:
                with self._listener.step(f"pulling {name}"):
                    return str(self._client.images.pull(name).id)
            except DOCKER_ERRORS:
                self._cache.write("failed-pulls", digest(name), time.time())
        raise RunFailure(
            "skipped",
            f"the image {name} is not here and could not be pulled (`lora-parity base-image` makes a local one)",
        )

    def _pull_failed_lately(self, name: str) -> bool:
        if self._refresh:
            return False
        failure_time: float | None = self._cache.read("failed-pulls", digest(name))
        return failure_time is not None and time.time() - failure_time <= PULL_RETRY_SECONDS

    def summary(self) -> str:
        return f"the base image has Python {self.machine.python} and glibc {self.machine.glibc}"

    def pythons(self) -> Sequence[str]:
        """Returns the Pythons to choose from. That of the first base image comes first, since it needs no pull."""
        first = self.machine.python
        if self._named_base:
            return [first]
        return [first, *(python for python in PYTHONS if python != first)]

    def base(self, python: str) -> str:
        if python not in self._bases:
            if self._named_base:
                raise RunFailure("skipped", f"{self._named_base} has Python {self.machine.python}, not {python}")
            self._bases[python] = self._find_or_pull(DEFAULT_BASE.format(python=python))
        return self._bases[python]

    def _toolkit_name(self, lock: Lock) -> str | None:
        """Returns the name of the image to take nvcc from, if the environment needs one."""
        if not self._cuda_image or not lock.cuda:
            return None
        if lock.pins.keys().isdisjoint(quirks().needs_nvcc):
            return None
        return self._cuda_image.replace("{cuda}", lock.cuda)

    def _chain(self, lock: Lock) -> list[ImageStep]:
        """Returns the environment's images from the base up. The toolkit lies above torch, so that torch is shared."""
        key = digest(self.base(lock.target.python), ENVIRONMENT_FILE.read_text(), LAYER_FILE.read_text())
        chain = [ImageStep(f"lora-parity:python-{key}", ENVIRONMENT_FILE)]
        toolkit_name = self._toolkit_name(lock)
        toolkit_id = image_id(self._client, toolkit_name) if toolkit_name else None
        for layer in lock.layers():
            wheel_urls = [lock.target.wheel_of(package) for package in layer.pins]
            key = digest(key, layer.pins, *filter(None, wheel_urls))
            chain.append(ImageStep(f"lora-parity:{layer.name}-{key}", LAYER_FILE, layer))
            if toolkit_id and layer.name == "torch":
                key = digest(key, toolkit_id, TOOLKIT_FILE.read_text())
                arguments = {"TOOLKIT": toolkit_id}
                chain.append(ImageStep(f"lora-parity:toolkit-{key}", TOOLKIT_FILE, build_arguments=arguments))
        return chain

    def _unbuilt_steps(self, lock: Lock) -> list[ImageStep]:
        """Returns the steps above the highest image that is here, from the lowest up."""
        unbuilt: list[ImageStep] = []
        for step in reversed(self._chain(lock)):
            if image_id(self._client, step.tag):
                break
            unbuilt.insert(0, step)
        return unbuilt

    def missing(self, lock: Lock) -> list[Layer]:
        with failing_as("not_run", "Docker failed"):
            return [step.layer for step in self._unbuilt_steps(lock) if step.layer]

    def parts(self, lock: Lock) -> dict[str, str]:
        with failing_as("not_run", "Docker failed"):
            chain = self._chain(lock)
        parents = {}
        parent = self.base(lock.target.python)
        for step in chain:
            parents[step.tag] = parent
            parent = step.tag
        return parents

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        self._pull_toolkit(lock)
        parents = self.parts(lock)
        with failing_as("build_failed", "the image could not be built"):
            for step in self._unbuilt_steps(lock):
                with self._cache.exclusive(step.tag.replace(":", "-")):
                    # Another thread or job may have built it while this one waited.
                    if not image_id(self._client, step.tag):
                        self._build_step(lock, step, parents[step.tag], log, update)

    def _pull_toolkit(self, lock: Lock) -> None:
        name = self._toolkit_name(lock)
        if not name:
            return
        try:
            self._find_or_pull(name)
        except RunFailure:
            self._listener.note(f"{name} could not be pulled, so this environment has nvcc only if its base has.")

    def _build_step(self, lock: Lock, step: ImageStep, parent: str, log: Path, update: Update) -> None:
        layer = step.layer
        if layer is None:
            build_image(self._client, step.dockerfile, None, parent, step.tag, log, **step.build_arguments)
            return
        with self._cache.scratch() as site:
            update(f"{layer.name} layer, unpacking {len(layer.pins)} packages")
            self._unpack(lock, layer, site)
            update(f"{layer.name} layer, copying it into the image")
            if can_stack(self._client):
                stack_image(self._client, site, parent, step.tag, log)
            else:
                build_image(self._client, step.dockerfile, site, parent, step.tag, log)

    def _unpack(self, lock: Lock, layer: Layer, site: Path) -> None:
        """Installs the layer's packages into a folder on the host, as the image's Python and platform need them."""
        where = ["--target", str(site), "--python", sys.executable, *lock.target.platform_arguments()]
        Uv(self._cache).install(layer.pins, lock.target, *where)
        for script in site.glob("bin/*"):
            if script.is_file():
                _use_images_python(script)

    @contextlib.contextmanager
    def start(self, lock: Lock, launch: Launch) -> Iterator[Poll]:
        with failing_as("not_run", "Docker failed"):
            remove_leftovers(self._client)
            top_image = self._chain(lock)[-1].tag
            program = container(self._client, self._cache, top_image, PYTHON, launch)
            with self.running.counting(program) as poll:

                def poll_or_fail() -> int | None:
                    with failing_as("not_run", "Docker failed"):
                        return poll()

                yield poll_or_fail

    @staticmethod
    def end_leftover(noted: Mapping[str, Any]) -> bool:
        try:
            return remove_container(connect(), noted["container"])
        except DOCKER_ERRORS:
            return False

    @staticmethod
    def remove_parts(cache: Cache, parts: Sequence[str]) -> bool:
        """Removes the images from the top down. It never uses force, so an image stays while any container has it."""
        try:
            client = connect()
            for tag in reversed(parts):
                if image_id(client, tag):
                    client.api.remove_image(tag)
        except DOCKER_ERRORS:
            return False
        return True

    @staticmethod
    def bytes_outside(parts: Mapping[str, str]) -> int:
        """Counts shared layers once, and the base image not at all. Returns 0 while Docker doesn't answer."""
        sizes = _image_sizes({*parts, *parts.values()})
        total = 0
        for tag, parent in parts.items():
            if tag in sizes:
                total += sizes[tag] - sizes.get(parent, 0)
        return total


def _image_sizes(names: set[str]) -> dict[str, int]:
    """Returns the bytes of each image with all that lies under it. One that Docker doesn't tell of is left out."""
    try:
        client = connect()
    except DOCKER_ERRORS:
        return {}
    sizes = {}
    for name in names:
        with contextlib.suppress(*DOCKER_ERRORS):
            sizes[name] = client.images.get(name).attrs["Size"]
    return sizes


def _use_images_python(script: Path) -> None:
    """Makes a script that names the interpreter which installed it name the image's interpreter instead."""
    host_line = f"#!{sys.executable}\n".encode()
    content = script.read_bytes()
    if content.startswith(host_line):
        script.unlink()
        script.write_bytes(f"#!{PYTHON}\n".encode() + content.removeprefix(host_line))
        script.chmod(0o755)


def _is_remote(docker_host: str) -> bool:
    """Returns whether a value of DOCKER_HOST names another machine."""
    try:
        address = urlsplit(docker_host)
    except ValueError:
        return False
    over_network = address.scheme in ("ssh", "tcp", "http", "https")
    return over_network and address.hostname not in ("localhost", "127.0.0.1", "::1")
