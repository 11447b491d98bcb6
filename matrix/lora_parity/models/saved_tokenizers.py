"""Finds the tokenizer that an adapter was trained with, among the files that were saved beside it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity.core.files import file_digest
from lora_parity.models.fetch import Sources
from lora_parity.models.file_lists import files_in, needed_files
from lora_parity.spec.load import SubjectSpec
from lora_parity.spec.locations import CHAT_TEMPLATE, TOKENIZER_CONFIG, TOKENIZER_FILES, VOCABULARY_FILES, Location
from lora_parity_harness.model_files import json_in

#: Each of these changes a tokenizer, even where it is saved alone.
_PARTS = (*TOKENIZER_FILES, "special_tokens_map.json")


@dataclass(frozen=True)
class SavedTokenizer:
    """A tokenizer that was saved with an adapter."""

    #: It is the adapter's own if `is_whole`. Otherwise it is a copy of the model's with the adapter's parts over it.
    location: Location
    is_whole: bool
    #: It is equal for two adapters that have the same files.
    content: str


def saved_tokenizer(adapter: Location, model: Location, sources: Sources, cache: Cache) -> SavedTokenizer | None:
    """Returns the tokenizer that was saved with an adapter, or None if no part of one was."""
    companions = sources.get(adapter, "companions")
    if companions.problem:
        return None
    folder = companions.folder()
    parts = {name: file_digest(folder / name) for name in _PARTS if (folder / name).is_file()}
    if not parts:
        return None
    if TOKENIZER_CONFIG in parts and any(name in parts for name in VOCABULARY_FILES):
        return SavedTokenizer(adapter, is_whole=True, content=digest(parts))

    base = sources.get(model, "tokenizer")
    if base.problem:
        return None

    def write(target: Path) -> None:
        for name in needed_files(files_in(base.folder()), "tokenizer"):
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(base.folder() / name, target / name)
        if "chat_template" in json_in(str(folder), TOKENIZER_CONFIG):
            # The model's template file would win over the one in the adapter's config.
            (target / CHAT_TEMPLATE).unlink(missing_ok=True)
        for name in parts:
            shutil.copyfile(folder / name, target / name)

    combined = cache.made("tokenizers", digest(base.key, parts), write)
    location = Location(f"{model.text} with the files in {adapter.text}", adapter.where, combined)
    return SavedTokenizer(location, is_whole=False, content=digest(parts))


def shared_tokenizer(subject: SubjectSpec, sources: Sources, cache: Cache) -> tuple[Location | None, list[str]]:
    """Returns the tokenizer that was saved with a spec's adapters, if there is one, and notes on which is used.

    A run has one tokenizer, so that one is taken only if all of the adapters have the same.
    """
    saved = []
    for adapter in subject.adapters.values():
        if isinstance(adapter, Location) and (tokenizer := saved_tokenizer(adapter, subject.model, sources, cache)):
            saved.append((adapter, tokenizer))
    if not saved:
        return None, []
    adapter, first = saved[0]
    if [tokenizer.content for _, tokenizer in saved] == [first.content] * len(subject.adapters):
        return first.location, [f"{adapter.where}: the reference has the tokenizer saved in {adapter.text}."]
    note = (
        f"{adapter.where}: {adapter.text} has a tokenizer that not all adapters share, so the model's is used. "
        "Set `tokenizer` for another."
    )
    return None, [note]
