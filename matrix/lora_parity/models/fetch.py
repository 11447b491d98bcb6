"""Turns a location into a source: a digest at once, and files only when an engine needs them."""

import functools
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import HubRefused, HubUnreachable, InputError, http_status, not_fetched
from lora_parity.core.events import Listener
from lora_parity.core.resources import code_digest
from lora_parity.models.file_lists import CONSOLIDATED, needed_files, weight_files
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import Location, folder_problem
from lora_parity_harness.model_files import model_config

#: Stored results name a synthetic adapter by a digest that has one of these two numbers in it, by the type of model.
#: They are never changed: the cache goes by the code that writes the adapter.
FIRST_MODEL_TYPES = (None, "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")
FIRST_TYPES_NUMBER = 2
OTHER_TYPES_NUMBER = 3


class Withheld(HubRefused):
    """The hub refuses access, which need not be a mistake in the spec."""


@dataclass(frozen=True)
class Source:
    name: str
    digest: str
    folder: Callable[[], Path]
    revision: str | None = None
    #: 0 where it is not known.
    parameters: int = 0
    #: Whether it is a folder of the user's, so that nothing is fetched or made for it.
    local: bool = False
    #: Why it can't be had, in a lenient plan.
    problem: str | None = None
    synthetic: Synthetic | None = None
    #: A model's config.json, for which no weights are fetched.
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
        recipe = {"synthetic": self.synthetic.kind, "seed": self.synthetic.seed} if self.synthetic else {}
        return {"name": self.name, "revision": self.revision, "digest": self.digest, **recipe, **self.labels}


def generated_key(recipe: str) -> str:
    """Returns the key in the cache of the files that this release's code writes for a recipe's digest."""
    return digest(recipe, code_digest("models"))


def _bytes_each(config: Mapping[str, Any]) -> int:
    """Checkpoints mostly have two bytes a parameter."""
    return 4 if "float32" in (config.get("dtype"), config.get("torch_dtype")) else 2


class Sources:
    def __init__(
        self,
        cache: Cache,
        listener: Listener,
        *,
        refresh: bool = False,
        lenient: bool = False,
        consolidated: bool = False,
    ) -> None:
        """Only with `consolidated` is a model's second copy of its weights fetched."""
        self._lenient, self._consolidated = lenient, consolidated
        self._cache = cache
        self._listener = listener
        self._refresh = refresh
        self._found: dict[tuple[str, str], Source] = {}

    def get(self, location: Location, kind: str) -> Source:
        if (location.text, kind) not in self._found:
            folder = location.folder
            found = self._local(location.text, folder, kind) if folder else self._hub(location, kind)
            self._found[location.text, kind] = found
        return self._found[location.text, kind]

    def adapter(self, given: Location | Synthetic, model: Location) -> Source:
        if isinstance(given, Location):
            return self.get(given, "adapter")
        return self.synthetic(given, self.get(model, "model"), model.where)

    def synthetic(self, given: Synthetic, base: Source, where: str) -> Source:
        number = FIRST_TYPES_NUMBER if base.config().get("model_type") in FIRST_MODEL_TYPES else OTHER_TYPES_NUMBER
        recipe = digest(given.kind, given.seed, number, base.digest)

        def make(folder: Path) -> None:
            from lora_parity.models.synthetic import write_adapter

            try:
                write_adapter(given, base.folder(), folder)
            except ValueError as error:
                raise InputError(f"{where}: no synthetic adapter `{given.kind}` fits this model: {error}.") from error

        folder = functools.partial(self._cache.made, "adapters", generated_key(recipe), make)
        return Source(f"synthetic {given.kind}", recipe, folder, problem=base.problem, synthetic=given, generated=True)

    def _local(self, name: str, folder: Path, kind: str) -> Source:
        names = sorted(file for file in os.listdir(folder) if (folder / file).is_file())
        content = digest({file: self._hash(folder / file) for file in needed_files(names, kind)})
        config = functools.cache(lambda: model_config(str(folder)))
        parameters = sum((folder / file).stat().st_size for file in weight_files(names)) // _bytes_each(config())
        if self._cache.read("folders", content) != str(folder):
            # Results name no path, so this is how `repro` finds it again.
            self._cache.write("folders", content, str(folder))
        return Source(name, content, lambda: folder, None, parameters, local=True, config=config)

    def _hash(self, file: Path) -> str:
        def read() -> str:
            content = hashlib.sha256()
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    content.update(block)
            return content.hexdigest()

        stat = file.stat()
        if stat.st_size < 1 << 24:
            return read()
        state = digest(str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return self._cache.remember("hashes", state, read)

    def _check_online(self, location: Location) -> None:
        if self._cache.offline:
            raise HubUnreachable(f"{location.where}: {not_fetched(f'`{location.text}`')}.", location.text)

    def _hub(self, location: Location, kind: str) -> Source:
        repository, _, revision = location.text.partition("@")

        def look_up() -> dict[str, Any]:
            self._check_online(location)
            with _hub_errors(location) as hub:
                info = hub.model_info(repository, revision=revision or None)
                # The hub counts only the parameters in safetensors files.
                if not info.safetensors and kind != "adapter":
                    info = hub.model_info(repository, revision=info.sha, files_metadata=True)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings}
            weights = sum(sizes[name] for name in weight_files([name for name in sizes if "/" not in name]))
            parameters = info.safetensors.total if info.safetensors else 0
            return {"commit": info.sha, "files": list(sizes), "parameters": parameters, "bytes": weights}

        again = self._refresh and not any(text == location.text for text, _ in self._found)
        try:
            info = self._cache.remember("hub", digest(location.text), look_up, refresh=again)
        except Withheld as error:
            if not self._lenient:
                raise
            return Source(repository, digest(location.text), Path, problem=str(error))

        def fetch(files: list[str]) -> Path:
            if not files:
                raise InputError(f"{location.where}: {repository} holds no {kind} files.")
            with _hub_errors(location) as hub:
                found = [hub.try_to_load_from_cache(repository, name, revision=info["commit"]) for name in files]
            if not all(isinstance(path, str) for path in found):
                self._check_online(location)
                with self._listener.step(f"fetching the {kind} {repository}"), _hub_errors(location) as hub:
                    found = [hub.hf_hub_download(repository, name, revision=info["commit"]) for name in files]
            return Path(found[0]).parent

        @functools.cache
        def config() -> dict[str, Any]:
            return model_config(str(fetch(["config.json"]))) if "config.json" in info["files"] else {}

        @functools.cache
        def download() -> Path:
            files, own = needed_files(info["files"], kind), weight_files(info["files"])
            folder = fetch([n for n in files if self._consolidated or n in own or not fnmatch(n, CONSOLIDATED)])
            if problem := folder_problem(folder, kind):
                raise InputError(f"{location.where}: the {kind} {repository} {problem}.")
            return folder

        parameters = info["parameters"] or (info.get("bytes", 0) and info["bytes"] // _bytes_each(config()))
        return Source(repository, digest(info["commit"]), download, info["commit"], parameters, config=config)


@contextmanager
def _hub_errors(location: Location) -> Iterator[Any]:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    subject = f"{location.where}: `{location.text}`"
    try:
        yield huggingface_hub
    except errors.GatedRepoError as error:
        raise Withheld(
            f"{subject} is gated. Accept its terms on its hub page, then set HF_TOKEN.", location.text
        ) from error
    except Exception as error:  # The hub client's HTTP library, and so its errors, differ from release to release.
        status = http_status(error)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise (Withheld if status == 403 else HubRefused)(
                f"{subject} is no folder beside the spec, and the hub doesn't serve it. "
                "Check the name and revision; if it is private, set HF_TOKEN.",
                location.text,
            ) from error
        raise HubUnreachable(
            f"{subject} could not be fetched from the hub: {type(error).__name__}: {error}", location.text
        ) from error
