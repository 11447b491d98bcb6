"""Tells which release of a package is installed."""

from __future__ import annotations

import importlib.metadata

from lora_parity_harness.engines.base import Refusal


def at_least(package: str, release: str) -> bool:
    """Returns whether that release or a later one is installed.

    A commit counts as the release that it leads up to. A build that was given no number, as in SGLang's nightly images,
    counts as the newest.
    """
    from packaging.version import Version

    installed = Version(importlib.metadata.version(package))
    before_first_tag = installed.release == (0, 1) and installed.is_devrelease
    if before_first_tag or not any(installed.release):
        return True
    return installed >= Version(release) or Version(installed.base_version) >= Version(release)


def require(package: str, release: str, feature: str) -> None:
    """Refuses a feature unless that release or a later one is installed."""
    if not at_least(package, release):
        raise Refusal(f"{feature} needs {package} {release} or later")
