"""Holds all that `fix` does differently where the reference is quantised: the repair is for the dequantised model."""

from __future__ import annotations

import dataclasses
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener
from lora_parity.core.text import some
from lora_parity.runner.plan import Plan
from lora_parity.runner.quantised import can_dequantise, dequantised_base, trained_format
from lora_parity.spec.load import Spec
from lora_parity.spec.locations import Location
from lora_parity.workflows.fix.folder import check_folder, write_repair
from lora_parity.workflows.fix.proof import NewFiles
from lora_parity.workflows.fix.repairer import Repairer

if TYPE_CHECKING:
    from lora_parity.models.repair.adapter import RepairChange
    from lora_parity.models.repair.planning import Repair

#: Without a merge, the repair's folder holds just these two.
MODEL_FOLDER = "model"
ADAPTER_FOLDER = "adapter"


def check_parts(folder: Path, spec: Spec, results: Path | None) -> None:
    """Raises InputError unless the dequantised model and its adapter can go into `folder` without doing harm."""
    parts = (MODEL_FOLDER, ADAPTER_FOLDER)
    if not any((folder / part).is_dir() for part in parts):
        check_folder(folder, spec, results)
    others = sorted(file.name for file in folder.glob("*") if file.name not in parts or file.is_symlink())
    if others:
        raise InputError(
            f"--out: {folder} holds {some(others, 3)}, which this repair has no place for. Give a new folder."
        )
    for part in parts:
        check_folder(folder / part, spec, results)


def dequantised_model(plan: Plan, listener: Listener) -> tuple[Path, RepairChange]:
    """Returns the folder of the reference's model, dequantised, and the change that this is. Raises Unrepairable."""
    from lora_parity.models.repair.adapter import RepairChange, Unrepairable

    reference = plan.runs[0]
    format_name = str(trained_format(plan)).upper()
    if not reference.subject.has_trained_weights:
        raise Unrepairable(f"only the real model can be dequantised from {format_name}")
    if not can_dequantise(plan):
        raise Unrepairable(f"{format_name} rounds the activations too, so no plain model answers as the trainer's")
    change = RepairChange(kind="dequantised", actual=format_name, expected=reference.dtype)
    return dequantised_base(plan, listener), change


@dataclass(frozen=True)
class DequantisedRepair:
    """A repair of the adapter for the dequantised model, or its merge into that."""

    #: The dequantised model, in the cache.
    model: Path
    repair: Repair
    merge: bool

    @classmethod
    def work_out(cls, repairer: Repairer, plan: Plan, name: str, listener: Listener) -> DequantisedRepair:
        """Returns the repair of the reference's adapter of that name. Raises Unrepairable."""
        model, change = dequantised_model(plan, listener)
        repair = repairer.repair(plan.runs[0].adapters[name].folder(), model)
        return cls(model, dataclasses.replace(repair, changes=[change, *repair.changes]), repairer.merge)

    def write(self, out: str, folder: Path) -> NewFiles:
        """Writes the new files into the folder, which the user calls `out`, and returns where they are."""
        from lora_parity.models.repair.planning import Repair, name_base_model

        if self.merge:
            write_repair(self.repair, folder)
            in_cache = Location("the dequantised model", "--out", self.model)
            return NewFiles(out, folder, Location(out, "--out", folder), merge=True, model=in_cache)

        model = _part(out, folder, MODEL_FOLDER)
        adapter = _part(out, folder, ADAPTER_FOLDER)

        def write_model(target: Path) -> None:
            for file in self.model.iterdir():
                shutil.copyfile(file, target / file.name)

        def write_adapter(target: Path) -> None:
            self.repair.write_weights(target)
            name_base_model(target, folder / MODEL_FOLDER)

        write_repair(Repair([], write_model, []), folder / MODEL_FOLDER)
        write_repair(dataclasses.replace(self.repair, write_weights=write_adapter), folder / ADAPTER_FOLDER)
        return NewFiles(adapter.text, folder / ADAPTER_FOLDER, adapter, merge=False, model=model)


def _part(out: str, folder: Path, name: str) -> Location:
    return Location(f"{out.rstrip('/')}/{name}", "--out", folder / name)
