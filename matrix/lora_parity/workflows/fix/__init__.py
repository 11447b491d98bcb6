"""Repairs an adapter, and proves it by comparing the reference on the original with every engine on the new one."""

from __future__ import annotations

import functools
import os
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
from lora_parity.workflows.fix.dequantised import DequantisedRepair, check_parts
from lora_parity.workflows.fix.folder import check_folder, write_repair
from lora_parity.workflows.fix.miniature import (
    ProofSubjectKeys,
    Repairs,
    made_from_reference,
    plan_with_fall_back,
    proof_subject_keys,
    work_out_repairs,
)
from lora_parity.workflows.fix.proof import NewFiles, proof_spec, with_only_adapter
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
    check_out = check_parts if asks_for_bitsandbytes(spec) and not merge else check_folder
    check_out(folder, spec, results_folder)
    plan_runs = functools.partial(_plan_runs, name=name, cache=cache, listener=listener, refresh=refresh)
    spec, plan = plan_with_fall_back(with_only_adapter(spec, name), plan_runs, listener)
    reference = plan.runs[0]

    with cache.scratch() as scratch:
        repairer = Repairer(spec, reference, merge=merge)
        dequantised = None
        try:
            if asks_for_bitsandbytes(spec):
                dequantised = DequantisedRepair.work_out(repairer, plan, name, listener)
                repairs = Repairs(dequantised.repair)
            else:
                repairs = work_out_repairs(repairer, spec, reference, name, cache, listener)
            model = dequantised.model if dequantised else reference.model.folder()
            mended_original = _with_mended_keys(reference, name, model, scratch / "original")
        except Unrepairable as error:
            return _without_repair(name, f"Adapter {name} can't be repaired: {error}.")
        with listener.step(f"writing {out}"):
            if dequantised:
                new_files = dequantised.write(os.fspath(out), folder)
            else:
                write_repair(repairs.real, folder)
                to_run = repairs.files_to_prove(Location(os.fspath(out), "--out", folder), scratch)
                new_files = NewFiles(os.fspath(out), folder, to_run, merge)
        proof = proof_spec(spec, plan, name, mended_original, new_files, repairs.real.options)
        matrix, evidence = measure_matrix(proof, cache, listener)
        matrix = write_results(results_folder or scratch / "results", matrix, evidence, listener)

    left = left_by(matrix, servers=len(spec.servers)) + repairs.doubts()
    return {
        "format": FORMAT,
        "proved": not left,
        "adapter": name,
        "folder": os.fspath(out),
        "results": None if results is None else os.fspath(results),
        **proof_subject_keys(reference),
        "keys_mended_in_reference": mended_original is not None,
        "changes": repairs.real.changes,
        "options": repairs.real.options,
        "cells": [cell.to_json() for cell in matrix.cells],
        "left": left,
    }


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
