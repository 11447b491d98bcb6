"""Describes a cell from the plan alone: its packages, its settings, and what is arranged for its engine."""

from typing import Any

from typing_extensions import NotRequired, TypedDict

from lora_parity.core.engines import main_packages
from lora_parity.results.mappings import SetupKeys
from lora_parity.runner.cpu_kernels import head_sizes
from lora_parity.runner.plan import Plan, Run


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
    """The settings that this release writes for a cell. Readers rely only on those in `mappings.SettingsKeys`."""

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
        force=run.variant.side.entry.force,
    )
    if not run.kernels.name:
        del settings["kernels"]
    return settings


def setup_of(run: Run, *, started: bool) -> SetupKeys:
    """Returns what the tool arranges for a run's engine. Only if that was `started` are the model's files read."""
    variables: dict[str, str] = {}
    for rule in run.rules:
        variables.update(rule.env)
    setup = SetupKeys(variables=variables)
    if started and run.needs_kernels:
        setup["head_sizes"] = head_sizes(run.model.folder())
    if run.kernels.most_cases:
        setup["most_cases"] = run.kernels.most_cases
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
