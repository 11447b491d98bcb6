"""Looks at the files of a run's adapters, to warn the user early and to give the judge what it needs for causes."""

import itertools
from typing import Any

from lora_parity.analysis.records.script import Script
from lora_parity.analysis.records.sides import Side, SideRule
from lora_parity.core.cache import digest
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.resources import code_digest
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.base_models import GivenModel
from lora_parity.models.fetch import Source, Sources
from lora_parity.models.inspection import Inspection, inspect
from lora_parity.models.surroundings import look_around, surroundings_state
from lora_parity.results.findings import Diagnosis
from lora_parity.runner.measurer import RunOutcome
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.quantised import quantised_to, trained_format
from lora_parity.spec.locations import Location
from lora_parity.workflows.served import server_kind
from lora_parity_harness.images.prompts import KnownChats
from lora_parity_harness.model_files import model_config
from lora_parity_harness.module_places import ModulePlace


def warn_of_problems(plan: Plan, listener: Listener, *, fetch: bool = True) -> None:
    """Tells the user what is wrong with the adapters' files. Without `fetch`, only local files are looked at.

    It is called before any run, so that the user can stop. The runs go ahead, since what the engines make of a faulty
    adapter is a finding.
    """
    warnings = []
    for run, adapter in itertools.product(plan.runs, plan.adapters):
        inspection = _inspection(plan, run, adapter, fetch=fetch)
        problems = _problems_in(inspection) + _problems_around(plan, run, adapter, fetch=fetch)
        if fetch:
            for rule in _substitute_rules(plan, run, adapter):
                problems.extend(rule.risks())
        for problem in problems:
            warnings.append(f"Adapter {adapter}: {problem.text}. Try this: {problem.advice}.")
        for note in inspection["notes"]:
            warnings.append(f"Adapter {adapter}: {note}.")
    # Most runs share their adapters, and each warning is given once.
    for warning in dict.fromkeys(warnings):
        listener.note(warning)


def side_of(plan: Plan, outcome: RunOutcome, adapter: str | None) -> Side:
    """Returns one side of a comparison: a run's records for one adapter, with what is known of it and its files."""
    run = outcome.run
    inspection = _inspection(plan, run, adapter, fetch=True)
    digests = {"model": run.model.digest}
    if adapter:
        digests["adapter"] = run.subject.adapter_source(adapter).digest
    records = {name: measured.record for name, measured in outcome.cells.get(adapter, {}).items()}
    script = outcome.scripts.get(adapter)
    return Side(
        records=records,
        dtype=run.dtype,
        generation=run.generation,
        engine=run.variant.engine_row,
        sources=digests,
        adapter_config=inspection["config"],
        adapter_problems=_problems_in(inspection) + _problems_around(plan, run, adapter, fetch=True),
        adapter_modules=inspection["modules"],
        most_cases=run.kernels.most_cases,
        # The cache gives each place back as a list.
        adapter_places=[ModulePlace(*place) for place in inspection["places"]],
        image_modules=inspection["image_modules"],
        chats=script.chats if isinstance(script, Script) else KnownChats(),
        applies_adapter=adapter not in run.subject.substitutes,
        compiled=run.compiled,
        rules=[
            *run.kernels.side_rules(),
            *_substitute_rules(plan, run, adapter),
            *server_kind(run).rules(plan, run, adapter, records),
        ],
    )


def adapter_modules(plan: Plan, run: Run, adapter: str) -> set[str]:
    """Returns the names of the modules that the run's adapter has a low-rank update for."""
    places = _inspection(plan, run, adapter, fetch=True)["places"]
    return {ModulePlace(*place).name for place in places}


def _inspection(plan: Plan, run: Run, adapter: str | None, *, fetch: bool) -> Inspection:
    """Returns what the adapter's files show, or nothing if the run doesn't load them. The cache keeps the answer.

    Without `fetch`, only files that are on this machine are looked at.
    """
    source = _source_to_look_at(run, adapter, fetch=fetch)
    if source is None:
        return Inspection(
            config={},
            modules=[],
            places=[],
            image_modules={},
            problems=[],
            notes=[],
            looked_at=[],
            not_looked_at=[],
            doubts=[],
        )
    model = run.model
    with_model = fetch or model.local

    def inspect_files() -> Inspection:
        return inspect(source.folder(), model.folder() if with_model else None)

    key = digest(code_digest("models", "results"), source.key, model.key, with_model)
    return plan.cache.remember("inspections", key, inspect_files)


def _source_to_look_at(run: Run, adapter: str | None, *, fetch: bool) -> Source | None:
    """Returns the adapter's files if the run loads them. Without `fetch`, they must be on this machine."""
    source = run.adapters.get(adapter or "")
    if source is None or run.failure or not run.loads_weights or not (fetch or source.local):
        return None
    return source


def _problems_around(plan: Plan, run: Run, adapter: str | None, *, fetch: bool) -> list[Diagnosis]:
    """Returns the problems in the files beside the adapter's, and with the model that it was trained on.

    Both are questions about the user's own files, also where the run has other weights in their place.
    """
    source = _source_to_look_at(run, adapter, fetch=fetch)
    given = run.variant.loaded_entry.subject
    location = given.adapters.get(adapter or "")
    if source is None or not isinstance(location, Location):
        return []
    if not location.folder and not run.subject.has_trained_weights:
        source = Sources(plan.cache, LogListener()).get(location, "adapter")
    files = AdapterFiles.read(location.folder or source.folder())
    model_folder = given.model.folder
    if fetch and run.subject.has_trained_weights:
        model_folder = run.model.folder()
    model = GivenModel.at(given.model, model_folder, model_config(str(model_folder)) if model_folder else None)

    def look() -> list[dict[str, Any]]:
        return [problem.to_json() for problem in look_around(files, model).problems]

    given_model = [run.model.key, model.name, str(model_folder)]
    key = digest(code_digest("models", "results"), source.key, given_model, surroundings_state(files))
    problems = [Diagnosis.from_json(problem) for problem in plan.cache.remember("inspections", key, look)]
    is_quantised = trained_format(plan) is not None
    if is_quantised and run.variant.loaded_entry is not plan.spec.reference:
        # Whether this run has the trainer's weights is measured, against the reference with and without quantisation.
        return [problem for problem in problems if problem.kind != "another_model"]
    if run.settings.get("quantization") not in (None, "none"):
        # The run quantises the model itself, as the trainer did.
        return [problem for problem in problems if problem.code != "quantised_base"]
    return problems


def _problems_in(inspection: Inspection) -> list[Diagnosis]:
    return [Diagnosis.from_json(problem) for problem in inspection["problems"]]


def _substitute_rules(plan: Plan, run: Run, adapter: str | None) -> list[SideRule]:
    """Returns how it bears on a verdict that another model answers in the adapter's place, if one does."""
    if adapter is None or adapter not in run.subject.substitutes:
        return []
    reference = plan.runs[0]
    # The files of a quantised reference don't hold the weights that it computes with.
    has_weights = reference.loads_weights and not quantised_to(reference)
    original = reference.subject if has_weights and not run.failure else None
    return run.subject.substitutes[adapter].side_rules(plan.cache, original, adapter)
