"""Tells which release of a package is installed."""

from __future__ import annotations

import importlib.metadata

from lora_parity_harness.engines.base import Refusal


def at_least(package: str, release: str) -> bool:
    """Returns whether that release or a later one is installed. A commit counts as the release that it leads up to."""
    from packaging.version import Version

    installed = Version(importlib.metadata.version(package))
    return installed >= Version(release) or Version(installed.base_version) >= Version(release)


def require(package: str, release: str, feature: str) -> None:
    """Refuses a feature unless that release or a later one is installed."""
    if not at_least(package, release):
        raise Refusal(f"{feature} needs {package} {release} or later")
