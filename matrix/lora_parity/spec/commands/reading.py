"""Reads a server's command from what the user typed, and writes it as one line again."""

import shlex
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec.commands.written import WrittenCommand


def read_command(text: str, folder: Path, where: str) -> WrittenCommand:
    """Returns the server's command in `text`, or raises InputError."""
    try:
        words = shlex.split(text.replace("\\\n", ""), comments=True)
    except ValueError as error:
        raise InputError(f"{where}: a quote is not closed.") from error
    folder = folder.absolute()
    if words[:1] == ["cd"] and words[2:3] == ["&&"]:
        folder = folder / words[1]
        words = words[3:]
    variables = {}
    while words and "=" in words[0]:
        name, _, value = words.pop(0).partition("=")
        variables[name] = value
    for position, word in enumerate(words):
        if word in ("serve", "vllm.entrypoints.openai.api_server", "sglang.launch_server"):
            return WrittenCommand(tuple(words[: position + 1]), tuple(words[position + 1 :]), folder, variables)
    raise InputError(f"{where}: this starts neither vLLM's nor SGLang's server.")


def command_text(command: WrittenCommand) -> str:
    """Returns one line of shell that `read_command` reads back into an equal command."""
    assignments = [f"{name}={shlex.quote(value)}" for name, value in command.variables.items()]
    words = shlex.join([*command.program, *command.arguments])
    return " ".join(["cd", shlex.quote(str(command.folder)), "&&", *assignments, words])
