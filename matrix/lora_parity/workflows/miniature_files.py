"""Finds the files that `repro` needs for a cell that was measured on a miniature. They are in this machine's cache."""

import io
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError
from lora_parity.models.fetch import generated_folder
from lora_parity.results.cells import Cell


def generated_adapter_files(cell: Cell) -> list[Path] | None:
    """Returns the files of the miniature's adapter without its weights, or None if the cell had a real model."""
    if not _had_miniature(cell):
        return None
    folder = _cached_folder("adapters", cell.sources["adapter"])
    return [file for file in folder.iterdir() if file.suffix != ".safetensors"]


def generated_model_files(scratch: Path, cell: Cell) -> dict[str, Path]:
    """Returns the files from which a repro makes the cell's miniature again, each by its name in the repro folder.

    With a large vocabulary the weights take 100 MB and the tokenizer 10. So the weights are left for seeded.py to make
    again, and the other files are packed into an archive in `scratch`.
    """
    from lora_parity.models import seeded

    folder = _cached_folder("miniatures", cell.sources["model"])
    archive_path = scratch / "model.tar.gz"
    with tarfile.open(archive_path, "w:gz", compresslevel=6) as archive:
        for file in sorted(folder.iterdir()):
            if file.suffix == ".safetensors":
                continue
            member = tarfile.TarInfo(file.name)
            member.size = file.stat().st_size
            archive.addfile(member, io.BytesIO(file.read_bytes()))
    return {archive_path.name: archive_path, "seeded.py": Path(seeded.__file__)}


def _had_miniature(cell: Cell) -> bool:
    return bool(cell.sources.get("model", {}).get("miniature"))


def _cached_folder(kind: str, source: Mapping[str, Any]) -> Path:
    """Returns where the cache has the files of one of a cell's `sources`. Raises InputError if it lacks them."""
    folder = generated_folder(Cache.default(), kind, source["digest"])
    if folder is None:
        raise InputError(f"The miniature of {source['name']} is not in this machine's cache. Run the spec here first.")
    return folder
