"""The subject that is a miniature: a small random model of the real one's architecture, with adapters to fit."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.errors import ParityError, RunFailure
from lora_parity.models.fetch import Source
from lora_parity.results.shapes import MiniatureKeys
from lora_parity.runner.subject import Subject
from lora_parity.runner.subjects.miniature_layout import LAYOUTS
from lora_parity.spec.variants import Variant
from lora_parity_harness.model_files import BITSANDBYTES


class NeedsMiniature(ParityError):
    """The model can be run here only as a miniature. It is always an InputError or a JobError as well."""


@dataclass(frozen=True)
class Miniature(Subject):
    """A small model with seeded random weights, which shows an engine's faults without the real model's weights."""

    kind: str = "miniature"
    has_trained_weights: bool = False
    caveat: str = "on the miniature"
    command_options: tuple[str, ...] = ("--miniature",)
    #: Returns its architecture, and the sizes that were shrunk.
    describe: Callable[[], MiniatureKeys] | None = None
    #: Whether the entry has another model or other adapters than the reference.
    has_own_weights: bool = False

    def check(self, variant: Variant) -> None:
        """Raises RunFailure also if what sets this run apart lies in weights, which a miniature doesn't have."""
        super().check(variant)
        if variant.engine_row.remote:
            raise RunFailure("skipped", "a running server has the real model, and the reference only a miniature")
        if self.has_own_weights:
            raise RunFailure("skipped", "it has a model or an adapter of its own, whose weights no miniature has")
        method = variant.axes.get("settings.quantization")
        if method not in (None, "none", *BITSANDBYTES):
            raise RunFailure("skipped", f"a miniature is not quantised, so it can't be run with {method}")

    def facts(self) -> dict[str, Any]:
        if self.model.problem or self.describe is None:
            return {}
        return {"miniature": self.describe()}


def real_shapes(cache: Cache, miniature: Source) -> dict[str, list[int]]:
    """Returns the shape of each tensor of the model that a miniature stands for."""
    # Making the miniature leaves its layout in the cache.
    miniature.folder()
    layout = cache.read(LAYOUTS, miniature.key)
    return dict(layout["real"])
