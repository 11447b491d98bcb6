"""Describes a cell from the plan alone: its subject, id, packages and settings, and what is arranged for its engine."""

import re
from pathlib import PurePath
from typing import Any

from typing_extensions import NotRequired, TypedDict

from lora_parity.core.cache import digest
from lora_parity.core.engines import main_packages
from lora_parity.results.shapes import CaseSetKeys, DigestKeys, SetupKeys, SourceKeys, SubjectKeys
from lora_parity.runner.cpu_kernels import head_sizes
from lora_parity.runner.images import image_options
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.versions import short_label


class PlannedCell(TypedDict):
    """The fields of a `Cell` that are known before anything is measured."""

    id: str
    label: str
    engine: str
    adapter: str | None
    reference: bool
    axes: dict[str, Any]
    lock: str | None
    packages: dict[str, str]
    #: It has the keys of `_CellSettings`.
    settings: dict[str, Any]


class _CellSettings(TypedDict):
    """The settings that this release writes for a cell. Readers rely only on those in `shapes.SettingsKeys`."""

    dtype: str
    device: str
    cuda: str | None
    runtime: str
    python: str | None
    generation: dict[str, Any]
    settings: dict[str, Any]
    kernels: NotRequired[str]
    options: dict[str, Any]
    env: dict[str, str]
    force: list[str]


def planned_cell(plan: Plan, run: Run, adapter: str | None, cell_id: str) -> PlannedCell:
    """Returns what is known of a cell before anything is measured."""
    return PlannedCell(
        id=cell_id,
        label=run.label,
        engine=run.variant.engine,
        adapter=adapter,
        reference=run is plan.runs[0],
        axes=run.variant.axes,
        lock=run.lock.digest if run.lock and not run.url else None,
        packages=_packages_of(run),
        settings=dict(_settings_of(plan, run)),
    )


def _packages_of(run: Run) -> dict[str, str]:
    """Returns the versions of the engines' main packages, and of those that the run's entry pins."""
    if run.url:
        # The environment here only asks the server, whose own packages are not known.
        return {}
    if run.lock is None:
        return run.variant.pins
    names = (*main_packages(), *run.variant.pins)
    return {name: run.lock.pins[name] for name in names if name in run.lock.pins}


def _settings_of(plan: Plan, run: Run) -> _CellSettings:
    settings = _CellSettings(
        dtype=run.dtype,
        device=run.device,
        cuda=run.lock.cuda if run.lock and run.device == "cuda" else None,
        runtime=plan.runtime_of(run.lock).name,
        python=run.lock.target.python if run.lock and not run.url else run.variant.axes.get("python"),
        generation=run.generation,
        settings=run.variant.under("settings."),
        kernels=run.kernels.name or "",
        options=run.options,
        env=run.variant.under("env."),
        force=run.variant.loaded_entry.entry.force,
    )
    if not run.kernels.name:
        del settings["kernels"]
    return settings


def setup_of(plan: Plan, run: Run, adapter: str | None, *, started: bool) -> SetupKeys:
    """Returns what the tool arranges for a run's engine. Only if that was `started` are the model's files read."""
    variables: dict[str, str] = {}
    for rule in run.rules:
        variables.update(rule.env)
    setup = SetupKeys(variables=variables)
    if started and run.needs_kernels:
        setup["head_sizes"] = head_sizes(run.model.folder())
    if run.kernels.most_cases:
        setup["most_cases"] = run.kernels.most_cases
    if started and plan.spec.has_images:
        # Adapters that need different options have had different engines.
        setup["options"] = image_options(plan, run.with_only([adapter]))
    return setup


def releases_before(plan: Plan, run: Run) -> dict[str, str]:
    """Returns the release before each one that the run pins. A package that is given as a wheel has none."""
    if run.lock is None:
        return {}
    releases = {}
    for package, pin in run.variant.pins.items():
        if run.lock.target.wheel_of(package):
            continue
        previous = plan.index.previous(package, pin)
        if previous:
            releases[package] = previous
    return releases


class _TaskKeys(CaseSetKeys):
    """The cases of a spec's task, with the way in which their answers are matched."""

    match: str


class _SubjectSettings(DigestKeys):
    """The generation settings that the reference has."""

    generation: dict[str, Any]


def subject_of(plan: Plan) -> dict[str, Any]:
    """Returns what a matrix is measured on: the `SubjectKeys`, and whatever its kind of subject adds to them."""
    spec = plan.spec
    reference = plan.runs[0]
    model = reference.model
    task = None
    if spec.task:
        task_digest = digest(vars(spec.task) | {"cases": [case.to_json() for case in spec.task.cases]})
        task = _TaskKeys(match=spec.task.match, count=len(spec.task.cases), digest=task_digest)
    subject = SubjectKeys(
        model=SourceKeys(name=model.name, revision=model.revision, digest=model.digest),
        tokenizer=SourceKeys(name=reference.tokenizer.name, digest=reference.tokenizer.digest),
        cases=CaseSetKeys(count=len(spec.cases), digest=digest([case.identity for case in spec.cases])),
        task=task,
        settings=_SubjectSettings(generation=reference.generation, digest=digest(reference.generation)),
        adapters={name: source.digest for name, source in reference.adapters.items()},
        checks=spec.checks,
    )
    return {**subject, **reference.subject.facts()}


def cell_id(plan: Plan, subject: dict[str, Any], run: Run, adapter: str | None) -> str:
    """Returns a cell's id, which has a readable start and ends in a digest.

    Other adapters and the choice of checks are no part of it, so adding one renames no cell.
    """
    variant = run.variant
    subject_digests = [subject[part]["digest"] for part in ("model", "tokenizer", "cases", "settings")]
    adapter_digest = run.subject.adapter_source(adapter).digest if adapter else None
    cell_digest = digest(subject_digests, plan.runs[0].variant.identity, [variant.identity, adapter, adapter_digest])

    version = short_label(variant.pins.get(variant.package, variant.installed or ""))
    words = [PurePath(variant.engine).stem, version, adapter]
    readable = "-".join(word for word in words if word)
    fit_for_file_name = re.sub(r"[^A-Za-z0-9._-]+", "_", readable)
    return f"{fit_for_file_name[:60]}-{cell_digest[:8]}"
