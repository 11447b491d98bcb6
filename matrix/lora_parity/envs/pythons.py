"""Chooses the Python of an environment whose entry names none."""

from collections.abc import Sequence

from lora_parity.envs.index import Index
from lora_parity.spec.versions import GIT


def python_choices(index: Index, offered: Sequence[str], pins: Sequence[dict[str, str]]) -> list[list[str]]:
    """Returns, for each set of pins, the Pythons to try in turn.

    Each Python needs its own copy of torch, so the one that suits the most sets comes first for all of them.
    """
    suitable_for_sets = []
    for pinned in pins:
        suitable_for_sets.append([python for python in offered if _suits_all(index, python, pinned)])

    def sets_suited(python: str) -> int:
        return sum(python in suitable for suitable in suitable_for_sets)

    ranked = sorted(offered, key=sets_suited, reverse=True)
    choices = []
    for suitable in suitable_for_sets:
        in_order = [python for python in ranked if python in suitable]
        # Where none suits, the resolver is asked anyway, and gives the reason.
        choices.append(in_order or ranked[:1])
    return choices


def _suits_all(index: Index, python: str, pins: dict[str, str]) -> bool:
    """Returns whether the Python suits every pin that the index knows."""
    for package, version in pins.items():
        if version.startswith(GIT):
            continue
        release = index.release(package, version)
        if release and not release.suits(python):
            return False
    return True
