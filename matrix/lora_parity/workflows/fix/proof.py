"""Makes the spec whose run proves a repair."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from lora_parity.core.checks import CHECKS, in_ladder_order
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.results.model import Matrix
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.load import LoadedEntry, Spec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.spec.quantised import without_bitsandbytes
from lora_parity.spec.schema import AdapterSection
from lora_parity.spec.serving.command import Flag, ServerCommand
from lora_parity.spec.serving.deployment import Deployment, find_deployment, path_in
from lora_parity.workflows.evidence import EvidenceTexts
from lora_parity.workflows.predictions import plain_command, prediction_for, version_of

if TYPE_CHECKING:
    from lora_parity.models.repair.adapter import RepairChange


@dataclass(frozen=True)
class Proof:
    """What a repair has changed, and what was measured on its files."""

    changes: list[RepairChange]
    matrix: Matrix
    evidence: EvidenceTexts
    #: Whether the reference had the original with its keys mended.
    keys_mended: bool = False
    #: For each engine that needs some, the options without which it would run the new files wrongly.
    options: dict[str, dict[str, str]] = field(default_factory=dict)
    #: Each is a sentence on why the measurement may say nothing of the files, even if all runs agree.
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class NewFiles:
    """The files that a repair has written."""

    #: What the user calls their folder, and where that is.
    text: str
    folder: Path
    #: The files that the proof runs. On a small stand-in for the model, these are others.
    to_run: Location
    #: Whether they are a merged checkpoint, and no adapter.
    merge: bool
    #: The dequantised model that they are for, if the trainer's was quantised.
    model: Location | None = None

    @property
    def written(self) -> Location:
        return Location(self.text, "--out", self.folder)


def with_only_adapter(spec: Spec, name: str) -> Spec:
    """Returns the spec with only the reference's adapter of that name, and with the checks that show it is applied."""
    original = (spec.reference or spec).subject.adapters[name]
    return dataclasses.replace(
        spec,
        subject=dataclasses.replace(spec.subject, adapters={name: original}),
        reference=_with_adapter(spec.reference, name, original) if spec.reference else None,
        matrix=[_with_adapter(loaded_entry, name, original) for loaded_entry in spec.matrix],
        # A check that holds an engine against itself finds nothing that other files could mend.
        checks=in_ladder_order({"base", "adapter", *(name for name in spec.checks if not CHECKS[name].held_to_itself)}),
    )


def with_original(spec: Spec, name: str, mended_original: Location | None) -> Spec:
    """Returns the spec whose reference has the original with its keys mended, if that needed it."""
    if mended_original is None:
        return spec
    assert spec.reference
    return dataclasses.replace(spec, reference=_with_adapter(spec.reference, name, mended_original))


def proof_spec(
    spec: Spec,
    plan: Plan,
    name: str,
    mended_original: Location | None,
    new_files: NewFiles,
    needed_options: dict[str, dict[str, str]],
) -> Spec:
    """Returns the spec in which the reference has the original adapter, and each of the plan's runs the new files.

    The reference's own stack is among those, which shows that the meaning in peft is the same. A serving engine is
    started as its server, by the command that the user is then given. Running servers are left out, since they can't
    be given files. If there is a `mended_original`, the reference has that.
    """
    spec = with_original(spec, name, mended_original)
    reference = spec.reference
    assert reference
    matrix = []
    for run in plan.runs:
        if run.url:
            continue
        loaded_entry = _with_options(run.variant.as_entry(), needed_options)
        if loaded_entry.gguf:
            # Its own GGUF files are of the original, so the new files are converted in their place.
            entry = loaded_entry.entry.model_copy(update={"serve": None, "plain": False, "model": None})
            loaded_entry = dataclasses.replace(loaded_entry, entry=entry, gguf=None)
        trained = reference.subject
        if new_files.model:
            loaded_entry = _on_dequantised(loaded_entry, new_files.model, run)
            trained = dataclasses.replace(trained, model=new_files.model)
        if run.variant.engine_row.server:
            loaded_entry = loaded_entry.deployed(_deployment_of(new_files, name, plan, run), trained)
        matrix.append(_with_new_files(loaded_entry, name, new_files))
    return spec.with_matrix(matrix)


def _deployment_of(new_files: NewFiles, name: str, plan: Plan, run: Run) -> Deployment:
    """Returns the run's own command, or else the plain one, with the new files and the flags that those need."""
    server = run.variant.engine_row.server
    assert server
    written = new_files.written
    subject = run.variant.loaded_entry.subject
    version = version_of(run)
    before = run.deployment
    if before and not before.serves_merged:
        command = before.command
    else:
        command = plain_command(server, dataclasses.replace(subject, merged={}), None, Path.cwd(), version)
    path = path_in(command.source, written)
    served_as = dict(before.served_as) if before else {}
    if new_files.model:
        command = _without_bitsandbytes_flags(command)
    if new_files.merge:
        command = command.without_lora().without(server.tokenizer_flag).with_model(path)
        served_as = {}
    else:
        listed_name = before.listed[name].name if before and name in before.listed else name
        command = command.with_plain_adapter(listed_name, path, version)

    prediction = prediction_for(plan, run, name)
    trainer = prediction.trainer
    stand_ins = {**(before.stand_ins if before else {}), path: written}
    if new_files.model:
        trainer = dataclasses.replace(trainer, model=new_files.model)
    if new_files.model and not new_files.merge:
        if served_as:
            # Requests keep their name for the model, which SGLang has in each adapter's name too.
            command = command.with_flag(Flag("served-model-name", command.model_names))
        command = command.with_model(path_in(command.source, new_files.model))
        stand_ins[command.model] = new_files.model
    if not new_files.merge:
        # The new folder has copies of the tokenizer's files, so the command needs nothing of the old one.
        trainer = plan.views.trainer(
            name,
            trainer.model,
            written,
            AdapterFiles.read(new_files.folder),
            named_tokenizer=plan.runs[0].variant.loaded_entry.subject.tokenizer,
            template_options=trainer.template_options,
        )
    if not command.source.container:
        stand_ins = {}
    where = plan.spec.document.where(run.variant.loaded_entry.place)
    deployment = find_deployment(command, where, trainer.model, {name: trainer.adapter}, served_as, stand_ins)
    if before:
        deployment = dataclasses.replace(deployment, sends_template_options=before.sends_template_options)
    return dataclasses.replace(prediction, trainer=trainer).mended(deployment, but=["other_base_model"])


def _on_dequantised(loaded_entry: LoadedEntry, model: Location, run: Run) -> LoadedEntry:
    """Returns the entry of a run with this model, which bitsandbytes is not to quantise again."""
    loaded_entry = without_bitsandbytes(loaded_entry)
    entry = loaded_entry.entry.model_copy(update={"model": model.text})
    is_resolved = not run.variant.environment or run.variant.has_overlay
    if run.lock and is_resolved and "bitsandbytes" in run.lock.pins:
        # With the same packages, it needs no further environment.
        packages = entry.packages | {"bitsandbytes": [run.lock.pins["bitsandbytes"]]}
        entry = entry.model_copy(update={"packages": packages})
    return dataclasses.replace(
        loaded_entry, entry=entry, subject=dataclasses.replace(loaded_entry.subject, model=model)
    )


def _without_bitsandbytes_flags(command: ServerCommand) -> ServerCommand:
    for flag in ("quantization", "load-format"):
        if command.value(flag) == "bitsandbytes":
            command = command.without(flag)
    return command


def _with_adapter(loaded_entry: LoadedEntry, name: str, files: Location | Synthetic) -> LoadedEntry:
    """Returns the entry with these files as its only adapter."""
    subject = dataclasses.replace(loaded_entry.subject, adapters={name: files}, merged={})
    loaded_entry = dataclasses.replace(loaded_entry, subject=subject)
    return loaded_entry.with_gguf(loaded_entry.gguf.of_adapter(name)) if loaded_entry.gguf else loaded_entry


def _with_new_files(loaded_entry: LoadedEntry, name: str, new_files: NewFiles) -> LoadedEntry:
    """Returns the entry as if the spec gave it these files: as its adapter, or as a merged checkpoint."""
    files = new_files.to_run
    if new_files.merge:
        section = AdapterSection.model_validate({"merged": files.text})
        subject = dataclasses.replace(loaded_entry.subject, adapters={}, merged={name: files})
    else:
        section = AdapterSection.model_validate({"path": files.text})
        subject = _with_adapter(loaded_entry, name, files).subject
    entry = loaded_entry.entry.model_copy(update={"adapters": {name: section}})
    return dataclasses.replace(loaded_entry, subject=subject, entry=entry)


def _with_options(loaded_entry: LoadedEntry, needed_options: dict[str, dict[str, str]]) -> LoadedEntry:
    """Returns the entry with the options that each of its engines needs, except those that it sets itself."""
    options = dict(loaded_entry.entry.options)
    for engine in needed_options.keys() & loaded_entry.entry.engine:
        # Each option of an entry is an axis, and so a list of values.
        defaults = {option: [value] for option, value in needed_options[engine].items()}
        options[engine] = defaults | options.get(engine, {})
    return dataclasses.replace(loaded_entry, entry=loaded_entry.entry.model_copy(update={"options": options}))
