"""Replaces `--config FILE` by the flags that the file stands for, as the engines do."""

import json

from lora_parity.core.errors import InputError
from lora_parity.spec.commands import gaps
from lora_parity.spec.commands.invocation import CommandFile, TextBudget
from lora_parity.spec.commands.programs import VLLM, ServerProgram, flag_name
from lora_parity.spec.commands.search import ServerStart
from lora_parity.spec.commands.yaml_files import yaml_documents


def arguments_with_config(start: ServerStart, budget: TextBudget) -> list[str]:
    """Returns the server's arguments, with the config file's flags first and without those that the command gives."""
    invocation = start.invocation
    arguments = list(invocation.words[start.program_length :])
    file = _take_config_file(arguments, start)
    if file is None:
        return arguments

    # Only `serve` takes the model without a flag.
    has_subcommand = invocation.words[start.program_length - 1] == "serve"
    model = []
    if has_subcommand and arguments and not arguments[0].startswith("-"):
        model = [arguments.pop(0)]
    given = {flag_name(argument).removeprefix("no-") for argument in arguments}
    if model or given & start.server.model_flags:
        given |= start.server.model_flags

    file_arguments = []
    for key, value in _settings(file, budget).items():
        name = flag_name(f"--{key}")
        if name == "config":
            raise InputError(f"{file.name}:1: a config file can't name another one.")
        if name.removeprefix("no-") in given:
            continue
        if name == "model" and has_subcommand and start.server is VLLM:
            model = [str(value)]
        else:
            file_arguments.extend(_flag(str(key), value, start.server, file))
    return [*model, *file_arguments, *arguments]


def _take_config_file(arguments: list[str], start: ServerStart) -> CommandFile | None:
    """Takes `--config FILE` out of the arguments, and returns the file."""
    where = start.invocation.where
    if any(argument.startswith("--config=") for argument in arguments):
        raise InputError(
            f"{where}: vLLM 0.32 and SGLang 0.5 don't read a file that is given as `--config=FILE`. "
            "Write `--config FILE` as two words, here and where you serve."
        )
    if "--config" not in arguments:
        return None
    position = arguments.index("--config")
    if arguments.count("--config") > 1 or position + 1 == len(arguments) or arguments[position + 1].startswith("--"):
        raise InputError(f"{where}: `--config` must be given once, with a file after it.")
    path = gaps.joined_path(start.invocation.folder, arguments[position + 1])
    del arguments[position : position + 2]
    if gaps.has_gap(path):
        raise InputError(gaps.explanation(path, where))
    if file := start.invocation.file(path):
        return file
    if start.invocation.container is None:
        raise InputError(f"{where}: the config file {path} doesn't exist.")
    raise InputError(
        f"{where}: the container's config file {path} is not mounted from a file of this machine, nor from a ConfigMap "
        "in the same manifest. Mount it, or write its flags into the command."
    )


def _settings(file: CommandFile, budget: TextBudget) -> dict[object, object]:
    documents = yaml_documents(file, budget, typed=True) or [{}]
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise InputError(f"{file.name}:1: a config file must be one mapping from flags to values, such as `model: x`.")
    return documents[0]


def _flag(key: str, value: object, server: ServerProgram, file: CommandFile) -> list[str]:
    """Returns the words that one entry of a config file stands for."""
    flag = f"--{key}"
    if value is True:
        return [flag]
    if value is False:
        return [f"--no-{key}"] if key in server.switches_on else []
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    if not isinstance(value, dict):
        return [flag, str(value)]
    try:
        return [flag, json.dumps(value)]
    except TypeError:
        raise InputError(f"{file.name}:1: `{key}` holds a value that JSON lacks, such as a date. Quote it.") from None
