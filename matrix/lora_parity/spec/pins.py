"""Reads a list of installed packages, in any form that people have: a lock file, JSON, or plain text."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli

from lora_parity.core.errors import InputError
from lora_parity.spec.document import read_text
from lora_parity.spec.pin_collector import NOT_FROM_AN_INDEX, PinCollector, applies_on_linux, is_python_build
from lora_parity.spec.pin_lines import read_lines
from lora_parity.spec.versions import GIT

MAX_PINS_BYTES = 16_000_000

#: Reading JSON or TOML raises one of these if it is not valid, or doesn't have the expected shape.
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
#: One `[[package]]` table of a lock file. Each tool has keys of its own there.
LockedTable = dict[str, Any]


@dataclass
class PinFile:
    """The packages that a file lists, each with its version."""

    path: Path
    #: A release or `git+URL@revision` for each package.
    pins: dict[str, str] = field(default_factory=dict)
    #: These tell the user what was skipped, or not taken as written.
    notes: list[str] = field(default_factory=list)


def read_pins(path: Path) -> PinFile:
    """Reads a list of packages, whose content tells its format. Raises InputError if it pins none."""
    text = read_text(path, MAX_PINS_BYTES)
    collector = PinCollector(path)
    if re.search(r"^\[\[packages?\]\]", text, re.MULTILINE):
        _read_lock_file(text, collector)
    elif re.match(r"\s*\[\s*\{", text):
        _read_json_list(text, collector)
    else:
        read_lines(text, collector)
    return _pin_file(collector)


def pins_of_environment(path: Path, packages: dict[str, str]) -> PinFile:
    """Returns the pins for the packages that are installed in the environment at `path`, given their versions."""
    collector = PinCollector(path)
    listing = [{"name": name, "version": version} for name, version in packages.items()]
    _read_json_list(json.dumps(listing), collector)
    return _pin_file(collector)


def _pin_file(collector: PinCollector) -> PinFile:
    notes = collector.all_notes()
    if not collector.pins:
        advice = "Give the output of `pip freeze`, or pins like peft==0.4.0."
        lines = [f"{collector.path}: this file pins no package. {advice}", *notes[:3]]
        raise InputError("\n".join(lines))
    return PinFile(collector.path, collector.pins, notes)


def _describe(error: Exception) -> str:
    """Returns one of the `_MALFORMED` errors in words for the user."""
    if isinstance(error, KeyError):
        return f"an entry has no {error}"
    if isinstance(error, ValueError):
        return str(error)
    return "a value is of the wrong kind"


def _read_json_list(text: str, collector: PinCollector) -> None:
    """Reads what `pip list --format=json` and `conda list --json` print."""
    where = str(collector.path)
    try:
        for package in json.loads(text):
            if not is_python_build(package.get("build_string", "pypi")):
                collector.skip_conda_only(str(package["name"]))
            elif package.get("editable_project_location"):
                collector.skip(where, str(package["name"]), NOT_FROM_AN_INDEX)
            else:
                collector.add(where, package["name"].strip(), package["version"])
    except _MALFORMED as error:
        raise InputError(f"{where}: not a JSON list of names and versions: {_describe(error)}.") from error


def _read_lock_file(text: str, collector: PinCollector) -> None:
    """Reads a lock file in TOML, such as uv.lock, poetry.lock or pylock.toml."""
    where = str(collector.path)
    try:
        content = tomli.loads(text)
        tables_by_name: dict[str, list[LockedTable]] = {}
        for table in content.get("package") or content["packages"]:
            tables_by_name.setdefault(table["name"], []).append(table)
        for name, tables in tables_by_name.items():
            table = _table_for_linux(tables)
            if len(tables) > 1:
                collector.note(where, f"it holds several releases of {name}; took {table.get('version')}.")
            _add_locked(name, table, where, collector)
    except _MALFORMED as error:
        raise InputError(f"{where}: not a lock file with names and versions: {_describe(error)}.") from error


def _table_for_linux(tables: list[LockedTable]) -> LockedTable:
    """Returns the last of a package's tables that is for Linux, or the last of all if none is."""
    for_linux = []
    for table in tables:
        markers = table.get("resolution-markers")
        if markers is None or any(applies_on_linux(marker) for marker in markers):
            for_linux.append(table)
    return (for_linux or tables)[-1]


def _add_locked(name: str, table: LockedTable, where: str, collector: PinCollector) -> None:
    source = table.get("source", {})
    if "git" in source or source.get("type") == "git":
        collector.add_url(where, f"{name} @ {_git_url(source)}")
    elif "version" not in table or source.keys() & {"editable", "virtual", "directory", "path"}:
        collector.skip(where, name, NOT_FROM_AN_INDEX)
    else:
        collector.add(where, name, table["version"])


def _git_url(source: dict[str, Any]) -> str:
    """Returns a lock file's git source as pip writes it. uv has one `URL?query#commit`, and Poetry has two keys."""
    poetry_address = f"{source.get('url')}#{source.get('resolved_reference')}"
    url, _, commit = source.get("git", poetry_address).partition("#")
    repository = url.partition("?")[0]
    pip_url = f"{GIT}{repository}@{commit}"
    if "subdirectory" in url or "subdirectory" in source:
        # The collector skips such a package, so the folder's name is not needed.
        pip_url += "#subdirectory="
    return pip_url
