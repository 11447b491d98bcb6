"""Chooses how a run's server is told what to serve: by a command's flags, or by GGUF files and their settings."""

from collections.abc import Mapping
from typing import Protocol

from lora_parity.runner.commands import command_key, with_command
from lora_parity.runner.gguf_settings import settings_key, with_gguf_settings
from lora_parity.runner.plan import Plan, Run
from lora_parity_harness.protocol import Setup


class ServerSettings(Protocol):
    """What an entry tells its engine, beside the model and the adapters."""

    def key(self, plan: Plan, run: Run) -> object:
        """Returns all of it that can change an answer, for the key of the run's records."""

    def applied_to(self, setup: Setup, plan: Plan, run: Run, adapter_folders: Mapping[str, str]) -> Setup:
        """Returns the setup with which the harness starts the engine in that way."""


class ToldByCommand:
    """The flags of the entry's command, if it has one, and the kernels that it runs with."""

    def key(self, plan: Plan, run: Run) -> object:
        return command_key(run)

    def applied_to(self, setup: Setup, plan: Plan, run: Run, adapter_folders: Mapping[str, str]) -> Setup:
        return with_command(run.kernels.applied_to(setup), run, adapter_folders)


class ToldByFiles:
    """The files, the template and the defaults of llama.cpp or Ollama."""

    def key(self, plan: Plan, run: Run) -> object:
        return settings_key(plan, run)

    def applied_to(self, setup: Setup, plan: Plan, run: Run, adapter_folders: Mapping[str, str]) -> Setup:
        return with_gguf_settings(setup, plan, run)


def server_settings(run: Run) -> ServerSettings:
    return ToldByFiles() if run.variant.engine_row.gguf_served_by else ToldByCommand()
