"""Repairs an adapter, and proves it by comparing the reference on the original with every engine on the new one."""

from __future__ import annotations

import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.core.text import some
from lora_parity.reports.repairs import left_by
from lora_parity.results.model import FORMAT
from lora_parity.runner import open_executor
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.planner import make_plan
from lora_parity.spec.load import Spec
from lora_parity.spec.locations import Location
from lora_parity.spec.quantised import TrainedOn, asks_for_bitsandbytes
from lora_parity.workflows.fix.dequantised import DequantisedRepair, check_parts, dequantised_model
from lora_parity.workflows.fix.folder import check_folder, write_repair
from lora_parity.workflows.fix.gguf import GgufSearch, refuse_to_replace_exports
from lora_parity.workflows.fix.gguf_folder import GgufFolder
from lora_parity.workflows.fix.miniature import (
    ProofSubjectKeys,
    Repairs,
    made_from_reference,
    plan_with_fall_back,
    proof_subject_keys,
    work_out_repairs,
)
from lora_parity.workflows.fix.proof import NewFiles, Proof, proof_spec, with_only_adapter, with_original
from lora_parity.workflows.fix.repairer import Repairer
from lora_parity.workflows.result_writing import write_results
from lora_parity.workflows.run import measure_matrix

if TYPE_CHECKING:
    from lora_parity.models.repair.adapter import RepairChange


class FixDocument(ProofSubjectKeys):
    """What `fix` returns, and prints with --json."""

    format: int
    proved: bool
    adapter: str
    #: These are the folders of the repair and of its proof's results. Each is None if it was not written.
    folder: str | None
    results: str | None
    #: It is true if the reference ran the original with its keys mended, since peft would have ignored them.
    keys_mended_in_reference: bool
    changes: list[RepairChange]
    #: For each engine that needs some, these are the options without which it would run the new files wrongly.
    options: dict[str, dict[str, str]]
    #: These are the proof's cells, as matrix.json holds them.
    cells: list[dict[str, Any]]
    #: Each is a sentence on something that keeps the repair from being proved.
    left: list[str]


def fix(
    spec: Spec,
    out: PathArgument,
    *,
    adapter: str | None = None,
    merge: bool = False,
    trained_on: str | None = None,
    results: PathArgument | None = None,
    refresh: bool = False,
    listener: Listener | None = None,
) -> FixDocument:
    """Writes the repaired adapter into `out`, and returns what was changed and whether the engines now agree.

    With `merge` it writes a merged checkpoint instead. The proof's result folder is kept only if `results` names one.
    If all of the spec's servers take GGUF files, it writes those, with a Modelfile for Ollama.
    If the reference is quantised, or `trained_on` says how, the repair is for the dequantised model and comes with it.
    """
    from lora_parity.models.repair.adapter import Unrepairable

    listener = listener or LogListener()
    cache = Cache.default()
    folder = user_path(out).resolve()
    name = _chosen_adapter(spec, adapter)
    if trained_on is not None:
        spec = TrainedOn.parse(trained_on).applied_to(spec)
    results_folder = user_path(results) if results else None
    is_one_folder = merge or spec.is_for_gguf or not asks_for_bitsandbytes(spec)
    check_out = check_folder if is_one_folder else check_parts
    check_out(folder, spec, results_folder)
    plan_runs = functools.partial(_plan_runs, name=name, cache=cache, listener=listener, refresh=refresh)
    spec, plan = plan_with_fall_back(with_only_adapter(spec, name), plan_runs, listener)
    writes_gguf = spec.is_for_gguf and plan.runs[0].subject.has_trained_weights

    with cache.scratch() as scratch:
        prove = _write_gguf if writes_gguf else _write_repair
        try:
            proof = prove(_Job(spec, plan, name, os.fspath(out), folder, merge, scratch, listener))
        except Unrepairable as error:
            return _without_repair(name, f"Adapter {name} can't be repaired: {error}.")
        matrix = write_results(results_folder or scratch / "results", proof.matrix, proof.evidence, listener)

    left = left_by(matrix, servers=len(spec.servers)) + proof.doubts
    return {
        "format": FORMAT,
        "proved": not left,
        "adapter": name,
        "folder": os.fspath(out),
        "results": None if results is None else os.fspath(results),
        **proof_subject_keys(plan.runs[0]),
        "keys_mended_in_reference": proof.keys_mended,
        "changes": proof.changes,
        "options": proof.options,
        "cells": [cell.to_json() for cell in matrix.cells],
        "left": left,
    }


@dataclass(frozen=True)
class _Job:
    """The repair that is asked for. The user calls its folder `out`."""

    spec: Spec
    plan: Plan
    name: str
    out: str
    folder: Path
    merge: bool
    scratch: Path
    listener: Listener


def _write_repair(job: _Job) -> Proof:
    """Writes a new adapter or a merged checkpoint, and measures it. Raises Unrepairable."""
    spec = job.spec
    reference = job.plan.runs[0]
    repairer = Repairer(spec, reference, merge=job.merge)
    dequantised = None
    if asks_for_bitsandbytes(spec):
        dequantised = DequantisedRepair.work_out(repairer, job.plan, job.name, job.listener)
        repairs = Repairs(dequantised.repair)
    else:
        repairs = work_out_repairs(repairer, spec, reference, job.name, job.plan.cache, job.listener)
    model = dequantised.model if dequantised else reference.model.folder()
    mended_original = _with_mended_keys(reference, job.name, model, job.scratch / "original")
    with job.listener.step(f"writing {job.out}"):
        if dequantised:
            new_files = dequantised.write(job.out, job.folder)
        else:
            write_repair(repairs.real, job.folder)
            to_run = repairs.files_to_prove(Location(job.out, "--out", job.folder), job.scratch)
            new_files = NewFiles(job.out, job.folder, to_run, job.merge)
    to_measure = proof_spec(spec, job.plan, job.name, mended_original, new_files, repairs.real.options)
    matrix, evidence = measure_matrix(to_measure, job.plan.cache, job.listener)
    keys_mended = mended_original is not None
    return Proof(repairs.real.changes, matrix, evidence, keys_mended, repairs.real.options, repairs.doubts())


def _write_gguf(job: _Job) -> Proof:
    """Writes GGUF files with the settings that they need, and measures them. Raises Unrepairable."""
    reference = job.plan.runs[0]
    refuse_to_replace_exports(job.plan, job.folder)
    model = reference.model.folder()
    changes: list[RepairChange] = []
    if asks_for_bitsandbytes(job.spec):
        model, change = dequantised_model(job.plan, job.listener)
        changes.append(change)
    mended_original = _with_mended_keys(reference, job.name, model, job.scratch / "original")
    spec = with_original(job.spec, job.name, mended_original)
    search = GgufSearch(spec, job.plan, job.name, model, GgufFolder(job.out, job.folder), job.scratch, job.listener)
    proof = search.find(merge=job.merge)
    return dataclasses.replace(proof, changes=changes + proof.changes, keys_mended=mended_original is not None)


def _without_repair(name: str, reason: str) -> FixDocument:
    """Returns the document for an adapter that can't be repaired."""
    return {
        "format": FORMAT,
        "proved": False,
        "adapter": name,
        "folder": None,
        "results": None,
        **proof_subject_keys(None),
        "keys_mended_in_reference": False,
        "changes": [],
        "options": {},
        "cells": [],
        "left": [reason],
    }


def _chosen_adapter(spec: Spec, adapter: str | None) -> str:
    """Returns the name of the adapter to repair. Raises InputError if that isn't clear, or the spec can't prove it."""
    names = list(spec.subject.adapters)
    if not names:
        raise spec.document.error((), "there is nothing to repair, since `adapters` is missing.")
    if adapter is None and len(names) > 1:
        raise InputError(f"The spec has several adapters: {some(names, 8)}. Choose one with --adapter.")
    if adapter is not None and adapter not in names:
        raise InputError(f"--adapter: {unknown('adapter', adapter, names)}")
    if spec.reference and spec.reference.entry.url:
        raise spec.document.error(
            ("reference",), "a repair is proved against a reference that loads the adapter itself."
        )
    return adapter or names[0]


def _plan_runs(spec: Spec, *, name: str, cache: Cache, listener: Listener, refresh: bool) -> Plan:
    """Returns the spec's plan, with the reference's adapter and model on this machine."""
    with open_executor(spec.file, cache, listener, refresh=refresh) as executor:
        plan = make_plan(spec, cache, executor, listener, refresh=refresh)
        reference = plan.runs[0]
        # The files are asked for while the executor is open, since making them may take its runtime.
        reference.adapters[name].folder()
        reference.model.folder()
    return plan


def _with_mended_keys(reference: Run, name: str, model: Path, folder: Path) -> Location | None:
    """Writes the original adapter into `folder` with only its keys mended, or returns None if they work as they are.

    peft applies nothing under a wrong key, so the reference must run this copy to show what the adapter means.
    """
    from lora_parity.models.repair.adapter import read_adapter
    from lora_parity.models.repair.outline import ModelOutline

    source = reference.adapters[name]
    adapter = read_adapter(source.folder(), ModelOutline.of(model))
    if adapter.keys_worked:
        return None
    folder.mkdir()
    adapter.write(folder)
    location = Location(f"{source.name}, with its keys mended", "--adapter", folder)
    return made_from_reference(location, reference)
