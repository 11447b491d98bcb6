"""Turns the command of a cell with `serve` into the flags with which a repro's script starts that server."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.servers import ADDRESS_FLAGS, NEVER_RUN_FLAGS, SERVERS
from lora_parity.results.cells import Cell
from lora_parity.results.command_values import SERVE
from lora_parity.results.server_causes import SERVER_CAUSES
from lora_parity.spec.commands.written import WrittenCommand
from lora_parity.spec.serving.command import Flag, ServerCommand


@dataclass(frozen=True)
class ReproCommand:
    """The parts of a command that a script puts together with its own paths."""

    flags: list[str]
    #: It is None unless the command names a tokenizer.
    tokenizer_flag: str | None
    #: The flag that lists the adapter, its name there, and the name that requests give, if it is listed.
    adapters_flag: str | None
    adapter_name: str | None
    asked_as: str | None


def why_command_has_no_script(cell: Cell) -> str | None:
    """Returns why a script can't show the fault under the cell's command, or None if it can."""
    if SERVE not in cell.axes:
        return None
    # Where no flag would have the tower's part applied, it is the engine that leaves it out.
    is_the_engines = cell.cause and cell.cause.code == "tower_ignored" and "flag" not in cell.cause.fields
    if cell.cause and cell.cause.code in SERVER_CAUSES and not is_the_engines:
        return "the cause lies in the command, and not in the engine"
    command = _command_of(cell)
    for flag in command.server.path_flags:
        if command.has(flag):
            return f"its command has --{flag}, and the scripts don't bring that along"
    if len(command.adapters) > 1 or any(adapter.written.startswith("{") for adapter in command.adapters):
        return "its command has other adapters, or settings for one"
    return None


def repro_command(cell: Cell, *, with_adapter: bool) -> ReproCommand | None:
    """Returns what the script needs of the cell's command, or None if it has none of the user's."""
    if SERVE not in cell.axes:
        return None
    command = _command_of(cell) if with_adapter else _command_of(cell).without_lora()
    server = command.server
    kept = []
    for flag in command.flags:
        # Results may be a stranger's, so what they say was measured is not enough.
        is_never_run = re.search(f"{ADDRESS_FLAGS}|{NEVER_RUN_FLAGS}", flag.name)
        if flag.name not in server.settled_flags and not is_never_run and flag.text not in cell.not_measured:
            kept.append(flag)
    trimmed = dataclasses.replace(command, first_word=None, flags=tuple(kept))
    trimmed = trimmed.with_flag(Flag("served-model-name", command.model_names))
    name = command.adapters[0].name if command.adapters else None
    return ReproCommand(
        flags=trimmed.arguments,
        tokenizer_flag=f"--{server.tokenizer_flag}" if command.has(server.tokenizer_flag) else None,
        adapters_flag=f"--{server.adapters_flag}" if name else None,
        adapter_name=name,
        asked_as=command.request_name(name) if name else None,
    )


def _command_of(cell: Cell) -> ServerCommand:
    """Returns the cell's command taken apart. Its program ends with `serve`, or with the module after `-m`."""
    server = next(server for server in SERVERS if server.engine == cell.engine)
    words = cell.command
    length = words.index("-m") + 2 if "-m" in words else 1
    if words[length : length + 1] == ["serve"]:
        length += 1
    return ServerCommand.parse(WrittenCommand(server.program, tuple(words[length:]), Path()), cell.id)
