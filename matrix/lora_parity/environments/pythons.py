"""Chooses the Python for entries that leave it open."""

from __future__ import annotations

from collections.abc import Sequence

from lora_parity.environments.index import Index
from lora_parity.spec.versions import GIT

#: Best first: 3.11 has wheels for the widest span of torch and the engines.
PYTHONS = ("3.11", "3.12", "3.10", "3.13", "3.14", "3.9")


def python_choices(index: Index, offered: Sequence[str], pins: Sequence[dict[str, str]]) -> list[list[str]]:
    """For each set of pins, the Pythons to try in turn.

    Each Python needs its own copy of torch, so the one that suits the most runs comes first for all of them.
    """

    def suits(python: str, pinned: dict[str, str]) -> bool:
        releases = (index.release(name, version) for name, version in pinned.items() if not version.startswith(GIT))
        return all(release is None or release.suits(python) for release in releases)

    suitable = [[python for python in offered if suits(python, pinned)] for pinned in pins]
    ranked = sorted(offered, key=lambda python: -sum(python in pythons for pythons in suitable))
    # Where none suits, the resolver is asked anyway, and gives the reason.
    return [[python for python in ranked if python in pythons] or ranked[:1] for pythons in suitable]
