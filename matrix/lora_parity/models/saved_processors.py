"""Finds the image processor that a spec's adapters were trained with, among the files that were saved beside them."""

from dataclasses import dataclass
from typing import Any

from lora_parity.core.cache import digest
from lora_parity.core.errors import InputError
from lora_parity.models.fetch import Sources
from lora_parity.models.processors import differing_settings, image_settings, saved_settings, with_settings
from lora_parity.spec.load import SubjectSpec


@dataclass(frozen=True)
class SavedProcessor:
    """An image processor that was saved with an adapter."""

    #: Its settings as they are written, and those of them that are not the model's, in the one spelling.
    saved: dict[str, Any]
    changes: dict[str, Any]


def shared_processor(subject: SubjectSpec, sources: Sources) -> SavedProcessor | None:
    """Returns the image processor that was saved with a spec's adapters, unless it is the model's.

    A run has one processor, so it is an error if the adapters were trained with different ones.
    """
    model = sources.get(subject.model, "config")
    if model.problem:
        return None
    models_own = image_settings(model.folder())
    shared = None
    adapters_by_changes = {}
    for adapter in filter(None, subject.real_adapters.values()):
        companions = sources.get(adapter, "companions")
        saved = {} if companions.problem else saved_settings(companions.folder())
        settings = with_settings({}, saved) or models_own
        changes = differing_settings(settings, models_own)
        adapters_by_changes[digest(changes)] = adapter
        if settings != models_own:
            shared = SavedProcessor(saved, changes)
    if len(adapters_by_changes) > 1:
        first, second, *_ = adapters_by_changes.values()
        raise InputError(
            f"{second.where}: {first.text} and {second.text} were saved with different settings for images, "
            "and the reference has one processor. Give each a spec of its own."
        )
    return shared
