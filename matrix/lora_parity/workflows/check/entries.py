"""Chooses the reference and the engines for the spec that `check` writes."""

import os
import re
import sys
from pathlib import Path
from typing import TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.engines import ENGINES, families, family, serving_packages
from lora_parity.core.events import Listener
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.existing import look_into
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.spec.environments import Environment, environment_at
from lora_parity.workflows.check.options import AskedEngine

#: Each of these variables can hold the folder of the environment that the user's shell has activated.
ACTIVE_ENVIRONMENT_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX")


class EntryToBuild(TypedDict):
    """An entry of a spec, whose environment is built from these releases."""

    engine: str
    packages: dict[str, str]


class EntryInEnvironment(TypedDict):
    """An entry of a spec, which runs in an environment that the user already has."""

    engine: str
    environment: dict[str, str]


def reference_entry(adapter: AdapterFiles, index: Index, listener: Listener) -> EntryToBuild:
    """Returns the reference, with the release of peft that saved the adapter, or else the newest.

    peft's release settles the other packages, which are then those of its time.
    """
    engine = next(name for name, row in ENGINES.items() if row.training_library)
    saved_by = str(adapter.config.get("peft_version") or "").partition("@")[0]
    if re.fullmatch(r"\d+\.\d+\.\d+", saved_by) and index.release("peft", saved_by):
        return EntryToBuild(engine=engine, packages={"peft": saved_by})
    if saved_by:
        listener.note(
            f"The adapter was saved by peft {saved_by}, which is no release, so the reference has the newest."
        )
    return EntryToBuild(engine=engine, packages={"peft": _newest(index, "peft")})


def engine_entries(
    asked: list[AskedEngine], environments: list[Environment], cache: Cache, listener: Listener
) -> list[EntryInEnvironment | EntryToBuild]:
    """Returns an entry for each engine to measure.

    An engine without a version is looked for in the environments, or is the newest if there are none. If nothing is
    given, the engine is that of the active environment; and if that has none, the newest of each engine is taken.
    """
    serving = serving_packages()
    installed = [(environment, look_into(cache, environment, list(serving))) for environment in environments]
    if not asked and not installed:
        active = _active_environment()
        lock = look_into(cache, active)
        if _engines_in(lock):
            listener.note(f"The engine is that of the active environment, {active.target}.")
            installed = [(active, lock)]
        else:
            asked = [AskedEngine(name, version="") for name in serving.values()]

    entries: list[EntryInEnvironment | EntryToBuild] = []
    without_version = [engine.name for engine in asked if not engine.version]
    for environment, lock in installed:
        names = without_version or _engines_in(lock)
        if not names:
            raise environment.error(f"has neither {' nor '.join(serving)}")
        for name in names:
            entries.append(EntryInEnvironment(engine=name, environment={environment.kind: environment.target}))
    for engine in asked:
        if engine.version or not installed:
            entries.append(_entry_to_build(engine, cache))
    return entries


def _engines_in(lock: Lock) -> list[str]:
    return [engine for package, engine in serving_packages().items() if package in lock.pins]


def _active_environment() -> Environment:
    """Returns the environment that the user's shell has activated, or else the one that this program runs in."""
    python = sys.executable
    homes = [os.environ[variable] for variable in ACTIVE_ENVIRONMENT_VARIABLES if os.environ.get(variable)]
    if homes:
        activated = os.path.join(homes[0], "bin/python")
        if os.path.exists(activated):
            python = activated
    return environment_at("python", python, Path(), "check")


def _entry_to_build(engine: AskedEngine, cache: Cache) -> EntryToBuild:
    package = families()[family(engine.name, ())].package
    version = engine.version or _newest(Index(cache), package)
    return EntryToBuild(engine=engine.name, packages={package: version})


def _newest(index: Index, package: str) -> str:
    return str(index.stable(package)[-1])
