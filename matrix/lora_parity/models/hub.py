"""Looks up and downloads repositories of the Hugging Face hub, and words that hub's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import HubRefused, HubUnreachable, InputError, http_status, not_fetched
from lora_parity.core.events import Listener
from lora_parity.models.file_lists import weight_files
from lora_parity.spec.locations import Location


class Withheld(HubRefused):
    """The hub refuses access, which need not be a mistake in the spec."""


class HubListing(TypedDict):
    """What the hub says of one revision of a repository. The cache keeps it as JSON."""

    commit: str
    files: list[str]
    #: It is 0 unless the weights are in safetensors files, since the hub counts only those.
    parameters: int
    #: The size of the weights. It is asked for only where the hub has not counted the parameters.
    bytes: int


class HubRepository:
    """The repository that a location names. `kind` is what the spec takes from it, such as "model" or "adapter"."""

    def __init__(self, location: Location, kind: str, cache: Cache, listener: Listener) -> None:
        self.name, _, self._revision = location.text.partition("@")
        self._location = location
        self._kind = kind
        self._cache = cache
        self._listener = listener

    def listing(self, *, refresh: bool) -> HubListing:
        """Returns the repository's commit and files, which are remembered until `refresh` asks the hub again."""
        return self._cache.remember("hub", digest(self._location.text), self._look_up, refresh=refresh)

    def fetch(self, commit: str, files: list[str]) -> Path:
        """Returns the folder that holds these files of a commit. They are downloaded unless all are there already."""
        if not files:
            raise InputError(f"{self._location.where}: {self.name} holds no {self._kind} files.")
        with _hub_client(self._location) as hub:
            paths = [hub.try_to_load_from_cache(self.name, file, revision=commit) for file in files]
        if not all(isinstance(path, str) for path in paths):
            self._check_online()
            with self._listener.step(f"fetching the {self._kind} {self.name}"), _hub_client(self._location) as hub:
                paths = [hub.hf_hub_download(self.name, file, revision=commit) for file in files]
        return Path(paths[0]).parent

    def _look_up(self) -> HubListing:
        self._check_online()
        with _hub_client(self._location) as hub:
            info = hub.model_info(self.name, revision=self._revision or None)
            if not info.safetensors and self._kind != "adapter":
                info = hub.model_info(self.name, revision=info.sha, files_metadata=True)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings}
        top_level_files = [name for name in sizes if "/" not in name]
        return HubListing(
            commit=info.sha,
            files=list(sizes),
            parameters=info.safetensors.total if info.safetensors else 0,
            bytes=sum(sizes[name] for name in weight_files(top_level_files)),
        )

    def _check_online(self) -> None:
        if self._cache.offline:
            problem = not_fetched(f"`{self._location.text}`")
            raise HubUnreachable(f"{self._location.where}: {problem}.", self._location.text)


@contextmanager
def _hub_client(location: Location) -> Iterator[Any]:
    """Yields the module `huggingface_hub`, which is slow to import, and turns its errors into this tool's."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    opening = f"{location.where}: `{location.text}`"
    try:
        yield huggingface_hub
    except errors.GatedRepoError as error:
        message = f"{opening} is gated. Accept its terms on its hub page, then set HF_TOKEN."
        raise Withheld(message, location.text) from error
    except Exception as error:  # The hub client's HTTP library, and so its errors, differ from release to release.
        status = http_status(error)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            refusal = Withheld if status == 403 else HubRefused
            message = (
                f"{opening} is no folder beside the spec, and the hub doesn't serve it. "
                "Check the name and revision; if it is private, set HF_TOKEN."
            )
            raise refusal(message, location.text) from error
        message = f"{opening} could not be fetched from the hub: {type(error).__name__}: {error}"
        raise HubUnreachable(message, location.text) from error
