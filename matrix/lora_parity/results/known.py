"""Looks up the faults in the tables and the benchmark, which `scripts/known_faults.py` gathers into known.json."""

import functools
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypedDict

KNOWN_FILE = Path(__file__).with_name("known.json")
#: A fault of this kind shows with any adapter, once a case has an image.
WITH_IMAGES = "images"
#: Of these features, which no table has, this much is plain from an engine's source.
READ_IN_SOURCE = {"base_bias": "vLLM refuses any `bias` other than none"}


class PublishedFault(TypedDict):
    """A release of an engine that fails with one kind of adapter."""

    #: None for a fault that shows in any model.
    architecture: str | None
    #: The kind of adapter.
    feature: str
    engine: str
    version: str
    #: The status of its cell.
    status: str
    #: The first later release that agrees.
    fixed_in: str | None


@functools.cache
def _tables() -> dict[str, Any]:
    return dict(json.loads(KNOWN_FILE.read_bytes()))


def known_faults(architecture: str | None, kinds: Collection[str]) -> tuple[bool, list[PublishedFault]]:
    """Returns whether the tables cover the architecture, and the faults that these kinds of adapter have on it.

    Faults that show in any model are among them, whether or not the architecture is covered.
    """
    tables = _tables()
    faults = []
    for fault in tables["faults"]:
        if fault["feature"] in kinds and fault["architecture"] in (None, architecture):
            faults.append(fault)
    return architecture in tables["architectures"], faults


def measured_kinds() -> list[str]:
    """Returns the kinds of adapter that have been measured in an engine, whatever the outcome was."""
    return list(_tables()["kinds"])


def known_since() -> str:
    """Returns the day of the tables' newest measurement, as in 2027-01-31."""
    return str(_tables()["date"])


def newest_releases() -> dict[str, str]:
    """Returns the newest release of each engine that the tables have."""
    return dict(_tables()["newest"])
