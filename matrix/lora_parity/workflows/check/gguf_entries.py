"""Drafts the entries with which `check` judges llama.cpp and Ollama."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.engines import ENGINES, families
from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener
from lora_parity.core.files import user_path
from lora_parity.core.text import some
from lora_parity.envs.index import Index
from lora_parity.models.fetch import Sources
from lora_parity.spec.environments import PROGRAMS, environment_at
from lora_parity.spec.gguf import llama_command, modelfile
from lora_parity.spec.gguf.exports import export_at, is_gguf, is_later_part
from lora_parity.workflows.check.entries import environment_keys
from lora_parity.workflows.check.options import CheckOptions, refuse_unused

#: The keys of a spec's entry.
Keys = dict[str, object]


@dataclass(frozen=True)
class _Export:
    """What `--export` holds for the two servers."""

    #: For each model that is to be judged, the keys that name its files.
    files: list[Keys]
    modelfile: Path | None = None


def gguf_engines(options: CheckOptions) -> list[str]:
    """Returns the servers of GGUF files that the options ask for, by name or by what they give. Raises InputError."""
    named = list(dict.fromkeys(engine.name for engine in options.asked_engines() if engine.serves_gguf))
    if served := options.server.gguf:
        others = [engine.name for engine in options.asked_engines() if engine.name != served.engine]
        if others:
            raise InputError(f"--engine names {others[0]}, but --serve is for {served.engine}.")
        return [served.engine]
    implied = list(dict.fromkeys(_engine_of_programs(path) for path in options.programs))
    if not options.engines and not implied and options.export and holds_gguf(options.export):
        has_modelfile = modelfile.is_modelfile(options.export) or (options.export / modelfile.MODELFILE).is_file()
        implied = [modelfile.ENGINE if has_modelfile else llama_command.ENGINE]
    return list(dict.fromkeys([*named, *implied]))


def is_only_for_gguf(options: CheckOptions) -> bool:
    """Returns whether the options ask for llama.cpp or Ollama, and for no other server. Raises InputError."""
    if not gguf_engines(options) or options.server.command():
        return False
    if any(engine.server for engine in options.asked_engines()):
        return False
    reason = "llama.cpp and Ollama are no Python packages; give your own with --programs"
    refuse_unused(reason, {"--python": options.pythons, "--image": options.images})
    return True


def holds_gguf(export: Path) -> bool:
    """Returns whether `--export` is for a server of GGUF files, and is no checkpoint of transformers."""
    return not export.is_dir() or bool(_gguf_files_in(export)) or (export / modelfile.MODELFILE).is_file()


def gguf_entries(options: CheckOptions, adapter: str, cache: Cache, listener: Listener) -> list[Keys]:
    """Returns an entry for each server, each place that it is to run in, and each model that it is given."""
    export = _read_export(options.export, adapter, Sources(cache, listener)) if options.export else None
    settings: Keys = {"settings": {"quantization": list(options.quantizations)}} if options.quantizations else {}
    entries = []
    for engine in gguf_engines(options):
        if options.server.gguf:
            given: list[Keys] = [{"serve": options.server.gguf.serve}]
        elif export and export.modelfile and engine == modelfile.ENGINE:
            given = [{"serve": f"@{export.modelfile}"}]
        elif export and not export.files:
            raise InputError(f"--export: {engine} takes no Modelfile. Give the GGUF file.")
        else:
            given = [{"engine": engine, "plain": True, **files} for files in (export.files if export else [{}])]
        for place in _places(engine, options, cache, listener):
            entries += [{**keys, **place, **settings} for keys in given]
    return entries


def _places(engine: str, options: CheckOptions, cache: Cache, listener: Listener) -> list[Keys]:
    """Returns the keys for each release or each of the user's programs; else for those on the PATH, or the newest."""
    package = families()[engine].package
    versions = [asked.version for asked in options.asked_engines() if asked.name == engine and asked.version]
    programs = [path for path in options.programs if _engine_of_programs(path) == engine]
    if not versions and not programs and (installed := shutil.which(_server_of(engine))):
        listener.note(f"The engine is the one on the PATH, {installed}.")
        programs = [installed]
    if not versions and not programs:
        versions = [Index(cache, listener).newest(package)]
    places: list[Keys] = [{"packages": {package: version}} for version in versions]
    for path in programs:
        places.append(environment_keys(environment_at(PROGRAMS, path, Path(), "--programs")))
    return places


def _server_of(engine: str) -> str:
    programs = families()[engine].programs
    assert programs
    return programs.names[0]


def _engine_of_programs(text: str) -> str:
    """Returns the engine whose server a path is, or holds. Raises InputError."""
    path = user_path(text)
    engines = [name for name, engine in ENGINES.items() if engine.gguf_served_by]
    for engine in engines:
        server = _server_of(engine)
        if path.name == server or (path / server).is_file() or (path / "bin" / server).is_file():
            return engine
    raise InputError(f"--programs: `{text}` is neither {' nor '.join(map(_server_of, engines))}, and holds neither.")


def _gguf_files_in(folder: Path) -> list[Path]:
    """Returns the folder's GGUF files, without later parts and the file of a model's image encoder."""
    files = [file for file in sorted(folder.iterdir()) if file.suffix.lower() == ".gguf" and is_gguf(file)]
    return [file for file in files if not is_later_part(file) and "mmproj" not in file.name.lower()]


def _read_export(given: Path, adapter: str, sources: Sources) -> _Export:
    path = Path(os.path.abspath(given))
    if not holds_gguf(path):
        return _Export([{"adapters": {adapter: {"merged": str(path)}}}])
    if modelfile.is_modelfile(path):
        return _Export([], path)
    files = _gguf_files_in(path) if path.is_dir() else [path]
    kinds = {file: sources.export(export_at(file, str(file), "--export")).labels["kind"] for file in files}
    models = [file for file in files if kinds[file] == "model"]
    adapters = [file for file in files if kinds[file] == "adapter"]
    beside = path / modelfile.MODELFILE
    return _Export(_file_keys(models, adapters, adapter), beside if beside.is_file() else None)


def _file_keys(models: Sequence[Path], adapters: Sequence[Path], name: str) -> list[Keys]:
    """Returns the keys for each model. With an adapter beside it a model is its base, and without one it is merged."""
    if len(adapters) > 1:
        names = some([file.name for file in adapters], 4)
        raise InputError(f"--export: the folder holds several adapters: {names}. Name one of them.")
    if not adapters:
        return [{"adapters": {name: {"merged": str(model)}}} for model in models]
    with_adapter: Keys = {"adapters": {name: str(adapters[0])}}
    return [{"model": str(model), **with_adapter} for model in models] or [with_adapter]
