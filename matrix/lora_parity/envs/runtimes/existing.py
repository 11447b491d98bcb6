"""Uses environments that the user has already. Nothing is installed into one, or written to it."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import shutil
import site
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypedDict

from packaging.version import InvalidVersion, Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.engines import main_packages
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.resources import LISTER, harness_digest, harness_path
from lora_parity.envs.lock import Installation, Layer, Lock, Target, in_layer
from lora_parity.envs.runtimes.apptainer import in_apptainer
from lora_parity.envs.runtimes.base import Launch, Machine, Poll, RunningPrograms, RuntimeFacts, wait_for_exit
from lora_parity.envs.runtimes.processes import host_process
from lora_parity.spec.environments import Environment

LEAST_PYTHON = Version("3.9")
#: Where an image may have its engine's interpreter, in the order in which they are tried.
IMAGE_PYTHONS = ("python3", "/opt/sglang/bin/python", "/opt/venv/bin/python", "python")
LISTING_SECONDS = 120
#: What a cell's `runtime` says for each kind of environment.
RUNTIME_NAMES = {"python": "the user's Python", "image": "the user's image", "apptainer": "Apptainer"}
COLOUR_CODE = re.compile(r"\x1b\[\d*m")


class ExistingRuntime(RuntimeFacts):
    """Starts programs in one environment of the user's. There is never anything to build."""

    def __init__(self, cache: Cache, installation: Installation, running: RunningPrograms) -> None:
        self.name = RUNTIME_NAMES[installation.environment.kind]
        self.machine = Machine(**installation.machine)
        self._cache = cache
        self._installation = installation
        self._running = running

    def pythons(self) -> Sequence[str]:
        return [self.machine.python]

    def base(self, python: str) -> str:
        return self._installation.image or f"{self._installation.environment.target} glibc {self.machine.glibc}"

    def missing(self, lock: Lock) -> list[Layer]:
        return []

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        """Returns a context in which the program runs, as `Runtime.start` does."""
        return self._running.counting(_start(self._cache, self._installation, launch))


def _start(cache: Cache, installation: Installation, launch: Launch) -> AbstractContextManager[Poll]:
    launch = dataclasses.replace(launch, env=_variables(installation, launch))
    environment = installation.environment
    if environment.kind == "image":
        return _in_docker(cache, installation, launch)
    python = Path(installation.python)
    if environment.kind == "python":
        return host_process(cache, python, launch)
    return host_process(cache, python, launch, functools.partial(in_apptainer, environment.target, launch))


def _variables(installation: Installation, launch: Launch) -> dict[str, str]:
    """Returns the launch's variables, changed so that it finds the user's packages and writes nothing among them."""
    variables = dict(launch.env)
    # Bytecode that the environment has is read. If it has none, what is compiled goes into the cache.
    if installation.compiled:
        variables.pop("PYTHONPYCACHEPREFIX", None)
    if "PYTHONPYCACHEPREFIX" not in variables:
        variables["PYTHONDONTWRITEBYTECODE"] = "1"
    if "HOME" in variables:
        variables["NUMBA_CACHE_DIR"] = f"{variables['HOME']}/numba"
    search_paths = [variables["PYTHONPATH"], installation.python_path]
    variables["PYTHONPATH"] = os.pathsep.join(path for path in search_paths if path)
    if installation.environment.kind == "python":
        # A run has a home of its own, so packages from `pip install --user` would not be found.
        variables["PYTHONUSERBASE"] = site.getuserbase()
    return variables


@contextlib.contextmanager
def _in_docker(cache: Cache, installation: Installation, launch: Launch) -> Iterator[Poll]:
    # Docker's SDK takes a while to import.
    from lora_parity.envs.runtimes.containers import DOCKER_ERRORS, connect, container, explanation

    try:
        with container(connect(), cache, installation.image, installation.python, launch) as poll:
            yield poll
    except DOCKER_ERRORS as error:
        raise RunFailure("not_run", f"Docker failed: {explanation(error)}") from error


class PackageListing(TypedDict):
    """What the harness's lister writes about the environment that it runs in. `Installation` explains the keys."""

    packages: dict[str, str]
    fingerprint: str
    compiled: bool
    machine: dict[str, Any]


class ListingFailed(Exception):
    """An interpreter could not list its packages. The message says why."""


def look_into(cache: Cache, environment: Environment, wanted: Sequence[str] = ()) -> Lock:
    """Returns a lock with the packages that the environment really has. Raises InputError if it can't be used.

    An image may have several interpreters. The first that has one of the `wanted` packages counts, or else the first
    that works at all. By default, the engines and the main libraries are wanted.
    """
    installation, listing = _choose_interpreter(cache, environment, wanted or main_packages())
    machine = Machine(**listing["machine"])
    if Version(machine.python) < LEAST_PYTHON:
        raise environment.error(f"has Python {machine.python}, and this tool needs {LEAST_PYTHON} or later in it")
    pins = {name: version for name, version in sorted(listing["packages"].items()) if _is_version(version)}
    installation = dataclasses.replace(
        installation,
        fingerprint=installation.image or listing["fingerprint"],
        compiled=listing["compiled"],
        machine=vars(machine),
    )
    torch_packages = list(in_layer("torch", pins))
    return Lock(Target(machine.python, machine.platform), pins, torch_packages, existing=installation)


def _is_version(text: str) -> bool:
    try:
        Version(text)
    except (InvalidVersion, TypeError):  # A package with damaged metadata has None for its version.
        return False
    return True


def _choose_interpreter(
    cache: Cache, environment: Environment, wanted: Sequence[str]
) -> tuple[Installation, PackageListing]:
    working = []
    failures = []
    for candidate in _candidates(environment):
        try:
            listing = _listing(cache, candidate)
        except ListingFailed as failure:
            failures.append(failure)
            continue
        if any(package in listing["packages"] for package in wanted):
            return candidate, listing
        working.append((candidate, listing))
    if not working:
        raise environment.error(f"could not be looked into, which takes Python {LEAST_PYTHON} or later: {failures[0]}")
    return working[0]


def _candidates(environment: Environment) -> list[Installation]:
    """Returns one installation for each interpreter that the environment may have."""
    if environment.kind == "python":
        return [Installation(environment, environment.target)]
    image = _docker_image(environment) if environment.kind == "image" else _apptainer_image(environment)
    return [dataclasses.replace(image, python=python) for python in IMAGE_PYTHONS]


def _docker_image(environment: Environment) -> Installation:
    """Returns what is known of a Docker image before an interpreter in it is chosen."""
    from docker.errors import NotFound

    from lora_parity.envs.runtimes.containers import DOCKER_ERRORS, connect

    try:
        image = connect().images.get(environment.target)
    except NotFound as error:
        raise environment.error("is not among Docker's images. Pull it first, since that can take a while") from error
    except DOCKER_ERRORS as error:
        raise JobError(
            f"{environment.where}: `{environment.text}` needs Docker, which doesn't answer: {error}"
        ) from error
    python_path = ""
    for assignment in image.attrs["Config"].get("Env") or ():
        name, _, value = assignment.partition("=")
        if name == "PYTHONPATH":
            python_path = value
    return Installation(environment, python="", image=str(image.id), python_path=python_path)


def _apptainer_image(environment: Environment) -> Installation:
    """Returns the same for an Apptainer image, whose id is made of its file's path, size and time."""
    if not shutil.which("apptainer"):
        raise JobError(f"{environment.where}: `{environment.text}` needs the program apptainer, which is not on PATH.")
    status = os.stat(environment.target)
    return Installation(environment, python="", image=digest(environment.target, status.st_size, status.st_mtime_ns))


def _listing(cache: Cache, installation: Installation) -> PackageListing:
    """Returns what the interpreter has. An image's is kept, since it never changes; a folder's only for one command."""
    if not installation.image:
        return cache.memory.once(("installed", installation.python), lambda: _run_lister(cache, installation))
    key = digest(installation.image, installation.python, harness_digest(LISTER))
    return cache.remember("installed", key, lambda: _run_lister(cache, installation))


def _run_lister(cache: Cache, installation: Installation) -> PackageListing:
    """Has the interpreter list its packages. Raises ListingFailed."""
    harness = harness_path(cache)
    with cache.scratch() as folder:
        output = folder / "installed.json"
        launch = Launch(
            LISTER,
            [str(output), *main_packages()],
            log=folder / "log",
            env={"PYTHONPATH": str(harness)},
            readable=[harness],
            writable=[folder],
        )
        deadline = time.monotonic() + LISTING_SECONDS
        try:
            with _start(cache, installation, launch) as poll:
                wait_for_exit(poll, deadline, pause=0.02)
        except (OSError, RunFailure) as error:
            raise ListingFailed(str(error)) from error
        if not output.exists():
            raise ListingFailed(_last_line(launch.log))
        listing: PackageListing = json.loads(output.read_bytes())
        return listing


def _last_line(log: Path) -> str:
    text = COLOUR_CODE.sub("", log.read_text("utf-8", "replace"))
    lines = text.strip().splitlines()
    return lines[-1][-200:] if lines else "it said nothing"
