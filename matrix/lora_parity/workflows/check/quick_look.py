"""Gathers what is known of an adapter without measuring: what its files show, and what the published tables say."""

from typing import Any, TypedDict

from lora_parity.core.errors import HubError, InputError
from lora_parity.models.adapter_kinds import kinds_of
from lora_parity.models.fetch import Sources
from lora_parity.models.inspection import inspect
from lora_parity.results.known import PublishedFault, known_faults
from lora_parity.results.model import FORMAT
from lora_parity.spec.locations import Location
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.options import CheckOptions


class QuickLook(TypedDict):
    """What `check --quick --json` prints. Scripts rely on it, so add keys, and never change or drop one."""

    format: int
    #: It is always false.
    measured: bool
    adapter: str
    #: It is None if the model can't be found.
    model: str | None
    architecture: str | None
    architecture_in_tables: bool
    #: These are the kinds of adapter in the published tables that this one is like.
    features: list[str]
    #: Each is a `Diagnosis` as JSON.
    problems: list[dict[str, Any]]
    notes: list[str]
    #: These are the published faults that such an adapter would meet.
    known: list[PublishedFault]


def quick_look(options: CheckOptions, adapter: GivenAdapter, sources: Sources) -> QuickLook:
    """Returns what is known without a run. A model on the hub is asked only for its config."""
    notes = [adapter.location.note] if adapter.location.note else []
    model: Location | None = None
    model_config: dict[str, Any] = {}
    try:
        model = adapter.base_model(options.model)
        model_config = sources.get(model, "config").config()
    except (InputError, HubError) as error:
        # The adapter's files can be looked at without a model. Only a mistake in --model itself stops that.
        if options.model and not isinstance(error, HubError):
            raise
        notes.append(f"Nothing is known of its model: {error}")
    inspection = inspect(adapter.files.folder, model.folder if model else None, _hub_id(model))
    architectures = model_config.get("architectures") or ()
    architecture = next(iter(architectures), None)
    kinds = kinds_of(adapter.files, model_config)
    architecture_in_tables, faults = known_faults(architecture, kinds)
    return QuickLook(
        format=FORMAT,
        measured=False,
        adapter=adapter.name,
        model=model.text if model else None,
        architecture=architecture,
        architecture_in_tables=architecture_in_tables,
        features=kinds,
        problems=inspection["problems"],
        notes=[*notes, *inspection["notes"]],
        known=faults,
    )


def _hub_id(model: Location | None) -> str | None:
    """Returns the model's id on the hub without its revision, or None if it is not from there."""
    if model is None or model.folder:
        return None
    return model.text.partition("@")[0]
