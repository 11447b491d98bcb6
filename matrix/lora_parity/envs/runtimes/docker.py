"""Environments as Docker images, in layers that images share: base, torch, the engine, the rest."""

import contextlib
import functools
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import FailureStatus, RunFailure
from lora_parity.core.events import Listener, Update
from lora_parity.core.resources import DOCKERFILES, harness_digest, harness_path
from lora_parity.envs.index import PYTHONS
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes.base import Launch, Machine, Poll, RunningPrograms, RuntimeOptions, build_failure
from lora_parity.envs.runtimes.containers import DOCKER_ERRORS, connect, container, remove_leftovers, removed
from lora_parity.envs.runtimes.images import LOCAL_BASE, build_image, can_stack, image_id, stack_image
from lora_parity.envs.uv import Uv, UvError

#: It has g++ and Python's headers, which Triton and vLLM's CPU kernels need.
DEFAULT_BASE = "python:{python}-bookworm"
ENVIRONMENT_FILE = DOCKERFILES / "environment.Dockerfile"
LAYER_FILE = DOCKERFILES / "layer.Dockerfile"
TOOLKIT_FILE = DOCKERFILES / "toolkit.Dockerfile"
PYTHON = "/opt/env/bin/python"
#: For this long, an image that could not be pulled is not asked for again.
PULL_RETRY_SECONDS = 3600
PROBE = "lora_parity_harness.probe"
PROBE_SECONDS = 120


@dataclass(frozen=True)
class ImageStep:
    """One image. Its tag covers all that lies under it."""

    tag: str
    dockerfile: Path
    layer: Layer | None = None
    arguments: dict[str, str] = field(default_factory=dict)


class DockerRuntime:
    name = "docker"

    def __init__(self, cache: Cache, host: Machine, listener: Listener, options: RuntimeOptions) -> None:
        self.running = RunningPrograms()
        self._cuda_image = options.cuda_image
        self._cache = cache
        self._listener = listener
        self._refresh = refresh = options.refresh
        self._only_base, gpu = options.base_image, options.gpu
        if _is_remote(os.environ.get("DOCKER_HOST", "")):
            raise RunFailure("skipped", "DOCKER_HOST names another machine, whose containers can't mount your files")
        with _failing_as("skipped", "no Docker engine answers"):
            self._client = connect()
            first = self._only_base or (LOCAL_BASE if image_id(self._client, LOCAL_BASE) else None)
        image = self._obtain(first or DEFAULT_BASE.format(python=PYTHONS[0]))
        key = digest(
            image,
            gpu,
            vars(host),
            self._client.api.base_url,
            os.environ.get("DOCKER_HOST"),
            os.getuid(),
            harness_digest(PROBE),
        )
        self.machine = Machine(**cache.remember("probes", key, lambda: self._probe(image, gpu), refresh=refresh))
        self._bases = {self.machine.python: image}

    def _obtain(self, name: str) -> str:
        with _failing_as("skipped", "Docker failed"):
            if found := image_id(self._client, name):
                return found
        if not self._cache.pulls:
            raise RunFailure("skipped", f"the image {name} is not here yet. A run pulls it, as does `doctor --pull`")
        failed = None if self._refresh else self._cache.read("failed-pulls", digest(name))
        if not self._cache.offline and (failed is None or time.time() - failed > PULL_RETRY_SECONDS):
            try:
                with self._listener.step(f"pulling {name}"):
                    return str(self._client.images.pull(name).id)
            except DOCKER_ERRORS:
                self._cache.write("failed-pulls", digest(name), time.time())
        raise RunFailure(
            "skipped",
            f"the image {name} is not here and could not be pulled (`lora-parity base-image` makes a local one)",
        )

    def _probe(self, image: str, gpu: bool) -> dict[str, Any]:
        """Shows that a container can read a mount, write a file that the caller owns and, if asked, see the GPU."""
        harness = harness_path(self._cache)
        with self._cache.scratch() as folder, _failing_as("skipped", "a trial container failed"):
            output, log = folder / "machine.json", folder / "log"
            env = {"PYTHONPATH": str(harness)}
            launch = Launch(PROBE, [str(output)], log, env, [harness], [folder], gpu)
            with container(self._client, self._cache, image, "python3", launch) as poll:
                deadline = time.monotonic() + PROBE_SECONDS
                while poll() is None and time.monotonic() < deadline:
                    time.sleep(0.05)
            if not output.exists() and "rootless" in str(self._client.info().get("SecurityOptions")):
                raise RunFailure("skipped", "the engine is rootless, so containers can't write to your files as you")
            if not output.exists():
                said = log.read_text("utf-8", "replace")[-200:]
                raise RunFailure("skipped", f"a trial container could not run python3 on this machine's files. {said}")
            if output.stat().st_uid != os.getuid():
                raise RunFailure("skipped", "files that containers write would not belong to you")
            facts: dict[str, Any] = json.loads(output.read_text("utf-8"))
        if gpu and not facts["gpus"]:
            raise RunFailure("skipped", "containers don't see the GPU (install the NVIDIA Container Toolkit)")
        return facts

    def summary(self) -> str:
        return f"the base image has Python {self.machine.python} and glibc {self.machine.glibc}"

    def pythons(self) -> Sequence[str]:
        own = self.machine.python
        return [own] if self._only_base else [own, *(python for python in PYTHONS if python != own)]

    def base(self, python: str) -> str:
        if python not in self._bases:
            if self._only_base:
                raise RunFailure("skipped", f"{self._only_base} has Python {self.machine.python}, not {python}")
            self._bases[python] = self._obtain(DEFAULT_BASE.format(python=python))
        return self._bases[python]

    def _toolkit_name(self, lock: Lock) -> str | None:
        """The image to take nvcc from, if the environment needs it."""
        needed = self._cuda_image and lock.cuda and lock.pins.keys() & set(quirks().needs_nvcc)
        return str(self._cuda_image).replace("{cuda}", str(lock.cuda)) if needed else None

    def _chain(self, lock: Lock) -> list[ImageStep]:
        """The images from the base up."""
        key = digest(self.base(lock.target.python), ENVIRONMENT_FILE.read_text(), LAYER_FILE.read_text())
        chain = [ImageStep(f"lora-parity:python-{key}", ENVIRONMENT_FILE)]
        name = self._toolkit_name(lock)
        toolkit = name and image_id(self._client, name)
        for layer in lock.layers():
            key = digest(key, layer.pins, *filter(None, map(lock.target.wheel_of, layer.pins)))
            chain.append(ImageStep(f"lora-parity:{layer.name}-{key}", LAYER_FILE, layer))
            if toolkit and layer.name == "torch":
                key = digest(key, toolkit, TOOLKIT_FILE.read_text())
                chain.append(ImageStep(f"lora-parity:toolkit-{key}", TOOLKIT_FILE, None, {"TOOLKIT": toolkit}))
        return chain

    def missing(self, lock: Lock) -> list[Layer]:
        with _failing_as("not_run", "Docker failed"):
            return [step.layer for step in self._unbuilt(lock) if step.layer]

    def _unbuilt(self, lock: Lock) -> list[ImageStep]:
        """The steps above the highest image that is here."""
        lacking = itertools.takewhile(lambda step: not image_id(self._client, step.tag), self._chain(lock)[::-1])
        return list(lacking)[::-1]

    def parts(self, lock: Lock) -> dict[str, str]:
        with _failing_as("not_run", "Docker failed"):
            tags = [step.tag for step in self._chain(lock)]
        return dict(zip(tags, [self.base(lock.target.python), *tags], strict=False))

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        if name := self._toolkit_name(lock):
            try:
                self._obtain(name)
            except RunFailure:
                self._listener.note(f"{name} could not be pulled, so this environment has nvcc only if its base has.")
        parents = self.parts(lock)
        with _failing_as("build_failed", "the image could not be built"):
            for step in self._unbuilt(lock):
                parent = parents[step.tag]
                with self._cache.exclusive(step.tag.replace(":", "-")):
                    if image_id(self._client, step.tag):
                        pass
                    elif step.layer is None:
                        build_image(self._client, step.dockerfile, None, parent, step.tag, log, **step.arguments)
                    else:
                        with self._cache.scratch() as site:
                            update(f"{step.layer.name} layer, unpacking {len(step.layer.pins)} packages")
                            self._unpack(lock, step.layer, site)
                            update(f"{step.layer.name} layer, copying it into the image")
                            self._copy(step, site, parent, log)

    def _copy(self, step: ImageStep, site: Path, parent: str, log: Path) -> None:
        if can_stack(self._client):
            stack_image(self._client, site, parent, step.tag, log)
        else:
            build_image(self._client, step.dockerfile, site, parent, step.tag, log)

    def _unpack(self, lock: Lock, layer: Layer, site: Path) -> None:
        where = ["--target", str(site), "--python", sys.executable, *lock.target.arguments()]
        Uv(self._cache).install(layer.pins, lock.target, *where)
        # Scripts name the interpreter that installed them.
        host = f"#!{sys.executable}\n".encode()
        for script in filter(Path.is_file, site.glob("bin/*")):
            content = script.read_bytes()
            if content.startswith(host):
                script.unlink()
                script.write_bytes(f"#!{PYTHON}\n".encode() + content.removeprefix(host))
                script.chmod(0o755)

    @contextlib.contextmanager
    def start(self, lock: Lock, launch: Launch) -> Iterator[Poll]:
        with _failing_as("not_run", "Docker failed"):
            remove_leftovers(self._client)
            program = container(self._client, self._cache, self._chain(lock)[-1].tag, PYTHON, launch)
            with self.running.counting(program) as poll:

                def guarded() -> int | None:
                    with _failing_as("not_run", "Docker failed"):
                        return poll()

                yield guarded

    @staticmethod
    def end_leftover(noted: Mapping[str, Any]) -> bool:
        try:
            return removed(connect(), noted["container"])
        except DOCKER_ERRORS:
            return False

    @staticmethod
    def remove_parts(cache: Cache, parts: Sequence[str]) -> bool:
        """Never by force, so an image stays while any container has it."""
        try:
            client = connect()
            for tag in filter(functools.partial(image_id, client), reversed(parts)):
                client.api.remove_image(tag)
        except DOCKER_ERRORS:
            return False
        return True

    @staticmethod
    def bytes_outside(parts: Mapping[str, str]) -> int:
        """Shared layers count once, and the base image not at all. It is 0 while Docker doesn't answer."""
        sizes: dict[str, int] = {}
        with contextlib.suppress(*DOCKER_ERRORS):
            client = connect()
            for name in {*parts, *parts.values()}:
                with contextlib.suppress(*DOCKER_ERRORS):
                    sizes[name] = client.images.get(name).attrs["Size"]
        return sum(sizes[tag] - sizes.get(parent, 0) for tag, parent in parts.items() if tag in sizes)


def _is_remote(address: str) -> bool:
    try:
        parts = urlsplit(address)
    except ValueError:
        return False
    return parts.scheme in ("ssh", "tcp", "http", "https") and parts.hostname not in ("localhost", "127.0.0.1", "::1")


@contextlib.contextmanager
def _failing_as(status: FailureStatus, what: str) -> Iterator[None]:
    try:
        yield
    except (*DOCKER_ERRORS, UvError) as error:
        cause = getattr(error, "explanation", None) or error
        if status == "build_failed":
            raise build_failure(f"{what}: {cause}", error) from error
        raise RunFailure(status, f"{what}: {cause}") from error
