"""Where a spec says that a model, tokenizer or adapter is."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from lora_parity.errors import InputError, nearest
from lora_parity.spec.document import read_text

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Location:
    """A folder, or a hub id with an optional `@revision`."""

    text: str
    where: str
    folder: Path | None = None


def beside(spec: Path, text: str) -> Path:
    return Path(os.path.abspath(spec.parent / os.path.expanduser(text)))


def not_found(path: Path, text: str, kind: str) -> str:
    match = nearest(path.name, os.listdir(path.parent)) if os.path.isdir(path.parent) else None
    hint = f" Did you mean `{match}`?" if match and match != path.name else ""
    return f"there is no {kind} `{text}`; paths are relative to the spec.{hint}"


def locate(spec: Path, text: str, where: str, kind: str) -> Location:
    """`kind` is model, tokenizer or adapter."""
    path = beside(spec, text)
    if os.path.isdir(path):
        if problem := folder_problem(path, kind):
            raise InputError(f"{where}: the {kind} folder `{text}` {problem}.")
        return Location(text, where, path)
    if os.path.exists(path):
        raise InputError(f"{where}: `{text}` is a file. Give the folder that holds the {kind}.")
    # An adapter on the hub always has an owner; a few old models don't.
    hub_id = r"(\w[\w.-]*/)" + ("" if kind == "adapter" else "?") + r"\w[\w.-]*(@[\w./-]+)?"
    if not re.fullmatch(hub_id, text):
        raise InputError(f"{where}: {not_found(path, text, 'folder')}")
    return Location(text, where)


def folder_problem(folder: Path, kind: str) -> str | None:
    if kind == "tokenizer":
        return None if any(folder.glob("tokenizer*")) or any(folder.glob("vocab*")) else "has no tokenizer files"
    config = folder / ("config.json" if kind == "model" else "adapter_config.json")
    if not config.is_file():
        return f"has no {config.name}"
    try:
        if not isinstance(json.loads(read_text(config)), dict):
            return f"has a {config.name} that is not a JSON object"
    except ValueError as error:
        return f"has a {config.name} that is not valid JSON: {error}"
    if kind == "adapter" and not any((folder / name).is_file() for name in ADAPTER_WEIGHTS):
        return f"has neither {' nor '.join(ADAPTER_WEIGHTS)}"
    return None
