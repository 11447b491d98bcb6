"""Reads how a model's processor prepares images."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def saved_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings of the image processor that is saved in a folder, as they are written. There may be none."""
    nested = json_in(str(folder), PROCESSOR_FILE).get("image_processor")
    return nested if isinstance(nested, dict) else json_in(str(folder), IMAGE_PROCESSOR_FILE)


def image_settings(folder: Path) -> dict[str, Any]:
    """Returns those of the saved settings that can change an image, with one spelling for each."""
    return with_settings({}, saved_settings(folder))


def trainers_processor_files(adapter: Path, model: Path) -> dict[str, dict[str, Any]]:
    """Returns the content of each file that must replace the model's, for its processor to be the trainer's."""
    settings = saved_settings(adapter)
    if not settings:
        return {}
    files = {IMAGE_PROCESSOR_FILE: settings}
    if processor := json_in(str(adapter), PROCESSOR_FILE) or json_in(str(model), PROCESSOR_FILE):
        # Releases of transformers differ in which of the two places they read.
        files[PROCESSOR_FILE] = (
            processor | {"image_processor": settings} if "image_processor" in processor else processor
        )
    return files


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


def as_keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an image processor's settings as the keywords of a call, with the spelling that wins."""
    keywords = dict(settings)
    if isinstance(keywords.get("size"), dict) and set(keywords["size"]) == set(_PIXEL_LIMITS.values()):
        size = keywords.pop("size")
        keywords.update({name: size[edge] for name, edge in _PIXEL_LIMITS.items()})
    return keywords


def differing_settings(trained: Mapping[str, Any], served: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the trainer's settings that the other side has another value for.

    A file may leave out a setting that has its class's default, which is known here only for a few.
    """
    known = {**dict.fromkeys(_OFF_BY_DEFAULT, False), **served}
    return {name: value for name, value in trained.items() if known.get(name, value) != value}
