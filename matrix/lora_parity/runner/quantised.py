"""Tells how bitsandbytes quantises a run's model, and gives the reference's model without that quantisation."""

import dataclasses
import json
import shutil
from pathlib import Path

from lora_parity.core.cache import digest
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import HARNESS, harness_digest
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Runtime
from lora_parity.envs.runtimes.ledger import in_use
from lora_parity.models.fetch import Source
from lora_parity.models.file_lists import companion_files
from lora_parity.runner.conversion import MOST_SECONDS
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import launch, run_to_end
from lora_parity.runner.setups import prepare, readable_paths
from lora_parity.spec.locations import Location
from lora_parity.spec.quantised import FOUR_BIT_FORMATS, asks_for_bitsandbytes, is_bitsandbytes_option
from lora_parity.spec.variants import Variant
from lora_parity_harness.model_files import BITSANDBYTES, bitsandbytes_format

#: The harness's program that writes a dequantised model.
DEQUANTISER = f"{HARNESS.name}.dequantising"


def quantised_to(run: Run) -> str | None:
    """Returns `nf4`, `fp4` or `int8` if bitsandbytes holds the run's model, as it is stored or loaded. Else None."""
    if stored := bitsandbytes_format(run.model.config()):
        return stored
    setting = run.settings.get("quantization")
    if setting not in BITSANDBYTES:
        return None
    return "nf4" if setting == "bitsandbytes" else str(setting)


def trained_format(plan: Plan) -> str | None:
    """Returns the format in which the spec's reference holds its model, which is taken to be the trainer's."""
    if not asks_for_bitsandbytes(plan.spec):
        return None
    for run in plan.runs:
        if run.variant.loaded_entry is plan.spec.reference:
            return quantised_to(run)
    return None


def can_dequantise(plan: Plan) -> bool:
    """Returns whether a plain checkpoint can answer exactly as the plan's quantised reference does."""
    return trained_format(plan) in FOUR_BIT_FORMATS and plan.runs[0].subject.has_trained_weights


def unquantised_run(reference: Run, location: Location, model: Source) -> Run:
    """Returns the reference's run on this unquantised model, in the same environment and with the same tokenizer."""
    variant = reference.variant
    axes = {}
    for axis, value in variant.axes.items():
        if axis != "settings.quantization" and not is_bitsandbytes_option(axis.rpartition(".")[2]):
            axes[axis] = value
    wanted = dataclasses.replace(variant.loaded_entry.subject, model=location)
    loaded_entry = dataclasses.replace(variant.loaded_entry, subject=wanted)
    return dataclasses.replace(
        reference,
        variant=Variant(loaded_entry, variant.engine, axes),
        label=f"{reference.label}, unquantised",
        subject=dataclasses.replace(reference.subject, model=model),
    )


def dequantised_base(plan: Plan, listener: Listener) -> Path:
    """Returns a folder with a plain checkpoint whose weights are those that the quantised reference computes with.

    It is in the reference's dtype, and has the model's tokenizer. bitsandbytes writes it once, in the reference's
    environment, and the cache keeps it. `can_dequantise` must hold. Raises JobError if it can't be written.
    """
    assert can_dequantise(plan)
    reference = plan.runs[0]
    lock = reference.lock
    if lock is None:
        raise JobError(f"Dequantising needs the reference's environment: {reference.failure}")
    recipe = [reference.model.key, reference.dtype, reference.settings, reference.options, reference.env]
    key = digest(lock.digest, harness_digest(DEQUANTISER), recipe)
    log = plan.cache.root / "logs" / f"dequantised-{key}.log"

    def write(target: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        local_plan = on_this_machine(plan, listener)
        with in_use(plan.cache, local_plan.local_runtime, lock), plan.cache.scratch() as scratch:
            setup = dataclasses.replace(prepare(local_plan, reference, lock, log, listener), device="cpu")
            output = scratch / "model"
            arguments: list[str | Path] = [json.dumps(dataclasses.asdict(setup)), output]
            readable = readable_paths(reference, setup, {})
            program = launch(
                local_plan, lock, DEQUANTISER, arguments, log=log, folder=scratch, readable=readable, env=reference.env
            )
            with listener.step(f"dequantising {reference.model.name}"):
                problem = run_to_end(local_plan, lock, program, MOST_SECONDS)
            if problem:
                raise RunFailure("not_run", problem)
            for file in companion_files(reference.model.folder()):
                shutil.copyfile(file, output / file.name)
            shutil.move(output, target)

    try:
        return plan.cache.made("dequantised", key, write)
    except RunFailure as failure:
        raise JobError(f"{reference.model.name} could not be dequantised: {failure}\nThe log is {log}") from failure


def on_this_machine(plan: Plan, listener: Listener) -> Plan:
    """Returns the plan with a new runtime here. Its own may be a cluster's, or have ended with its executor."""
    device = plan.device if isinstance(plan.runtime, Runtime) else "cpu"
    runtime, _device = choose_runtime(plan.spec.file.model_copy(update={"device": device}), plan.cache, listener)
    return dataclasses.replace(plan, runtime=runtime)
