"""Gathers what is known of an adapter without measuring: what its files show, and what the published tables say."""

from typing import Any, TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.errors import HubError, InputError
from lora_parity.core.events import Listener
from lora_parity.core.features import FEATURES
from lora_parity.core.text import listed
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.adapter_kinds import kinds_of, unknown_keys
from lora_parity.models.base_models import GivenModel
from lora_parity.models.conversions import layout_of
from lora_parity.models.fetch import Sources
from lora_parity.models.image_modules import image_modules
from lora_parity.models.inspection import inspect
from lora_parity.models.looks import Look
from lora_parity.models.surroundings import look_around
from lora_parity.results.known import READ_IN_SOURCE, WITH_IMAGES, PublishedFault, known_faults, measured_kinds
from lora_parity.results.model import FORMAT
from lora_parity.results.wording import coded_cause
from lora_parity.spec.locations import Location
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.deployments import trained_model
from lora_parity.workflows.check.entries import users_releases
from lora_parity.workflows.check.gguf_entries import gguf_engines, is_only_for_gguf
from lora_parity.workflows.check.options import CheckOptions
from lora_parity.workflows.check.quantised_base import quantised_base
from lora_parity.workflows.check.server_look import ServerLook, server_looks
from lora_parity.workflows.check.tables_age import TablesAge, tables_age


class QuickLookKeys(TypedDict):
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
    #: How old the published tables are, and which of the user's releases they don't reach.
    tables: TablesAge
    #: Each is a sentence on something that may be a fault, and that can't be judged without measuring.
    doubts: list[str]
    #: There is one for the user's command, or else for each engine's plain one. There are none without the model.
    servers: list[ServerLook]
    #: Each is a part of a sentence, such as "its config".
    looked_at: list[str]
    not_looked_at: list[str]


class QuickLook(dict[str, Any]):
    """What is known of an adapter without measuring it. It is a plain dict with the keys of `QuickLookKeys`."""

    @property
    def has_finding(self) -> bool:
        """It is true if there is a problem, a doubt, or a known fault that no later release has mended."""
        has_open_fault = any(fault["fixed_in"] is None for fault in self["known"])
        has_server_finding = any(server["problems"] or server["doubts"] for server in self["servers"])
        return bool(self["problems"] or self["doubts"] or has_open_fault or has_server_finding)


def _model_of(
    options: CheckOptions,
    adapter: GivenAdapter,
    command: ServerCommand | None,
    notes: list[str],
    sources: Sources,
    cache: Cache,
    listener: Listener,
) -> tuple[Location | None, GivenModel | None]:
    """Returns where the trainer's model is, and what is known of it. If it can't be found, `notes` gains the reason."""
    model = None
    try:
        location = trained_model(options, adapter, command, cache, listener)
        model = GivenModel.at(location, location.folder, config=None)
        model = GivenModel.at(location, location.folder, sources.get(location, "config").config())
    except (InputError, HubError) as error:
        # The adapter's files can be looked at without a model. Only a mistake in --model itself stops that.
        if options.model and not isinstance(error, HubError):
            raise
        notes.append(f"Nothing is known of its model: {error}")
        return None, model
    quantised = quantised_base(options, adapter, location, command, sources)
    if quantised and quantised.model != location:
        location = quantised.model
        model = GivenModel.at(location, location.folder, sources.get(location, "config").config())
    return location, model


def quick_look(
    options: CheckOptions, adapter: GivenAdapter, sources: Sources, cache: Cache, listener: Listener
) -> QuickLook:
    """Returns what is known without a run. A model on the hub is asked for its small files, and for no weights."""
    command = options.server.command()
    notes = [adapter.location.note] if adapter.location.note else []
    location, model = _model_of(options, adapter, command, notes, sources, cache, listener)
    model_config = (model.config if model else None) or {}
    architectures = model_config.get("architectures") or ()
    architecture = next(iter(architectures), None)

    files = adapter.files
    inspection = inspect(files.folder, model.folder if model else None, model_config)
    around = look_around(files, model)
    if options.trained_on:
        # The user has said what the name in the config only suggests.
        around.problems[:] = [problem for problem in around.problems if problem.code != "quantised_base"]
        around.doubts.append(
            f"It was trained on the model in {options.trained_on.format.upper()}, so it answers otherwise on the "
            "original weights. Without --quick, `check` measures by how much."
        )
    if not adapter.location.folder:
        around.not_looked_at.append("weights in its repository that are not in .safetensors, .bin or .pt files")
    kinds = [*kinds_of(files, model_config), *image_modules(files)] if files.is_lora else []
    features = _look_at_features(files, kinds)
    architecture_in_tables, faults = known_faults(architecture, [*kinds, WITH_IMAGES])
    servers = []
    # Only a running server of GGUF files shows what it makes of them.
    only_gguf = is_only_for_gguf(options)
    releases = list(dict.fromkeys(users_releases(options, command, cache)))
    engines = [command.server.package] if command else [engine.name for engine in options.asked_engines()]
    if engines:
        faults = [fault for fault in faults if fault["engine"] in engines]
    if only_gguf:
        faults = [fault for fault in faults if fault["engine"] in gguf_engines(options)]
    try:
        if location and not only_gguf and not options.export:
            servers = server_looks(options, adapter, location, command, releases, sources, cache)
    except HubError as error:
        notes.append(f"Nothing is known of the server's model: {error}")
    for server in servers:
        around.doubts.extend(server["assumptions"])
    about_servers = "the server's command, against the template, tokens and defaults that were saved with it"
    (around.looked_at if servers else around.not_looked_at).append(about_servers)
    further_problems = [problem.to_json() for problem in features.problems + around.problems]
    keys = QuickLookKeys(
        format=FORMAT,
        measured=False,
        adapter=adapter.name,
        model=model.name if model else None,
        architecture=architecture,
        architecture_in_tables=architecture_in_tables,
        features=kinds,
        problems=inspection["problems"] + further_problems,
        notes=[*notes, *inspection["notes"]],
        known=faults,
        tables=tables_age(releases),
        doubts=inspection["doubts"] + features.doubts + around.doubts,
        servers=servers,
        looked_at=inspection["looked_at"] + around.looked_at,
        not_looked_at=inspection["not_looked_at"] + features.not_looked_at + around.not_looked_at,
    )
    return QuickLook(keys)


def _look_at_features(adapter: AdapterFiles, kinds: list[str]) -> Look:
    """Returns what the config asks for that engines lack, or that the tables say nothing of."""
    look = Look()
    if not adapter.is_lora:
        look.problems.append(coded_cause("not_lora", actual=str(adapter.config["peft_type"])))
        return look
    covered = set(measured_kinds())
    if "fused_experts" in kinds:
        covered.add("target_parameters")
    for kind in kinds:
        if kind in FEATURES and kind not in covered:
            what_is_known = READ_IN_SOURCE.get(kind, "an engine may ignore or refuse it")
            look.doubts.append(f"It has {FEATURES[kind].name}, which no table covers: {what_is_known}.")
    keys = unknown_keys(adapter)
    if keys and layout_of(adapter) is None:
        look.not_looked_at.append(f"{listed(keys)} in its config, which this tool doesn't know")
    return look
