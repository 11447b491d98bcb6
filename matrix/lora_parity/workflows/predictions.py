"""Holds a run's adapter against a server's command: the user's own, or the plain one of the engine's docs."""

import re
from pathlib import Path

from lora_parity.core.servers import ADDRESS_FLAGS, ServerType
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.serving.prediction import Prediction
from lora_parity.runner.plan import Plan, Run
from lora_parity.spec.load import SubjectSpec
from lora_parity.spec.locations import Location
from lora_parity.spec.serving.command import Flag, ServerCommand
from lora_parity.spec.serving.deployment import Deployment, find_deployment, path_in
from lora_parity.spec.serving.template_options import distinct_options

#: This stands for the folder of an adapter that the tool makes itself.
_SYNTHETIC_PATH = "ADAPTER"


def prediction_for(plan: Plan, run: Run, adapter: str) -> Prediction:
    """Returns what holds the trainer's files for one of a run's adapters against a command."""
    entry = run.variant.loaded_entry
    reference = plan.runs[0].variant.loaded_entry.subject
    # An entry that the tool arranges says itself which model and tokenizer its engine is to be held to.
    trained = reference if entry.is_users_server else entry.subject
    source = run.adapters.get(adapter)
    trainer = plan.views.trainer(
        adapter,
        trained.model,
        plan.spec.subject.adapters[adapter],
        AdapterFiles.read(source.folder()) if source else None,
        named_tokenizer=trained.tokenizer,
        template_options=distinct_options(plan.spec.cases),
        with_images=plan.spec.has_images,
    )
    return Prediction(plan.views, trainer, version_of(run))


def version_of(run: Run) -> str | None:
    """Returns the release of the run's engine, or None for a running server."""
    return run.lock.pins[run.variant.package] if run.lock and not run.url else None


def plain_deployment(plan: Plan, run: Run, adapter: str | None, server: ServerType) -> Deployment:
    """Returns the plain command for the files of a run whose entry has none. Its paths start from the spec's folder."""
    entry = run.variant.loaded_entry
    trained = plan.spec.subject.real_adapters
    where = plan.spec.document.where(entry.place)
    command = plain_command(server, entry.subject, adapter, plan.spec.document.path.parent, version_of(run))
    return find_deployment(command, where, entry.subject.model, {adapter: trained[adapter]} if adapter else {}, {})


def plain_command(
    server: ServerType, subject: SubjectSpec, adapter: str | None, folder: Path, version: str | None
) -> ServerCommand:
    """Returns the command with which the engine's docs serve a subject's model with one of its adapters."""
    empty = ServerCommand.plain(server, "", folder)
    model = subject.merged.get(adapter or "", subject.model)
    command = empty.with_model(path_in(empty.source, model))
    if revision := _revision(model):
        command = command.with_flag(Flag("revision", (revision,)))
    if adapter and adapter in subject.adapters:
        location = subject.real_adapters[adapter]
        path = path_in(empty.source, location) if location else _SYNTHETIC_PATH
        command = command.with_plain_adapter(adapter, path, version)
    if subject.tokenizer and subject.tokenizer != model:
        command = command.with_flag(Flag(server.tokenizer_flag, (path_in(empty.source, subject.tokenizer),)))
    return command


def _revision(location: Location) -> str:
    return "" if location.folder else location.text.partition("@")[2]


def beyond_plain(command: ServerCommand) -> list[Flag]:
    """Returns the flags that the engine's plain command lacks, but for those that say where the server listens."""
    server = command.server
    plain = (server.model_flag, server.adapters_flag, "enable-lora", "revision", "served-model-name")
    return [flag for flag in command.flags if flag.name not in plain and not re.search(ADDRESS_FLAGS, flag.name)]
