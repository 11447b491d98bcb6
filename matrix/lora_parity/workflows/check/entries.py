"""Chooses the reference, and where the servers run, for the spec that `check` writes."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.engines import ENGINES
from lora_parity.core.errors import InputError, ParityError
from lora_parity.core.events import Listener
from lora_parity.core.servers import SERVERS, ServerType
from lora_parity.envs.index import Index
from lora_parity.envs.runtimes.existing import look_into
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.spec.environments import Environment, environment_at
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.spec.versions import is_range
from lora_parity.workflows.check.options import AskedEngine, CheckOptions

#: Each of these variables can hold the folder of the environment that the user's shell has activated.
ACTIVE_ENVIRONMENT_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")
RELEASE_IN_TAG = re.compile(r":v?(\d+\.\d+\.\d+(?:\.post\d+)?)(?:$|[-@])")


@dataclass(frozen=True)
class ServerPlace:
    """A server, and where it is to run."""

    server: ServerType
    #: The keys of a spec's entry that say so: `packages`, or `environment`.
    keys: Mapping[str, object]
    #: The engine's release, if that is one exact release.
    version: str | None
    #: The user's environment that it is, if it is one and has torch.
    with_torch: Environment | None = None


def reference_entry(adapter: AdapterFiles, index: Index, listener: Listener) -> dict[str, object]:
    """Returns the reference, with the release of peft that saved the adapter, or else the newest.

    peft's release settles the other packages, which are then those of its time.
    """
    engine = next(name for name, row in ENGINES.items() if row.training_library)
    saved_by = str(adapter.config.get("peft_version") or "").partition("@")[0]
    if re.fullmatch(r"\d+\.\d+\.\d+", saved_by) and index.release("peft", saved_by):
        return {"engine": engine, "packages": {"peft": saved_by}}
    if saved_by:
        listener.note(
            f"The adapter was saved by peft {saved_by}, which is no release, so the reference has the newest."
        )
    return {"engine": engine, "packages": {"peft": index.newest("peft")}}


def server_places(
    asked: list[AskedEngine],
    environments: list[Environment],
    command: ServerCommand | None,
    cache: Cache,
    listener: Listener,
) -> list[ServerPlace]:
    """Returns where each server to measure is to run. With a `command`, only its server is.

    An engine without a version is looked for in the environments, or is the newest if there are none.
    """
    servers = [command.server] if command else list(SERVERS)
    for engine in asked:
        if command and engine.server is not command.server:
            raise InputError(f"--engine names {engine.name}, but --serve starts {command.server.package}.")
    versions = [(engine.server, engine.version) for engine in asked if engine.server]
    index = Index(cache, listener)
    if not versions and not environments:
        return _default_places(servers, command, index, cache, listener)

    places = []
    without_version = [server for server, version in versions if not version]
    for environment in environments:
        installed = _places_in(environment, without_version or servers, cache)
        if len(installed) < max(1, len(without_version)):
            wanted = [server.package for server in without_version or servers]
            raise environment.error(
                f"has no {wanted[0]}" if len(wanted) == 1 else f"has neither {' nor '.join(wanted)}"
            )
        places += installed
    for server, version in versions:
        if version or not environments:
            places.append(_place_to_build(server, version or index.newest(server.package)))
    return places


def named_environments(options: CheckOptions) -> list[Environment]:
    """Returns the environments that `--python` and `--image` name. Raises InputError for one that is not there."""
    environments = [environment_at("python", path, Path(), "--python") for path in options.pythons]
    environments += [environment_at("image", name, Path(), "--image") for name in options.images]
    return environments


def users_releases(options: CheckOptions, command: ServerCommand | None, cache: Cache) -> list[tuple[str, str]]:
    """Returns each engine and release that the user is known to have, without asking an index.

    Those are in the options; or else in the tag of the command's image; or else in the active environment.
    """
    asked = options.asked_engines()
    releases = [(engine.name, engine.version) for engine in asked if engine.version and not is_range(engine.version)]
    servers = [command.server] if command else list(SERVERS)
    environments = named_environments(options)
    if options.server.url or (asked and not environments):
        return releases
    if command and command.source.container and not environments:
        tag = RELEASE_IN_TAG.search(command.source.container.image)
        return [(command.server.package, tag[1])] if tag else []

    places = []
    for environment in environments:
        places += _places_in(environment, servers, cache)
    if not environments:
        # The user has not named the active environment, so one that can't be read is no error here.
        with contextlib.suppress(InputError):
            places += _places_in(_active_environment(), servers, cache)
    return releases + [(place.server.package, place.version) for place in places if place.version]


def _default_places(
    servers: list[ServerType], command: ServerCommand | None, index: Index, cache: Cache, listener: Listener
) -> list[ServerPlace]:
    """Returns the place that the command's image tells, else the active environment, else the newest releases."""
    container = command.source.container if command else None
    if container:
        return [_place_for_image(container.image, servers[0], index, cache, listener)]
    active = _active_environment()
    if places := _places_in(active, servers, cache):
        listener.note(f"The engine is that of the active environment, {active.target}.")
        return places
    return [_place_to_build(server, index.newest(server.package)) for server in servers]


def _place_for_image(image: str, server: ServerType, index: Index, cache: Cache, listener: Listener) -> ServerPlace:
    """Returns the command's image if it has been pulled, and else the release that its tag names, or the newest."""
    with contextlib.suppress(ParityError):
        for place in _places_in(environment_at("image", image, Path(), "--serve"), [server], cache):
            listener.note(f"The engine is that of the command's image, {image}.")
            return place
    tag = RELEASE_IN_TAG.search(image)
    version = tag[1] if tag and index.release(server.package, tag[1]) else index.newest(server.package)
    listener.note(f"The image {image} can't be run here, so {server.package} {version} is installed in its place.")
    return _place_to_build(server, version)


def _places_in(environment: Environment, servers: list[ServerType], cache: Cache) -> list[ServerPlace]:
    """Returns a place for each of these servers that an environment has."""
    pins = look_into(cache, environment, [server.package for server in servers]).pins
    keys = environment_keys(environment)
    with_torch = environment if "torch" in pins else None
    return [ServerPlace(server, keys, pins[server.package], with_torch) for server in servers if server.package in pins]


def environment_keys(environment: Environment) -> dict[str, object]:
    """Returns the keys by which a spec's entry names the environment."""
    return {"environment": {environment.kind: environment.target}}


def active_environment_with_torch(cache: Cache) -> Environment | None:
    """Returns the active environment if it has torch, as a trainer's does."""
    with contextlib.suppress(InputError):
        active = _active_environment()
        if "torch" in look_into(cache, active, ["torch"]).pins:
            return active
    return None


def _place_to_build(server: ServerType, version: str) -> ServerPlace:
    is_one_release = not is_range(version)
    return ServerPlace(server, {"packages": {server.package: version}}, version if is_one_release else None)


def _active_environment() -> Environment:
    """Returns the environment that the user's shell has activated, or else the one that this program runs in."""
    python = sys.executable
    homes = [os.environ[variable] for variable in ACTIVE_ENVIRONMENT_VARIABLES if os.environ.get(variable)]
    if homes:
        activated = os.path.join(homes[0], "bin/python")
        if os.path.exists(activated):
            python = activated
    return environment_at("python", python, Path(), "check")
