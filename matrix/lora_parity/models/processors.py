"""Reads how a model's processor prepares images, and finds the one that was saved with an adapter."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_parity.core.cache import digest
from lora_parity.core.errors import InputError
from lora_parity.models.fetch import Source, Sources
from lora_parity.spec.load import SubjectSpec
from lora_parity.spec.locations import Location
from lora_parity_harness.model_files import json_in

#: An image processor's settings have a file of their own, or since transformers 5 a section in the processor's file.
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
#: These settings name a class or a layout in memory, and change no pixel.
_IDLE_SETTINGS = ("image_processor_type", "processor_class", "auto_map", "data_format", "default_to_square")
#: These switches cut an image into several, and are off unless a file turns them on.
_OFF_BY_DEFAULT = ("do_pan_and_scan", "crop_to_patches")
#: Qwen's processor has two names for each limit on an image's pixels. The one at the top level wins.
_PIXEL_LIMITS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def takes_images(config: Mapping[str, Any]) -> bool:
    """Returns whether the model with this config has a vision tower."""
    return bool(config.get("vision_config"))


def image_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings of the image processor that is saved in a folder. There are none if it has none."""
    nested = json_in(str(folder), PROCESSOR_FILE).get("image_processor")
    return with_settings({}, nested if isinstance(nested, dict) else json_in(str(folder), IMAGE_PROCESSOR_FILE))


def with_settings(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an image processor's settings after some changes, with one spelling for each."""
    changed = dict(settings)
    for name, value in changes.items():
        if value is not None and name not in _IDLE_SETTINGS and name not in _PIXEL_LIMITS:
            changed[name] = value
    size = changed.get("size")
    edges = {edge: pixels for edge, pixels in size.items() if pixels is not None} if isinstance(size, dict) else {}
    for name, edge in _PIXEL_LIMITS.items():
        if changes.get(name) is not None:
            edges[edge] = changes[name]
    if edges:
        changed["size"] = edges
    return changed


def differing_settings(trained: Mapping[str, Any], served: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the trainer's settings that the other side has another value for.

    A file may leave out a setting that has its class's default, which is known here only for a few.
    """
    known = {**dict.fromkeys(_OFF_BY_DEFAULT, False), **served}
    return {name: value for name, value in trained.items() if known.get(name, value) != value}


def saved_processor(adapter: Location, sources: Sources) -> Source | None:
    """Returns the folder of the image processor that was saved with an adapter, if one was."""
    companions = sources.get(adapter, "companions")
    settings = {} if companions.problem else image_settings(companions.folder())
    return dataclasses.replace(companions, digest=digest(settings)) if settings else None


def shared_processor(subject: SubjectSpec, sources: Sources) -> Source | None:
    """Returns the image processor that was saved with a spec's adapters, if it is not the model's own.

    A run has one processor, so it is an error if the adapters were trained with different ones.
    """
    model = sources.get(subject.model, "config")
    if model.problem:
        return None
    models_own = image_settings(model.folder())
    shared = None
    adapters_by_changes = {}
    for adapter in filter(None, subject.real_adapters.values()):
        processor = saved_processor(adapter, sources)
        settings = image_settings(processor.folder()) if processor else models_own
        adapters_by_changes[digest(differing_settings(settings, models_own))] = adapter
        if settings != models_own:
            shared = processor
    if len(adapters_by_changes) > 1:
        first, second, *_ = adapters_by_changes.values()
        raise InputError(
            f"{second.where}: {first.text} and {second.text} were saved with different settings for images, "
            "and the reference has one processor. Give each a spec of its own."
        )
    return shared
