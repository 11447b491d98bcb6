"""Looks up and downloads repositories of the Hugging Face hub, and words that hub's errors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import HubRefused, HubUnreachable, InputError, http_status
from lora_parity.core.events import Listener
from lora_parity.core.memory import how_long_ago
from lora_parity.core.text import short, some
from lora_parity.models.file_lists import weight_files
from lora_parity.models.hub_cache import snapshot_of
from lora_parity.spec.locations import Location

_COMMIT = re.compile(r"[0-9a-f]{40}")
_DEFAULT_BRANCH = "main"
_OFFLINE_ADVICE = "Run the command once with a network, or `lora-parity build` for a spec."


class Withheld(HubRefused):
    """The hub refuses access, which need not be a mistake in the spec."""


@dataclass(frozen=True)
class HubListing:
    """What is known of one commit of a repository. The cache stores these fields by name."""

    commit: str
    files: list[str]
    #: It is 0 unless the weights are in safetensors files, since the hub counts only those.
    parameters: int = 0
    #: The size of the weights. It is asked for only where the hub has not counted the parameters.
    bytes: int = 0
    #: It is False if the files are only those that the hub's cache happens to have.
    complete: bool = True


@dataclass(frozen=True)
class _CachedListing:
    """A listing from an earlier time, which is given in seconds since the epoch."""

    listing: HubListing
    seen: float


class HubRepository:
    """The repository that a location names. `kind` is what the spec takes from it, such as "model" or "adapter"."""

    def __init__(self, location: Location, kind: str, cache: Cache, listener: Listener) -> None:
        self.name, _, revision = location.text.partition("@")
        self._revision = revision or _DEFAULT_BRANCH
        self._location = location
        self._kind = kind
        self._cache = cache
        self._listener = listener
        #: Whether the listing is an old one, because the hub could not be asked.
        self._cut_off = False

    def listing(self, *, refresh: bool) -> HubListing:
        """Returns the repository's commit and files. Each command asks the hub once what a branch or tag stands for.

        If the hub can't be asked, the last answer is used, unless `refresh` forbids that. A refusal is an answer, so
        no cached copy stands in for a repository that is gone or has been closed.
        """
        key = ("hub", self.name, self._revision)
        listing, self._cut_off = self._cache.memory.once(key, lambda: self._resolve(refresh))
        return listing

    def fetch(self, commit: str, files: list[str]) -> Path:
        """Returns the folder that holds these files of a commit, and perhaps others. It downloads those it lacks."""
        if not files:
            raise InputError(f"{self._location.where}: {self.name} holds no {self._kind} files.")
        with _hub_client(self._location) as hub:
            paths = {file: hub.try_to_load_from_cache(self.name, file, revision=commit) for file in files}
        missing = [file for file, path in paths.items() if not isinstance(path, str)]
        if missing:
            # The hub's client would try each file for a long time.
            if self._cut_off or self._offline_switch():
                raise self.not_cached(f"lacks {some(missing, 3)} of commit {short(commit)}")
            with self._listener.step(f"fetching the {self._kind} {self.name}"), _hub_client(self._location) as hub:
                for file in missing:
                    paths[file] = hub.hf_hub_download(self.name, file, revision=commit)
        depth = files[0].count("/")
        return Path(paths[files[0]]).parents[depth]

    def not_cached(self, problem: str) -> HubUnreachable:
        """Returns the error for a cached copy that won't do. `problem` follows the words "the copy"."""
        return HubUnreachable(
            f"{self._location.where}: the cached copy of `{self._location.text}` {problem}, and "
            f"{self._why_not_asked()}. {_OFFLINE_ADVICE}",
            self._location.text,
        )

    def _resolve(self, refresh: bool) -> tuple[HubListing, bool]:
        """Returns the listing, and whether it stands in for a hub that could not be asked."""
        is_commit = _COMMIT.fullmatch(self._revision)
        if is_commit and (kept := self._kept(self._revision)):
            return kept.listing, False
        try:
            listing = self._look_up()
        except HubUnreachable:
            cached = None if refresh else self._last_seen()
            if cached is None:
                raise
            self._note_cached(cached)
            return cached.listing, True
        # A spec that names the commit then has nothing to ask.
        for revision in (listing.commit, self._revision):
            self._cache.write("hub", self._key(revision), vars(listing))
        if not is_commit:
            self._listener.note(f"{self._location.text} is at commit {short(listing.commit)} on the hub.")
        return listing, False

    def _look_up(self) -> HubListing:
        if self._offline_switch():
            raise HubUnreachable(
                f"{self._location.where}: `{self._location.text}` has to be fetched, and {self._why_not_asked()}. "
                f"{_OFFLINE_ADVICE}",
                self._location.text,
            )
        with _hub_client(self._location) as hub:
            timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
            revision = None if self._revision == _DEFAULT_BRANCH else self._revision
            info = hub.model_info(self.name, revision=revision, timeout=timeout)
            if kept := self._kept(info.sha):
                return kept.listing
            is_model = any(file.rfilename == "config.json" for file in info.siblings)
            if is_model and not info.safetensors:
                info = hub.model_info(self.name, revision=info.sha, files_metadata=True, timeout=timeout)
        sizes = {file.rfilename: file.size or 0 for file in info.siblings}
        top_level_files = [name for name in sizes if "/" not in name]
        return HubListing(
            commit=info.sha,
            files=list(sizes),
            parameters=info.safetensors.total if info.safetensors else 0,
            bytes=sum(sizes[name] for name in weight_files(top_level_files)),
        )

    def _key(self, revision: str) -> str:
        return digest(self.name if revision == _DEFAULT_BRANCH else f"{self.name}@{revision}")

    def _kept(self, revision: str) -> _CachedListing | None:
        """Returns what the hub last told this tool of a revision."""
        key = self._key(revision)
        fields = self._cache.read("hub", key)
        if fields is None:
            return None
        return _CachedListing(HubListing(**fields), self._cache.written("hub", key))

    def _last_seen(self) -> _CachedListing | None:
        """Returns the latest commit that this tool, or any user of the hub's cache, has seen for the revision."""
        kept = self._kept(self._revision)
        snapshot = snapshot_of(self.name, self._revision)
        if snapshot is None:
            return kept
        if kept and (kept.listing.commit == snapshot.commit or kept.seen >= snapshot.seen):
            return kept
        if listed := self._kept(snapshot.commit):
            return _CachedListing(listed.listing, snapshot.seen)
        files = snapshot.known_files()
        weights = [snapshot.folder / name for name in weight_files(files)]
        weight_bytes = sum(file.stat().st_size for file in weights if file.is_file())
        return _CachedListing(HubListing(snapshot.commit, files, bytes=weight_bytes, complete=False), snapshot.seen)

    def _note_cached(self, cached: _CachedListing) -> None:
        text = (
            f"{self._location.text} is taken from the cache, since {self._why_not_asked()}: commit "
            f"{short(cached.listing.commit)}, as of {how_long_ago(cached.seen)}."
        )
        if not cached.listing.complete:
            text += " It may have more files than the cache has, such as a chat template."
        self._listener.note(text)

    def _offline_switch(self) -> str | None:
        """Returns the flag or variable that forbids asking the hub, if one does."""
        from huggingface_hub import constants

        if self._cache.offline:
            return "--offline"
        return "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else None

    def _why_not_asked(self) -> str:
        switch = self._offline_switch()
        return f"{switch} forbids asking the hub" if switch else "the hub can't be reached"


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
