"""Decides whether `check` measures the real model or a miniature of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from lora_parity.core.events import Listener
from lora_parity.results.model import Matrix
from lora_parity.runner.subjects.miniature import NeedsMiniature
from lora_parity.spec.locations import Location

_ASKS_FOR_MINIATURE = {"miniature": True}


@dataclass(frozen=True)
class SubjectChoice:
    """What the user wants measured."""

    #: It says whether to take a miniature even if the real model could be run.
    miniature: bool

    @property
    def has_trained_weights(self) -> bool:
        """Whether the user leaves it to the tool to take the real model."""
        return not self.miniature

    @property
    def flags(self) -> dict[str, object]:
        """The flag by which the user asks for it, with its value."""
        return {"--miniature": self.miniature}

    @property
    def spec_keys(self) -> Mapping[str, object]:
        """These are the keys by which a spec asks for it."""
        return _ASKS_FOR_MINIATURE if self.miniature else {}


def run_or_fall_back(
    write_and_run: Callable[[Mapping[str, object]], Matrix],
    spec: Mapping[str, object],
    model: Location,
    listener: Listener,
) -> Matrix:
    """Runs the spec. If this machine can't run its model, it runs the same spec on a miniature."""
    try:
        return write_and_run(spec)
    except NeedsMiniature:
        listener.note(f"{model.text} can't be run on this machine, so a miniature of it is.")
    return write_and_run({**spec, **_ASKS_FOR_MINIATURE})
