"""Reads the hub client's own cache, which transformers and the engines fill too."""

from dataclasses import dataclass
from pathlib import Path

from lora_parity.models.file_lists import files_in
from lora_parity_harness.model_files import json_in

#: Each of these lists the shards of a model's weights. transformers takes the first that a model has.
_SHARD_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class Snapshot:
    """The folder with those files of one commit that somebody has fetched. They need not be all of its files."""

    folder: Path
    #: When the revision was first seen to stand for this commit, in seconds since the epoch.
    seen: float

    @property
    def commit(self) -> str:
        return self.folder.name

    def known_files(self) -> list[str]:
        """Returns the files that are here, and the shards of the weights that should be."""
        names = set(files_in(self.folder))
        for index in _SHARD_INDEXES:
            if index in names:
                names.update(json_in(str(self.folder), index).get("weight_map", {}).values())
                break
        return sorted(names)


def snapshot_of(name: str, revision: str) -> Snapshot | None:
    """Returns what the cache has of a branch, tag or commit of a repository, if it has anything."""
    from huggingface_hub import constants, file_download

    repository = Path(constants.HF_HUB_CACHE, file_download.repo_folder_name(repo_id=name, repo_type="model"))
    ref = repository / "refs" / revision
    commit = ref.read_text("utf-8").strip() if ref.is_file() else revision
    folder = repository / "snapshots" / commit
    if not folder.is_dir():
        return None
    dated_by = ref if ref.is_file() else folder
    return Snapshot(folder, dated_by.stat().st_mtime)
