"""Holds all that `fix` does differently where the runs that prove a repair have a miniature of the model.

There are then two repairs. That of the real adapter is written for the user, and that of the miniature's is run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from typing_extensions import TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.fetch import Sources
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.subjects.miniature import Miniature, NeedsMiniature, real_shapes
from lora_parity.spec.load import Spec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.workflows.fix.repairer import Repairer

if TYPE_CHECKING:
    from lora_parity.models.repair.planning import Repair


class ProofSubjectKeys(TypedDict):
    """The part of the document of `fix` that says what the repair was proved on."""

    miniature: bool


def proof_subject_keys(reference: Run | None) -> ProofSubjectKeys:
    """Returns whether the proof had a miniature, given the reference's run, or None if there was no proof."""
    return ProofSubjectKeys(miniature=reference is not None and _has_miniature(reference))


def plan_with_fall_back(spec: Spec, plan_runs: Callable[[Spec], Plan], listener: Listener) -> tuple[Spec, Plan]:
    """Returns the spec to prove a repair with, and the plan that `plan_runs` makes for it.

    If the model can't be run here, that spec has its miniature, and no task. It has no notes, since planning has given
    those to the user already.
    """
    try:
        plan = plan_runs(spec)
    except NeedsMiniature:
        listener.note("The model can't be run here, so the repair is proved on its miniature.")
    else:
        return dataclasses.replace(spec, notes=[]), plan
    small_spec = dataclasses.replace(
        spec,
        file=spec.file.model_copy(update={"miniature": True}),
        checks=[check for check in spec.checks if check != "task"],
        task=None,
        notes=[],
    )
    return small_spec, plan_runs(small_spec)


def made_from_reference(location: Location, reference: Run) -> Location:
    """Returns the location of files that were made from the reference's. A miniature's need no shrinking."""
    return dataclasses.replace(location, already_shrunk=_has_miniature(reference))


@dataclass(frozen=True)
class Repairs:
    """The repair that the user gets, and the one that is run in its place if the proof has a miniature."""

    real: Repair
    small: Repair | None = None

    def files_to_prove(self, written: Location, scratch: Path) -> Location:
        """Returns the files that the proof runs: the real repair, which is `written`, or else the small one."""
        if self.small is None:
            return written
        folder = scratch / "small"
        folder.mkdir()
        self.small.write(folder)
        return dataclasses.replace(written, folder=folder, already_shrunk=True)

    def doubts(self) -> list[str]:
        """Returns a sentence for each reason why the proof says nothing of the real repair, even if all runs agree."""
        if self.small is None or _kinds_of_change(self.small) == _kinds_of_change(self.real):
            return []
        return ["The miniature's adapter needed other changes than the real one, so it proves nothing of those."]


def work_out_repairs(
    repairer: Repairer, spec: Spec, reference: Run, name: str, cache: Cache, listener: Listener
) -> Repairs:
    """Returns the repair of the reference's adapter, and that of the real one if it is another. Raises Unrepairable."""
    measured_repair = repairer.repair(reference.adapters[name].folder(), reference.model.folder())
    if not _has_miniature(reference):
        return Repairs(real=measured_repair)
    adapter = spec.subject.adapters[name]
    if isinstance(adapter, Synthetic):
        # It was made for the miniature, so there is no real one.
        return Repairs(real=measured_repair, small=measured_repair)
    assert spec.reference
    real_repair = _repair_real_adapter(repairer, adapter, spec.reference.subject.model, reference, cache, listener)
    return Repairs(real=real_repair, small=measured_repair)


def _repair_real_adapter(
    repairer: Repairer, adapter: Location, model: Location, reference: Run, cache: Cache, listener: Listener
) -> Repair:
    """Returns the repair of the real adapter. The real model's weights are fetched only if that takes them."""
    from lora_parity.models.repair.adapter import Unrepairable
    from lora_parity.models.repair.outline import ModelOutline
    from lora_parity.models.repair.rewrites import changes_weights

    sources = Sources(cache, listener)
    adapter_folder = sources.get(adapter, "adapter").folder()
    model_config = sources.get(model, "config")
    needs_weights = repairer.merge or changes_weights(AdapterFiles.read(adapter_folder).config)
    if needs_weights:
        if not model_config.parameters and model.folder:
            raise Unrepairable(f"this repair needs the model's weights, and {model.text} holds none")
        model_folder = model.folder or sources.get(model, "model").folder()
        return repairer.repair(adapter_folder, model_folder)

    config_folder = model_config.folder()
    shapes = real_shapes(cache, reference.model)
    outline = ModelOutline.without_weights(config_folder, shapes, reference.model.folder())
    return repairer.repair(adapter_folder, config_folder, outline)


def _has_miniature(run: Run) -> bool:
    return isinstance(run.subject, Miniature)


def _kinds_of_change(repair: Repair) -> list[str]:
    return [change["kind"] for change in repair.changes]
