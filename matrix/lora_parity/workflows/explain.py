"""Reads a result folder, for its matrix, for one cell's evidence, or to write a folder that shows one cell's fault."""

import functools
import tempfile
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.features import SYNTHETIC
from lora_parity.core.files import PathArgument, user_path
from lora_parity.models.fetch import Sources, generated_folder
from lora_parity.models.file_lists import needed_files
from lora_parity.reports.explanation import explanation
from lora_parity.reports.repro import write_repro
from lora_parity.results.cells import Cell
from lora_parity.results.folder import Results
from lora_parity.results.model import Matrix
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import Location, folder_problem
from lora_parity.workflows.miniature_files import generated_adapter_files, generated_model_files


def read_results(folder: PathArgument) -> Matrix:
    """Returns the matrix in a result folder, or in a matrix.json. That of a search is a `SearchResult`."""
    return Results.read(user_path(folder)).matrix


def explain(folder: PathArgument, cell: str | None = None) -> dict[str, Any]:
    """Returns the evidence for one cell's verdict.

    `cell` is an id, its start or a label. It can be left out if only one cell doesn't agree.
    """
    return explanation(Results.read(user_path(folder)), cell)


def repro(
    folder: PathArgument,
    cell: str | None = None,
    *,
    out: PathArgument | None = None,
    adapter: PathArgument | None = None,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Writes a folder that shows the cell's fault without this tool, and returns what that holds.

    `adapter` is the folder of the cell's adapter. It is needed only for results from another machine.
    """
    out_folder = user_path(out) if out else None
    given_folder = user_path(adapter) if adapter else None
    results = Results.read(user_path(folder))
    adapter_files = functools.partial(_adapter_files, given_folder=given_folder, listener=listener or LogListener())
    with tempfile.TemporaryDirectory() as scratch:
        model_files = functools.partial(generated_model_files, Path(scratch))
        return write_repro(results, cell, out_folder, adapter_files, model_files)


def _adapter_files(cell: Cell, given_folder: Path | None, listener: Listener) -> list[Path]:
    """Returns the files of the cell's adapter, unless it is on the hub. The user may say in which folder they are."""
    adapter = cell.sources.get("adapter")
    if adapter is None or adapter.get("revision"):
        return []
    cache = Cache.default()
    sources = Sources(cache, listener)
    if adapter.get("synthetic"):
        folder = _synthetic_adapter_folder(cell, cache, sources)
    else:
        generated_files = generated_adapter_files(cell)
        if generated_files is not None:
            return generated_files
        folder = _local_adapter_folder(cell, given_folder, cache, sources)
    names = sorted(path.name for path in folder.iterdir())
    return [folder / name for name in needed_files(names, "adapter")]


def _synthetic_adapter_folder(cell: Cell, cache: Cache, sources: Sources) -> Path:
    """Returns the folder of the cell's synthetic adapter, which is made again from the model if need be."""
    adapter = cell.sources["adapter"]
    model = cell.sources.get("model", {})
    kind = adapter["synthetic"]
    if kind not in SYNTHETIC:
        raise InputError(unknown("synthetic adapter", kind, SYNTHETIC))
    if measured_folder := generated_folder(cache, "adapters", adapter["digest"]):
        return measured_folder
    not_here = InputError(f"The adapter {cell.adapter} is made from a model that is not here. Run the spec first.")
    model_folder = _remembered_folder(cache, model.get("digest", ""))
    if not model_folder and not model.get("revision"):
        raise not_here
    model_location = Location(f"{model['name']}@{model['revision']}", "the cell's model", model_folder)
    made_again = sources.adapter(Synthetic(kind, adapter.get("seed", 0)), model_location)
    if made_again.digest != adapter["digest"]:
        raise not_here
    return made_again.folder()


def _local_adapter_folder(cell: Cell, given_folder: Path | None, cache: Cache, sources: Sources) -> Path:
    """Returns a folder that holds just the adapter that was measured: the user's, or the one where it was last seen."""
    adapter = cell.sources["adapter"]
    matching_folders = []
    for folder in (given_folder, _remembered_folder(cache, adapter["digest"])):
        if folder is None or folder_problem(folder, "adapter"):
            continue
        source = sources.get(Location(str(folder), "--adapter", folder), "adapter")
        if source.digest == adapter["digest"]:
            matching_folders.append(folder)
    if not matching_folders:
        cause = f"{given_folder} does not hold" if given_folder else "This machine does not know where to find"
        raise InputError(f"{cause} the adapter that was measured, {adapter['name']}. Give its folder with --adapter.")
    return matching_folders[0]


def _remembered_folder(cache: Cache, files_digest: str) -> Path | None:
    """Returns the folder in which this machine last saw the files with that digest, if it is still there."""
    # The digest comes from a result folder, and must not lead out of the cache.
    folder = cache.read("folders", Path(files_digest).name)
    return Path(folder) if folder and Path(folder).is_dir() else None
