"""Checks an entry of a spec for the mistakes that its schema can't see, and finds the files that it names.

Each function takes the entry's place in the document, and raises InputError with the line of the first mistake.
"""

import dataclasses
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

from lora_parity.core.engines import engine_type, families, family, is_script
from lora_parity.core.errors import unknown
from lora_parity.spec.commands.reading import read_command
from lora_parity.spec.document import Document, KeyPath
from lora_parity.spec.environments import Environment, environment_at
from lora_parity.spec.locations import Location, beside, not_found
from lora_parity.spec.schema import Entry
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.spec.serving.deployment import Deployment, find_deployment
from lora_parity.spec.versions import GIT, is_range


def check_entry(document: Document, entry: Entry, place: KeyPath, adapter_names: Collection[str]) -> None:
    """Checks that an entry's `options`, `served_as` and `force` name only what the entry or the spec has."""
    for engine in entry.options:
        _check_options(document, entry, (*place, "options", engine), engine)
    for name in entry.served_as:
        if name not in adapter_names:
            raise document.error((*place, "served_as", name), unknown("adapter", name, adapter_names))
    for name in entry.force:
        if name not in entry.packages:
            cause = f"`force` takes packages that this entry pins: {unknown('package', name, entry.packages)}"
            raise document.error((*place, "force"), cause)
    _check_programs(document, entry, place)


def _check_programs(document: Document, entry: Entry, place: KeyPath) -> None:
    """Checks that an entry's `environment` and pins suit the programs that its engines need, or don't need."""
    own_programs = [section for section in entry.environment if section.programs]
    engine_families = {family(engine, entry.packages) for engine in entry.engine}
    with_programs = [name for name, packages in families().items() if packages.programs]
    if own_programs and (len(engine_families) != 1 or not engine_families.issubset(with_programs)):
        cause = f"`programs` is for an entry whose only engine is `{'` or `'.join(with_programs)}`."
        raise document.error((*place, "environment"), cause)

    for name in sorted(engine_families):
        packages = families()[name]
        if not packages.programs:
            continue
        if len(own_programs) < len(entry.environment):
            cause = (
                f"{name} can't run in an environment that exists, since this tool installs its converters. "
                f"Give your {packages.programs.names[0]} as `{{programs: PATH}}`."
            )
            raise document.error((*place, "environment"), cause)
        if own_programs and packages.package in entry.packages:
            cause = f"`programs` decides the version of {packages.package}, so it can't be pinned too."
            raise document.error((*place, "packages", packages.package), cause)
        for package in (packages.package, packages.programs.converter):
            if any(value.startswith(GIT) for value in entry.packages.get(package, ())):
                cause = f"this tool builds no commit of {package}. Pin a release, or give a server as `programs`."
                raise document.error((*place, "packages", package), cause)


def read_deployment(
    document: Document, entry: Entry, place: KeyPath, model: Location, adapters: Mapping[str, Location | None]
) -> Deployment:
    """Returns what an entry's `serve` starts. `model` and `adapters` are the spec's."""
    where = document.where((*place, "serve"))
    written = read_command(str(entry.serve), document.path.parent, where)
    command = ServerCommand.parse(written, where)
    for engine in entry.engine:
        if engine_type(engine).server is not command.server:
            cause = f"`serve` starts {command.server.package}. Leave `engine` out, since it follows from the command."
            raise document.error((*place, "engine"), cause)
    deployment = find_deployment(command, where, model, adapters, entry.served_as)
    return dataclasses.replace(deployment, sends_template_options=entry.send_template_options)


def _check_options(document: Document, entry: Entry, place: KeyPath, engine: str) -> None:
    if engine not in entry.engine:
        cause = f"these options are for {engine}, but this entry runs {' and '.join(entry.engine)}."
        raise document.error(place, cause)
    options = entry.options[engine]
    try:
        json.dumps(options, allow_nan=False)
    except ValueError as error:
        raise document.error(place, "an option can't be NaN or infinite.") from error
    for name, choices in engine_type(engine).option_choices.items():
        for value in options.get(name, ()):
            if value not in choices:
                raise document.error((*place, name), unknown(name, str(value), choices))


def check_is_one_run(document: Document, reference: Entry, place: KeyPath) -> None:
    """Checks that the reference has one exact value on each axis."""
    axes = {"engine": reference.engine, **reference.named()}
    for name, values in axes.items():
        has_range = name.startswith("packages.") and is_range(values[0])
        if len(values) > 1 or has_range:
            cause = f"the reference is one run, so `{name}` takes one exact value. Put the others under `matrix`."
            raise document.error((*place, *_keys_of(name)), cause)


def _keys_of(axis: str) -> list[str]:
    """Returns the keys under which an entry gives an axis. A package's name may have a dot of its own."""
    if axis.startswith("packages."):
        return axis.split(".", 1)
    return axis.split(".")


def find_environments(document: Document, entry: Entry, place: KeyPath) -> dict[str, Environment]:
    """Returns the existing environments that an entry names, each by what the user wrote for it."""
    where = document.where((*place, "environment"))
    folder = document.path.parent
    return {section.text: environment_at(section.kind, section.text, folder, where) for section in entry.environment}


def find_files(document: Document, entry: Entry, place: KeyPath) -> dict[str, Path]:
    """Returns the path of each engine and each option's value that is a file, by what the user wrote for it."""
    files = {}
    for text, text_place in _places_of_files(entry, place).items():
        path = beside(document.path, text)
        if not os.path.isfile(path):
            raise document.error(text_place, not_found(path, text, "file"))
        files[text] = path
    return files


def _places_of_files(entry: Entry, place: KeyPath) -> dict[str, KeyPath]:
    places = {engine: (*place, "engine") for engine in entry.engine if is_script(engine)}
    for engine, options in entry.options.items():
        for name, values in options.items():
            for value in values:
                if isinstance(value, str) and value.startswith(("./", "../")):
                    places[value] = (*place, "options", engine, name)
    return places
