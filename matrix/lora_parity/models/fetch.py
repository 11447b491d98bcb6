"""Turns a location into a source: a digest at once, and files only when an engine needs them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener
from lora_parity.core.files import file_digest
from lora_parity.core.resources import code_digest
from lora_parity.models.file_lists import CONSOLIDATED, files_in, needed_files, weight_files
from lora_parity.models.hub import HubListing, HubRepository, Withheld
from lora_parity.spec.gguf.exports import Export
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import Location, folder_problem
from lora_parity_harness.model_files import model_config

#: Stored results name a synthetic adapter by a digest that has one of these two numbers in it, by the type of model.
#: `report` merges and compares results by that digest, and `repro` checks it. The cache goes by the writing code.
FIRST_MODEL_TYPES = (None, "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")
FIRST_TYPES_NUMBER = 2
OTHER_TYPES_NUMBER = 3

_MIB = 2**20
#: The hash of a file of at least this many bytes is remembered for as long as the file is unchanged.
_LARGE_FILE_BYTES = 16 * _MIB


@dataclass(frozen=True)
class Source:
    """The files of a model, a tokenizer or an adapter, which need not be on this machine yet."""

    name: str
    digest: str
    #: Returns the folder with its files, after fetching or making them if need be.
    folder: Callable[[], Path]
    #: Its commit, if it is from the hub.
    revision: str | None = None
    #: The number of a model's parameters, or 0 where that is not known.
    parameters: int = 0
    #: Whether it is a folder of the user's, so that nothing is fetched or made for it.
    local: bool = False
    #: Why it can't be had, in a lenient plan.
    problem: str | None = None
    synthetic: Synthetic | None = None
    #: Returns a model's config.json, for which no weights are fetched.
    config: Callable[[], dict[str, Any]] = dict
    #: What results say of it, beside its name and digest.
    labels: Mapping[str, Any] = field(default_factory=dict)
    #: Whether this tool writes its files. Its `digest` then stands for their recipe.
    generated: bool = False

    @property
    def key(self) -> str:
        """What the cache knows it by. Results name it by `digest`, which stays the same from release to release."""
        return generated_key(self.digest) if self.generated else self.digest

    def to_json(self) -> dict[str, Any]:
        """Returns what results say of it."""
        described: dict[str, Any] = {"name": self.name, "revision": self.revision, "digest": self.digest}
        if self.synthetic:
            described["synthetic"] = self.synthetic.kind
            described["seed"] = self.synthetic.seed
        described.update(self.labels)
        return described


def generated_key(recipe: str) -> str:
    """Returns the key in the cache of the files that this release's code writes for a recipe's digest."""
    return digest(recipe, code_digest("models"))


def generated_folder(cache: Cache, kind: str, recipe: str) -> Path | None:
    """Returns the folder in which the cache has the files that a stored result names by this digest, if it has them."""
    # Results of the first release name the folder itself. A stranger's digest must not lead out of the cache.
    for name in (generated_key(recipe), Path(recipe).name):
        if name.isalnum() and (cache.root / kind / name).is_dir():
            return cache.root / kind / name
    return None


class Sources:
    """Makes the source of each location once.

    With `refresh`, a cached commit doesn't stand in for a hub that can't be reached. With `lenient`, a repository that
    the hub withholds gives a source with a `problem`. Only with `consolidated` is a model's second copy of its weights
    fetched.
    """

    def __init__(
        self,
        cache: Cache,
        listener: Listener,
        *,
        refresh: bool = False,
        lenient: bool = False,
        consolidated: bool = False,
    ) -> None:
        self._cache = cache
        self._listener = listener
        self._refresh = refresh
        self._lenient = lenient
        self._consolidated = consolidated
        #: The sources that were made, by their location's text and their kind.
        self._sources: dict[tuple[str, str], Source] = {}

    def get(self, location: Location, kind: str) -> Source:
        """Returns the source of a location's files of one kind, which `needed_files` lists."""
        key = (location.text, kind)
        if key not in self._sources:
            if location.folder:
                self._sources[key] = self._from_folder(location.text, location.folder, kind)
            else:
                self._sources[key] = self._from_hub(location, kind)
        return self._sources[key]

    def adapter(self, given: Location | Synthetic, model: Location) -> Source:
        """Returns the source of an adapter. A synthetic one is made to fit the model."""
        if isinstance(given, Location):
            return self.get(given, "adapter")
        return self.synthetic(given, self.get(model, "model"), model.where)

    def synthetic(self, given: Synthetic, base: Source, where: str) -> Source:
        """Returns the source of a synthetic adapter for the model `base`, which the spec names at `where`."""
        model_type = base.config().get("model_type")
        number = FIRST_TYPES_NUMBER if model_type in FIRST_MODEL_TYPES else OTHER_TYPES_NUMBER
        recipe = digest(given.kind, given.seed, number, base.digest)

        def write(folder: Path) -> None:
            from lora_parity.models.synthetic import write_adapter

            try:
                write_adapter(given, base.folder(), folder)
            except ValueError as error:
                raise InputError(f"{where}: no synthetic adapter `{given.kind}` fits this model: {error}.") from error

        folder = functools.partial(self._cache.made, "adapters", generated_key(recipe), write)
        return Source(f"synthetic {given.kind}", recipe, folder, problem=base.problem, synthetic=given, generated=True)

    def export(self, export: Export) -> Source:
        """Returns the source of a user's GGUF file, whose `folder` is that file. Its labels say what it is."""
        content_digest = digest([self._hash(file) for file in export.files])

        def read() -> dict[str, object]:
            from lora_parity.models.gguf.exports import read_header

            return dict(read_header(export))

        header = self._cache.remember("inspections", generated_key(content_digest), read)
        return Source(export.text, content_digest, lambda: export.path, local=True, labels=header)

    def _from_folder(self, name: str, folder: Path, kind: str) -> Source:
        """Returns the source of a folder of the user's, whose digest is that of its files' content."""
        files = files_in(folder)
        hashes = {file: self._hash(folder / file) for file in needed_files(files, kind)}
        content_digest = digest(hashes)
        config = functools.cache(lambda: model_config(str(folder)))
        weight_bytes = sum((folder / file).stat().st_size for file in weight_files(files))
        parameters = _parameters_in(weight_bytes, config())
        if self._cache.read("folders", content_digest) != str(folder):
            # Results name no path, so this is how `repro` finds it again.
            self._cache.write("folders", content_digest, str(folder))
        return Source(name, content_digest, lambda: folder, parameters=parameters, local=True, config=config)

    def _hash(self, file: Path) -> str:
        stat = file.stat()
        if stat.st_size < _LARGE_FILE_BYTES:
            return file_digest(file)
        state = digest(str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return self._cache.remember("hashes", state, lambda: file_digest(file))

    def _from_hub(self, location: Location, kind: str) -> Source:
        """Returns the source of a repository of the hub, whose digest is that of its commit."""
        repository = HubRepository(location, kind, self._cache, self._listener)
        try:
            listing = repository.listing(refresh=self._refresh)
        except Withheld as error:
            if not self._lenient:
                raise
            return Source(repository.name, digest(location.text), Path, problem=str(error))
        commit = listing.commit
        files = self._files_to_fetch(listing.files, kind)
        source_digest = digest(commit)
        if not listing.complete:
            _check_enough_is_cached(repository, listing, kind)
            # What is measured on some of a commit's files must not be taken for an answer about all of them.
            source_digest = digest(commit, files)

        @functools.cache
        def config() -> dict[str, Any]:
            if "config.json" not in listing.files:
                return {}
            return model_config(str(repository.fetch(commit, ["config.json"])))

        @functools.cache
        def download() -> Path:
            if kind == "model" and not listing.complete and not weight_files(files):
                raise repository.not_cached("has no weights")
            folder = repository.fetch(commit, files)
            if kind != "companions" and (problem := folder_problem(folder, kind)):
                if not listing.complete:
                    raise repository.not_cached(problem)
                raise InputError(f"{location.where}: the {kind} {repository.name} {problem}.")
            return folder

        parameters = listing.parameters
        if not parameters and listing.bytes and kind in ("model", "config"):
            parameters = _parameters_in(listing.bytes, config())
        return Source(repository.name, source_digest, download, commit, parameters, config=config)

    def _files_to_fetch(self, files: list[str], kind: str) -> list[str]:
        """Returns the needed files, without consolidated weights that are a second copy which no engine prefers."""
        needed = needed_files(files, kind)
        if kind == "adapter":
            # Its folder is looked at as a whole, so it must not depend on what others have fetched into it.
            return list(dict.fromkeys(needed + needed_files(files, "companions")))
        if self._consolidated:
            return list(needed)
        main_weights = weight_files(files)
        return [file for file in needed if file in main_weights or not fnmatch(file, CONSOLIDATED)]


def _check_enough_is_cached(repository: HubRepository, listing: HubListing, kind: str) -> None:
    """Raises HubUnreachable if the files that others have left in the hub's cache can't be all that is needed."""
    if not needed_files(listing.files, kind):
        raise repository.not_cached(f"has no {kind} files")
    if kind in ("model", "config") and "config.json" not in listing.files:
        raise repository.not_cached("has no config.json")


def _parameters_in(weight_bytes: int, config: Mapping[str, Any]) -> int:
    """Returns about how many parameters a checkpoint of this size has. Most have two bytes for each."""
    in_float32 = "float32" in (config.get("dtype"), config.get("torch_dtype"))
    bytes_each = 4 if in_float32 else 2
    return weight_bytes // bytes_each
