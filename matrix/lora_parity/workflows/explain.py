"""Jobs that read a result folder: its matrix, one cell's evidence, and a folder that shows one cell's fault."""

import functools
import io
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.features import SYNTHETIC
from lora_parity.core.files import PathArgument, user_path
from lora_parity.models.fetch import Sources, generated_key
from lora_parity.models.file_lists import needed_files
from lora_parity.reports.explanation import explanation
from lora_parity.reports.repro import write_repro
from lora_parity.results.folder import Results
from lora_parity.results.model import Cell, Matrix
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import Location, folder_problem


def read_results(folder: PathArgument) -> Matrix:
    """A result folder, or its matrix.json. That of a search gives a SearchResult."""
    return Results.read(user_path(folder)).matrix


def explain(folder: PathArgument, cell: str | None = None) -> dict[str, Any]:
    """`cell` is an id, its start or a label. It can be left out if only one cell doesn't agree."""
    return explanation(Results.read(user_path(folder)), cell)


def repro(
    folder: PathArgument,
    cell: str | None = None,
    *,
    out: PathArgument | None = None,
    adapter: PathArgument | None = None,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Writes a folder that shows the cell's fault without this tool. `adapter` is for results from another machine."""
    target, given = (user_path(path) if path else None for path in (out, adapter))
    results = Results.read(user_path(folder))
    adapter_files = functools.partial(_adapter_files, given=given, listener=listener or LogListener())
    with tempfile.TemporaryDirectory() as scratch:
        return write_repro(results, cell, target, adapter_files, functools.partial(_miniature_files, Path(scratch)))


def _made_for_miniature(kind: str, source: dict[str, Any]) -> Path:
    folder = Cache.default().root / kind / generated_key(source["digest"])
    if not folder.is_dir():
        raise InputError(f"The miniature of {source['name']} is not in this machine's cache. Run the spec here first.")
    return folder


def _miniature_files(scratch: Path, cell: Cell) -> dict[str, Path]:
    """With a large vocabulary the weights take 100 MB and the tokenizer 10, so one is left out and the other packed."""
    from lora_parity.models import seeded

    with tarfile.open(packed := scratch / "model.tar.gz", "w:gz", compresslevel=6) as archive:
        for file in sorted(_made_for_miniature("miniatures", cell.sources["model"]).iterdir()):
            if file.suffix != ".safetensors":
                member = tarfile.TarInfo(file.name)
                member.size = file.stat().st_size
                archive.addfile(member, io.BytesIO(file.read_bytes()))
    return {packed.name: packed, "seeded.py": Path(seeded.__file__)}


def _adapter_files(cell: Cell, given: Path | None, listener: Listener) -> list[Path]:
    """The files of the cell's adapter, if it isn't on the hub. `given` is where the user says that they are."""
    wanted, model = cell.sources.get("adapter"), cell.sources.get("model", {})
    if wanted is None or wanted.get("revision"):
        return []
    cache = Cache.default()
    sources = Sources(cache, listener)
    kind = wanted.get("synthetic")
    if kind and kind not in SYNTHETIC:
        raise InputError(unknown("synthetic adapter", kind, SYNTHETIC))
    if model.get("miniature") and not kind:
        return [file for file in _made_for_miniature("adapters", wanted).iterdir() if file.suffix != ".safetensors"]
    if kind:
        if model.get("miniature"):
            local = _made_for_miniature("miniatures", model)
        else:
            local = cache.read("folders", Path(model.get("digest", "")).name)
        if not (local or model.get("revision")):
            raise InputError(f"The adapter {cell.adapter} is made from a model that is not here. Run the spec first.")
        base = Location(f"{model['name']}@{model['revision']}", "the cell's model", local and Path(local))
        folder = sources.adapter(Synthetic(kind, wanted.get("seed", 0)), base).folder()
    else:
        known = [Path(path) for path in (given, cache.read("folders", Path(wanted["digest"]).name)) if path]
        places = [Location(str(path), "--adapter", path) for path in known if not folder_problem(path, "adapter")]
        same = [place.folder for place in places if sources.get(place, "adapter").digest == wanted["digest"]]
        if not (same and same[0]):
            cause = f"{given} does not hold" if given else "This machine does not know where to find"
            raise InputError(
                f"{cause} the adapter that was measured, {wanted['name']}. Give its folder with --adapter."
            )
        folder = same[0]
    return [folder / name for name in needed_files(sorted(path.name for path in folder.iterdir()), "adapter")]
