"""Adapters' files: the look at them, made once for each adapter and model, and where a cell's are."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from lora_parity import __version__
from lora_parity.cache import Cache, digest
from lora_parity.errors import InputError, unknown
from lora_parity.events import Listener
from lora_parity.plan import Plan, Run
from lora_parity.results.values import Cell, Diagnosis
from lora_parity.sources.fetch import Sources, needed_files
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import Location, folder_problem
from lora_parity.spec.schema import SYNTHETIC


def look_at(plan: Plan, run: Run, adapter: str | None) -> tuple[dict[str, Any], list[Diagnosis]]:
    """The adapter's config and problems, if the run loads it."""
    found = _inspection(plan, run, adapter, fetch=True)
    return found.get("config", {}), [Diagnosis(*problem) for problem in found.get("problems", ())]


def _inspection(plan: Plan, run: Run, adapter: str | None, *, fetch: bool) -> dict[str, Any]:
    """Without `fetch`, from local files alone."""
    if adapter is None or run.failure or not run.weights or not (fetch or run.adapters[adapter].local):
        return {}
    source, model = run.adapters[adapter], run.model
    model_id, whole = model.name if model.revision else None, fetch or model.local

    def look() -> dict[str, Any]:
        from lora_parity.sources.inspection import inspect

        return inspect(source.folder(), model.folder() if whole else None, model_id)

    key = digest(__version__, source.digest, model.digest, model_id, whole)
    return plan.cache.remember("inspections", key, look)


def warn_of_problems(plan: Plan, listener: Listener, *, fetch: bool = True) -> None:
    """Before any run, so that the user can stop. The runs go ahead, since what the engines make of it is a finding."""
    lines = []
    for run, adapter in itertools.product(plan.runs, plan.adapters):
        found = _inspection(plan, run, adapter, fetch=fetch)
        lines += [f"Adapter {adapter}: {text}. Try this: {advice}." for _, text, advice in found.get("problems", ())]
        lines += [f"Adapter {adapter}: {note}." for note in found.get("notes", ())]
    for line in dict.fromkeys(lines):
        listener.note(line)


def find_adapter(cell: Cell, given: Path | None, listener: Listener) -> list[Path]:
    """The files of the cell's adapter, if it isn't on the hub. `given` is where the user says that they are."""
    wanted, model = cell.sources.get("adapter"), cell.sources.get("model", {})
    if wanted is None or wanted.get("revision"):
        return []
    cache = Cache.default()
    sources = Sources(cache, listener)
    folder = cache.root / "adapters" / Path(wanted["digest"]).name
    if kind := wanted.get("synthetic"):
        if kind not in SYNTHETIC:
            raise InputError(unknown("synthetic adapter", kind, SYNTHETIC))
        if not (folder / "adapter_config.json").is_file():
            local = cache.read("folders", Path(model.get("digest", "")).name)
            if not (local or model.get("revision")):
                raise InputError(
                    f"The adapter {cell.adapter} is made from a model that is not here. Run the spec first."
                )
            base = Location(f"{model['name']}@{model['revision']}", "the cell's model", local and Path(local))
            folder = sources.adapter(Synthetic(kind, wanted.get("seed", 0)), base).folder()
    else:
        known = [Path(path) for path in (given, cache.read("folders", folder.name)) if path]
        places = [Location(str(path), "--adapter", path) for path in known if not folder_problem(path, "adapter")]
        same = [place.folder for place in places if sources.get(place, "adapter").digest == wanted["digest"]]
        if not (same and same[0]):
            cause = f"{given} does not hold" if given else "This machine does not know where to find"
            raise InputError(
                f"{cause} the adapter that was measured, {wanted['name']}. Give its folder with --adapter."
            )
        folder = same[0]
    return [folder / name for name in needed_files(sorted(path.name for path in folder.iterdir()), "adapter")]
