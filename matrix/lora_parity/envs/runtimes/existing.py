"""Environments that the user has already. Nothing is installed into one, or written to it."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import site
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.engines import main_packages
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.resources import LISTER, harness_digest, harness_path
from lora_parity.envs.lock import Installation, Layer, Lock, Target, in_layer
from lora_parity.envs.runtimes.base import Launch, Machine, Poll, RunningPrograms
from lora_parity.envs.runtimes.processes import host_process
from lora_parity.spec.environments import Environment

LEAST_PYTHON = Version("3.9")
#: Where an image may have its engine's interpreter.
PYTHONS = ("python3", "/opt/sglang/bin/python", "/opt/venv/bin/python", "python")
LISTING_SECONDS = 120
#: What a cell's `runtime` says for each kind.
NAMES = {"python": "the user's Python", "image": "the user's image", "apptainer": "Apptainer"}


class ExistingRuntime:
    def __init__(self, cache: Cache, found: Installation, running: RunningPrograms) -> None:
        self.name, self.machine = NAMES[found.environment.kind], Machine(**found.machine)
        self._cache, self._found, self._running = cache, found, running

    def pythons(self) -> Sequence[str]:
        return [self.machine.python]

    def base(self, python: str) -> str:
        return self._found.image or f"{self._found.environment.target} glibc {self.machine.glibc}"

    def missing(self, lock: Lock) -> list[Layer]:
        return []

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        return self._running.counting(_started(self._cache, self._found, launch))


def _started(cache: Cache, found: Installation, launch: Launch) -> AbstractContextManager[Poll]:
    """Bytecode that it has is read. If it has none, what is compiled goes into the cache."""
    env = dict(launch.env)
    if found.compiled or "PYTHONPYCACHEPREFIX" not in env:
        env.pop("PYTHONPYCACHEPREFIX", None)
        env["PYTHONDONTWRITEBYTECODE"] = "1"
    if "HOME" in env:
        env["NUMBA_CACHE_DIR"] = f"{env['HOME']}/numba"
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env["PYTHONPATH"], found.python_path]))
    if found.environment.kind == "python":
        # A run has a home of its own, so packages from `pip install --user` would not be found.
        env["PYTHONUSERBASE"] = site.getuserbase()
    launch = dataclasses.replace(launch, env=env)
    if found.environment.kind == "image":
        return _in_docker(cache, found, launch)
    if found.environment.kind == "python":
        return host_process(cache, Path(found.python), launch)
    return host_process(cache, Path(found.python), launch, lambda *given: _in_apptainer(found, launch, *given))


@contextlib.contextmanager
def _in_docker(cache: Cache, found: Installation, launch: Launch) -> Iterator[Poll]:
    # Docker's SDK takes a while to import.
    from lora_parity.envs.runtimes.containers import DOCKER_ERRORS, connect, container

    try:
        with container(connect(), cache, found.image, found.python, launch) as poll:
            yield poll
    except DOCKER_ERRORS as error:
        raise RunFailure("not_run", f"Docker failed: {getattr(error, 'explanation', None) or error}") from error


def _in_apptainer(
    found: Installation, launch: Launch, command: list[str], env: dict[str, str], temporary: str
) -> list[str]:
    """Apptainer would split a variable's value at commas, and keeps HOME for itself, so `env` sets them inside."""

    def mount(target: Path, source: Path, read_only: bool) -> str:
        quoted = (f"{name}={path}".replace('"', '""') for name, path in (("src", source), ("dst", target)))
        return '--mount=type=bind,"{}","{}"'.format(*quoted) + ",ro" * read_only

    mounts = [mount(*entry) for entry in (*launch.mounts(), (Path(temporary), Path(temporary), False))]
    variables = [f"{name}={value}" for name, value in env.items() if name != "PYTHONPATH"]
    script = 'PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}" exec env "$@"'
    flags = ["--cleanenv", "--no-home", "--no-privs", *["--nv"] * launch.gpu, *mounts]
    return [
        "apptainer",
        "exec",
        *flags,
        found.environment.target,
        "sh",
        "-c",
        script,
        env["PYTHONPATH"],
        *variables,
        *command,
    ]


def _listing(cache: Cache, found: Installation) -> dict[str, Any]:
    """With only the key `error`, if the interpreter could not list anything."""
    harness = harness_path(cache)
    with cache.scratch() as folder:
        output, log = folder / "installed.json", folder / "log"
        launch = Launch(LISTER, [str(output), *main_packages()], log, {"PYTHONPATH": str(harness)}, [harness], [folder])
        deadline = time.monotonic() + LISTING_SECONDS
        try:
            with _started(cache, found, launch) as poll:
                while poll() is None and time.monotonic() < deadline:
                    time.sleep(0.02)
        except (OSError, RunFailure) as error:
            return {"error": str(error)}
        if output.exists():
            return dict(json.loads(output.read_bytes()))
        said = re.sub(r"\x1b\[\d*m", "", log.read_text("utf-8", "replace")).strip().splitlines()
        return {"error": said[-1][-200:] if said else "it said nothing"}


def _image(environment: Environment) -> Installation:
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
    variables = dict(line.partition("=")[::2] for line in image.attrs["Config"].get("Env") or ())
    return Installation(environment, "", str(image.id), variables.get("PYTHONPATH", ""))


def _candidates(environment: Environment) -> list[Installation]:
    if environment.kind == "python":
        return [Installation(environment, environment.target)]
    if environment.kind == "image":
        found = _image(environment)
    elif shutil.which("apptainer"):
        stat = os.stat(environment.target)
        found = Installation(environment, "", digest(environment.target, stat.st_size, stat.st_mtime_ns))
    else:
        raise JobError(f"{environment.where}: `{environment.text}` needs the program apptainer, which is not on PATH.")
    return [dataclasses.replace(found, python=python) for python in PYTHONS]


def _is_version(text: str) -> bool:
    try:
        return bool(Version(text))
    except (InvalidVersion, TypeError):
        return False


def look_into(cache: Cache, environment: Environment, wanted: Sequence[str] = ()) -> Lock:
    """Its real packages. Of an image's interpreters, the first that has a `wanted` one counts."""
    usable, errors = [], []
    for found in _candidates(environment):
        key = digest(found.image, found.python, harness_digest(LISTER))
        # An image never changes, and a folder can at any time.
        listing = (found.image and cache.read("installed", key)) or _listing(cache, found)
        if "error" in listing:
            errors.append(listing["error"])
            continue
        if found.image:
            cache.write("installed", key, listing)
        usable.append((found, listing))
        if listing["packages"].keys() & set(wanted or main_packages()):
            usable = usable[-1:]
            break
    if not usable:
        raise environment.error(f"could not be looked into, which takes Python {LEAST_PYTHON} or later: {errors[0]}")
    found, listing = usable[0]
    machine = Machine(**listing["machine"])
    if Version(machine.python) < LEAST_PYTHON:
        raise environment.error(f"has Python {machine.python}, and this tool needs {LEAST_PYTHON} or later in it")
    pins = {name: version for name, version in sorted(listing["packages"].items()) if _is_version(version)}
    fingerprint = found.image or listing["fingerprint"]
    found = dataclasses.replace(found, fingerprint=fingerprint, compiled=listing["compiled"], machine=vars(machine))
    return Lock(Target(machine.python, machine.platform), pins, list(in_layer("torch", pins)), existing=found)
