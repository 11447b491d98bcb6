"""Finds the model that `check` holds an adapter to, and the commands that it judges."""

import dataclasses
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener
from lora_parity.core.servers import ServerType
from lora_parity.reports.checking import SPEC_NAME
from lora_parity.spec.load import SubjectSpec
from lora_parity.spec.locations import Location, locate
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.spec.serving.deployment import Deployment, find_deployment, model_of
from lora_parity.workflows.check.adapter import GivenAdapter
from lora_parity.workflows.check.options import CheckOptions
from lora_parity.workflows.predictions import plain_command


def trained_model(
    options: CheckOptions, adapter: GivenAdapter, command: ServerCommand | None, cache: Cache, listener: Listener
) -> Location:
    """Returns the model that the adapter was trained on. If its config leads nowhere, that is the command's."""
    try:
        return adapter.base_model(options.model)
    except InputError:
        serves_adapters = command is not None and bool(command.adapters)
        served = model_of(command, "--serve") if command and serves_adapters and not options.model else None
        if served is None:
            raise
    note = f"The adapter's config names no model that is here, so it is taken to be trained on {served.text}."
    cache.memory.note(listener, note)
    return served


def deployment_to_judge(
    options: CheckOptions,
    adapter: GivenAdapter,
    model: Location,
    command: ServerCommand | ServerType,
    version: str | None,
) -> Deployment:
    """Returns what the user's command serves, or a server's plain one. Raises InputError."""
    if isinstance(command, ServerType):
        subject = SubjectSpec(model, None, {adapter.name: adapter.location}, {})
        if options.export:
            export = locate(Path.cwd() / SPEC_NAME, str(options.export), "--export", "model", in_spec=False)
            subject = SubjectSpec(model, None, {}, {}, merged={adapter.name: export})
        command = plain_command(command, subject, adapter.name, Path.cwd(), version)
        if options.server.swap and (variable := command.server.loading_variable):
            command = dataclasses.replace(
                command, source=dataclasses.replace(command.source, variables={variable: "1"})
            )
    served_as = {adapter.name: options.server.served_as} if options.server.served_as else {}
    deployment = find_deployment(command, "--serve", model, {adapter.name: adapter.location}, served_as)
    return dataclasses.replace(deployment, sends_template_options=options.server.send_template_options)
