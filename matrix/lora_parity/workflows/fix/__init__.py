"""Repairs an adapter, and proves it: the reference with the original against every engine with the new one."""

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_parity.core.cache import Cache
from lora_parity.core.engines import engine_type
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.core.text import some
from lora_parity.models.fetch import Sources
from lora_parity.reports.repairs import left_by
from lora_parity.results.model import FORMAT
from lora_parity.runner import open_executor
from lora_parity.runner.plan import Run
from lora_parity.runner.planner import make_plan
from lora_parity.runner.subjects.miniature import Miniature, NeedsMiniature, real_shapes
from lora_parity.spec.load import Spec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.workflows.fix.folder import check_folder, write_repair
from lora_parity.workflows.fix.proof import proof_of, with_only
from lora_parity.workflows.run import run
from lora_parity_harness.model_files import json_in

if TYPE_CHECKING:
    from lora_parity.models.repair.planning import Repair


def fix(
    spec: Spec,
    out: PathArgument,
    *,
    adapter: str | None = None,
    merge: bool = False,
    results: PathArgument | None = None,
    refresh: bool = False,
    listener: Listener | None = None,
) -> dict[str, Any]:
    """Writes the new adapter, or with `merge` a merged checkpoint, into `out`; and the proof into `results`."""
    from lora_parity.models.repair.adapter import Unrepairable

    listener, cache, folder = listener or LogListener(), Cache.default(), user_path(out).resolve()
    name = _chosen(spec, adapter)
    check_folder(folder, spec, user_path(results) if results else None)
    found: dict[str, Any] = {"format": FORMAT, "proved": False, "adapter": name, "folder": None, "results": None}
    found |= {"miniature": False, "keys_mended_in_reference": False, "changes": [], "options": {}}
    found |= {"cells": [], "left": []}
    spec, reference = _planned(with_only(spec, name), cache, listener, refresh=refresh)
    with cache.scratch() as scratch:
        try:
            real, small = _repairs(spec, reference, name, Sources(cache, listener), cache, merge=merge)
            original = _with_mended_keys(reference, name, scratch / "original")
        except Unrepairable as error:
            return found | {"left": [f"Adapter {name} can't be repaired: {error}."]}
        with listener.step(f"writing {out}"):
            write_repair(real, folder)
        new = Location(os.fspath(out), "--out", folder)
        if small:
            (scratch / "small").mkdir()
            small.write(scratch / "small")
            new = dataclasses.replace(new, folder=scratch / "small", small=True)
        proof = proof_of(spec, name, original, new, real.options, merge=merge)
        matrix = run(proof, results or scratch / "results", listener=listener)
    left = left_by(matrix, servers=len(spec.servers))
    if small and _kinds(small) != _kinds(real):
        left.append("The miniature's adapter needed other changes than the real one, so it proves nothing of those.")
    return found | {
        "proved": not left,
        "folder": os.fspath(out),
        "results": results and os.fspath(results),
        "miniature": isinstance(reference.subject, Miniature),
        "keys_mended_in_reference": original is not None,
        "changes": real.changes,
        "options": real.options,
        "cells": [cell.to_json() for cell in matrix.cells],
        "left": left,
    }


def _kinds(repair: "Repair") -> list[str]:
    return [change["kind"] for change in repair.changes]


def _chosen(spec: Spec, adapter: str | None) -> str:
    names = list(spec.subject.adapters)
    if not names:
        raise spec.document.error((), "there is nothing to repair, since `adapters` is missing.")
    if adapter is None and names[1:]:
        raise InputError(f"The spec has several adapters: {some(names, 8)}. Choose one with --adapter.")
    if adapter is not None and adapter not in names:
        raise InputError(f"--adapter: {unknown('adapter', adapter, names)}")
    if spec.reference and spec.reference.entry.url:
        raise spec.document.error(
            ("reference",), "a repair is proved against a reference that loads the adapter itself."
        )
    return adapter or names[0]


def _planned(spec: Spec, cache: Cache, listener: Listener, *, refresh: bool) -> tuple[Spec, Run]:
    """With the reference's run. A model that can't be run here gives way to its miniature."""
    try:
        with open_executor(spec.file, cache, listener, refresh=refresh) as executor:
            reference = make_plan(spec, cache, executor, listener, refresh=refresh).runs[0]
            # A miniature is made with the executor's runtime.
            reference.adapters[next(iter(spec.subject.adapters))].folder()
            reference.model.folder()
            return dataclasses.replace(spec, notes=[]), reference
    except NeedsMiniature:
        listener.note("The model can't be run here, so the repair is proved on its miniature.")
    file, checks = spec.file.model_copy(update={"miniature": True}), [name for name in spec.checks if name != "task"]
    small = dataclasses.replace(spec, file=file, checks=checks, task=None, notes=[])
    return _planned(small, cache, listener, refresh=refresh)


def _repairs(
    spec: Spec, reference: Run, name: str, sources: Sources, cache: Cache, *, merge: bool
) -> tuple["Repair", "Repair | None"]:
    """That of the real adapter; and where the runs are a miniature's, that of its adapter."""
    from lora_parity.models.repair import planning
    from lora_parity.models.repair.adapter import Unrepairable
    from lora_parity.models.repair.outline import ModelOutline
    from lora_parity.models.repair.rewrites import changes_weights

    assert spec.reference
    engines = [side.entry.engine for side in spec.matrix]
    only_for_peft = all(engine_type(engine).training_library for own in engines for engine in own)

    def repair(adapter: Path, model: Path, outline: ModelOutline | None = None) -> "Repair":
        if merge:
            return planning.merge(adapter, model, reference.tokenizer.folder())
        try:
            return planning.rewrite(adapter, outline or ModelOutline.of(model), only_for_peft=only_for_peft)
        except ValueError as error:
            raise Unrepairable(f"the model's {error}") from error

    measured = repair(reference.adapters[name].folder(), reference.model.folder())
    given, model = spec.subject.adapters[name], spec.reference.subject.model
    if not isinstance(reference.subject, Miniature):
        return measured, None
    if isinstance(given, Synthetic):
        return measured, measured
    adapter, config = sources.get(given, "adapter").folder(), sources.get(model, "config")
    if merge or changes_weights(json_in(str(adapter), "adapter_config.json")):
        if not config.parameters and model.folder:
            raise Unrepairable(f"this repair needs the model's weights, and {model.text} holds none")
        return repair(adapter, model.folder or sources.get(model, "model").folder()), measured
    outline = ModelOutline.without_weights(
        config.folder(), real_shapes(cache, reference.model), reference.model.folder()
    )
    return repair(adapter, config.folder(), outline), measured


def _with_mended_keys(reference: Run, name: str, folder: Path) -> Location | None:
    """peft applies nothing under a wrong key. The original is then what the adapter means with only its keys mended."""
    from lora_parity.models.repair.adapter import read_adapter
    from lora_parity.models.repair.outline import ModelOutline

    source = reference.adapters[name]
    adapter = read_adapter(source.folder(), ModelOutline.of(reference.model.folder()))
    if adapter.keys_worked:
        return None
    folder.mkdir()
    adapter.write(folder)
    return Location(
        f"{source.name}, with its keys mended", "--adapter", folder, small=isinstance(reference.subject, Miniature)
    )
