"""Finds what an entry of a spec gives a server of GGUF files: by `serve`, or by naming such files."""

import dataclasses
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from lora_parity.core.engines import ENGINES, engine_type
from lora_parity.core.errors import InputError
from lora_parity.spec.commands.programs import program_name
from lora_parity.spec.commands.reading import read_command
from lora_parity.spec.document import Document, KeyPath
from lora_parity.spec.gguf import llama_command
from lora_parity.spec.gguf.deployment import GgufDeployment, GgufServe
from lora_parity.spec.gguf.exports import Export, export_at, is_gguf
from lora_parity.spec.gguf.modelfile import MODELFILE, create_command, is_modelfile, read_modelfile
from lora_parity.spec.locations import beside, not_found
from lora_parity.spec.schema import Entry

GGUF_ENGINES = " or ".join(name for name, engine in ENGINES.items() if engine.gguf_served_by)


def read_gguf_serve(text: str, folder: Path, where: str) -> GgufServe | None:
    """Returns what a value of `serve` gives llama.cpp or Ollama, or None if it starts another server."""
    text = text.strip()
    if text.startswith("@"):
        path = Path(os.path.abspath(folder / os.path.expanduser(text[1:])))
        if is_gguf(path):
            raise InputError(f"{where}: this is a GGUF file. Give it as --export, or give `llama-server -m FILE`.")
        if is_modelfile(path):
            return read_modelfile(path, create_command(text[1:]))
    if re.match(r"ollama\s+create\b", text):
        return _read_create_command(text, folder, where)
    written = read_command(text, folder, where)
    if program_name(written.program[0]) != llama_command.PROGRAM:
        return None
    return llama_command.read_llama_command(written, where)


def _read_create_command(text: str, folder: Path, where: str) -> GgufServe:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise InputError(f"{where}: the command can't be read: {str(error).lower()}.") from error
    name = MODELFILE
    rest = words[2:]
    for flag in {"-f", "--file"}.intersection(rest[:-1]):
        place = rest.index(flag)
        name = rest[place + 1]
        del rest[place : place + 2]
    if len(rest) != 1:
        raise InputError(
            f"{where}: only `ollama create NAME -f FILE` is read. For --quantize, give the Modelfile, and the type as "
            "--quantization, or in a spec as `settings: {quantization: TYPE}`."
        )
    path = Path(os.path.abspath(folder / os.path.expanduser(name)))
    if not os.path.isfile(path):
        raise InputError(f"{where}: {not_found(path, name, 'file', in_spec=False)}")
    return read_modelfile(path, words)


def deployment_of(served: GgufServe, adapters: Collection[str], where: str) -> GgufDeployment:
    """Returns the deployment for a spec's adapters. A model without an adapter must have it merged in."""
    deployment = served.deployment
    if len(adapters) > 1 or (served.adapter and not adapters):
        raise InputError(f"{where}: this serves one adapter, so the spec must have exactly one.")
    for name in adapters:
        if served.adapter:
            return dataclasses.replace(deployment, adapters={name: served.adapter})
        assert deployment.model
        return dataclasses.replace(deployment, model=None, merged={name: deployment.model})
    return deployment


def own_deployment(
    document: Document, entry: Entry, place: KeyPath, adapters: Collection[str]
) -> tuple[Entry, GgufDeployment | None]:
    """Returns the entry with the engine that its `serve` tells, and what it gives a server of GGUF files, if any."""
    if not entry.serve:
        return entry, _named_exports(document, entry, place)
    where = document.where((*place, "serve"))
    served = read_gguf_serve(entry.serve, document.path.parent, where)
    if served is None:
        return entry, None
    if entry.engine not in ([], [served.engine]):
        cause = f"`serve` is for {served.engine}. Leave `engine` out, since it follows from that."
        raise document.error((*place, "engine"), cause)
    if entry.served_as:
        raise document.error((*place, "served_as"), f"{served.engine} applies its adapter under any name.")
    if place[0] == "reference" and adapters and not served.adapter:
        raise document.error((*place, "serve"), "the reference must load the adapter, and can't have it merged in.")
    # The user's text may hold a key, and results repeat this one.
    keys = {"engine": [served.engine], "serve": served.serve}
    return entry.model_copy(update=keys), deployment_of(served, adapters, where)


def _named_exports(document: Document, entry: Entry, place: KeyPath) -> GgufDeployment | None:
    """Returns the GGUF files that an entry names as its model and adapters, or None if the tool is to arrange all."""

    def export(text: str | None, *keys: str) -> Export | None:
        if not text or not is_gguf(path := beside(document.path, text)):
            return None
        return export_at(path, text, document.where((*place, *keys)))

    adapters = {}
    merged = {}
    for name, section in entry.adapters.items():
        if converted := export(section.path, "adapters", name):
            adapters[name] = converted
        if merged_model := export(section.merged, "adapters", name):
            merged[name] = merged_model
    deployment = GgufDeployment(export(entry.model, "model"), adapters, merged)
    if not deployment.exports and not entry.plain:
        return None
    if not all(engine_type(engine).gguf_served_by for engine in entry.engine):
        what = "a GGUF file" if deployment.exports else "`plain`"
        raise document.error((*place, "engine"), f"{what} is for an entry whose engine is {GGUF_ENGINES}.")
    return deployment


def without_exports(entry: Entry, deployment: GgufDeployment | None) -> Entry:
    """Returns the entry without those of its overrides that name GGUF files."""
    if deployment is None:
        return entry
    exported = {*deployment.adapters, *deployment.merged}
    adapters = {name: section for name, section in entry.adapters.items() if name not in exported}
    return entry.model_copy(update={"model": None if deployment.model else entry.model, "adapters": adapters})
