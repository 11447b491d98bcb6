"""Works out the repair that the user asked for. The code that repairs is slow to import, so that is put off."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from lora_parity.core.engines import engine_type
from lora_parity.runner.plan import Run
from lora_parity.spec.load import Spec

if TYPE_CHECKING:
    from lora_parity.models.repair.outline import ModelOutline
    from lora_parity.models.repair.planning import Repair


class Repairer:
    """Rewrites an adapter for a spec's engines, or with `merge` merges it into its model."""

    def __init__(self, spec: Spec, reference: Run, *, merge: bool) -> None:
        self.merge = merge
        self._reference = reference
        self._only_for_peft = _has_only_training_libraries(spec)

    def repair(self, adapter: Path, model: Path, outline: ModelOutline | None = None) -> Repair:
        """Returns the repair of the adapter in a folder, or raises Unrepairable.

        A rewrite goes by `outline` if that is given, and the model's folder then needs no weights.
        """
        from lora_parity.models.repair import planning
        from lora_parity.models.repair.adapter import Unrepairable
        from lora_parity.models.repair.outline import ModelOutline

        if self.merge:
            repair = planning.merge(adapter, model, self._reference.tokenizer.folder())
        else:
            try:
                repair = planning.rewrite(adapter, outline or ModelOutline.of(model), only_for_peft=self._only_for_peft)
            except ValueError as error:
                raise Unrepairable(f"the model's {error}") from error
        planning.refuse_incomplete(adapter, model)
        return repair


def _has_only_training_libraries(spec: Spec) -> bool:
    """Returns whether peft loads the adapter for every engine of the matrix."""
    engines: list[str] = []
    for loaded_entry in spec.matrix:
        engines.extend(loaded_entry.entry.engine)
    return all(engine_type(engine).training_library for engine in engines)
