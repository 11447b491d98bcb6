"""Reads a server's command from what the user typed, or from the file that they named."""

import os
import re
from dataclasses import replace
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec.commands import gaps, programs
from lora_parity.spec.commands.compose import follow_services
from lora_parity.spec.commands.config_file import arguments_with_config
from lora_parity.spec.commands.invocation import (
    MAX_COMMAND_BYTES,
    CommandFile,
    Invocation,
    TextBudget,
    read_command_file,
)
from lora_parity.spec.commands.kubernetes import manifest_containers
from lora_parity.spec.commands.search import ServerSearch, ServerStart
from lora_parity.spec.commands.writing import command_text
from lora_parity.spec.commands.written import Container, WrittenCommand
from lora_parity.spec.commands.yaml_files import YamlMapping, yaml_documents
from lora_parity.spec.document import LINE_END

__all__ = ["command_text", "read_command"]

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_YAML_KEY = re.compile(r"^(apiVersion|services|model|model-path):(\s|$)", re.MULTILINE)
_HELM_ACTION = re.compile(r'\{\{[^{}\n]*(\.(Values|Release|Chart)\b|include ")')
#: The flags whose values change no answer, so that they need not be known.
_ACCESS_FLAGS = ("host", "port", "api-key", "admin-api-key", "hf-token")


def read_command(text: str, folder: Path, where: str) -> WrittenCommand:
    """Returns the one server command in `text`, which is a command or `@PATH`. Nothing is run.

    Relative paths start from `folder`. It raises InputError, whose message starts with `where` or a file's line.
    """
    if len(text.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise InputError(f"{where}: a command may have {MAX_COMMAND_BYTES // 1_000_000} MB, and this has more.")
    if "\0" in text:
        raise InputError(f"{where}: this holds a NUL character, which no command can.")
    text = LINE_END.sub("\n", text).removeprefix("\ufeff")
    budget = TextBudget(where)
    search = ServerSearch(budget)
    caller = Invocation((), where, os.path.abspath(folder), inherited=os.environ)
    try:
        if text.lstrip().startswith("@"):
            where = _follow_file(text.strip().removeprefix("@"), caller, search, budget)
        else:
            search.shell(caller).read_text(text)
        return _written(search.only_server(where), caller, budget)
    except RecursionError:
        raise InputError(f"{where}: this is nested too deeply, or includes itself.") from None


def _follow_file(name: str, caller: Invocation, search: ServerSearch, budget: TextBudget) -> str:
    """Has the search look at a file of any kind, and returns the place to name in an error about all of it."""
    path = Path(gaps.joined_path(caller.folder, os.path.expanduser(name)))
    if re.search(r"\s", name) and not os.path.exists(path):
        # The rest may be arguments, and a key among them.
        raise InputError(
            f"{caller.where}: there is no such file. `@` takes only a path; "
            "for a script with arguments, give `bash SCRIPT ARGUMENTS`."
        )
    try:
        file = read_command_file(path)
    except InputError as error:
        raise InputError(f"{caller.where}: {error}") from error

    is_script = path.suffix == ".sh" or file.text.startswith("#!")
    if path.suffix.lower() in _YAML_SUFFIXES or (not is_script and _YAML_KEY.search(file.text)):
        _follow_yaml(file, caller, search, budget)
    elif not is_script and re.search(r"^(FROM \S|\[Service\])", file.text, re.MULTILINE):
        raise InputError(
            f"{path}:1: a Dockerfile or a systemd unit is not read. "
            f"Give the command that starts the server. These are understood: {programs.UNDERSTOOD}."
        )
    else:
        search.shell(replace(caller, words=(str(path),))).read_file(file)
    return f"{path}:1"


def _follow_yaml(file: CommandFile, caller: Invocation, search: ServerSearch, budget: TextBudget) -> None:
    """Has the search look at a Compose file, a manifest or an engine's config file."""
    if action := _HELM_ACTION.search(file.text):
        line = file.text.count("\n", 0, action.start()) + 1
        raise InputError(f"{file.name}:{line}: this is a Helm template. Render it first, with `helm template`.")
    documents = yaml_documents(file, budget)
    first = documents[0] if documents and isinstance(documents[0], YamlMapping) else YamlMapping()
    services = first.get("services")
    flags = [f"--{key}" for key in first]
    server = programs.server_taking(flags)
    if isinstance(services, YamlMapping):
        follow_services(services, Path(file.name), search, budget)
    elif server or isinstance(first.get("model"), str):
        words = (*(server or programs.VLLM).usual_words, "--config", file.name)
        search.follow(replace(caller, words=words, where=first.where, files={file.name: file}))
    else:
        for container in manifest_containers(documents, file.name, budget):
            search.follow_container(container)


def _with_stand_ins(arguments: list[str]) -> list[str]:
    """Returns the arguments with an unset variable for each unknown key or address, as in `--api-key $(cat key)`."""
    words = []
    previous = ""
    for word in arguments:
        flag, equals, _ = word.partition("=")
        if gaps.has_unknown(word) and equals and programs.flag_name(flag) in _ACCESS_FLAGS:
            words.append(f"{flag}={gaps.unset(programs.flag_name(flag).upper())}")
        elif gaps.has_unknown(word) and "=" not in previous and programs.flag_name(previous) in _ACCESS_FLAGS:
            words.append(gaps.unset(programs.flag_name(previous).upper()))
        else:
            words.append(word)
        previous = word
    return words


def _written(start: ServerStart, caller: Invocation, budget: TextBudget) -> WrittenCommand:
    """Returns the server's command with its gaps spelled out, or raises InputError for one that it can't have."""
    invocation = start.invocation
    unset: set[str] = set()

    def spelled_out(text: str) -> str:
        if "\0" in text:
            raise InputError(f"{invocation.where}: this holds a NUL character, which no command can.")
        unset.update(gaps.unset_names(text))
        return gaps.spelled_out(text)

    program = tuple(map(spelled_out, invocation.words[: start.program_length]))
    arguments = tuple(map(spelled_out, _with_stand_ins(arguments_with_config(start, budget))))
    variables = {}
    for name, value in invocation.variables.items():
        # Scripts export much that the server never reads, such as `TOKEN=$(cat file)`, so this is no error.
        variables[name] = spelled_out(gaps.unset(name) if gaps.has_unknown(value) else value)

    if invocation.container is None:
        folder = Path(spelled_out(invocation.folder))
        return WrittenCommand(program, arguments, folder, variables, None, frozenset(unset))
    mounts = {}
    for target, source in invocation.container.mounts.items():
        mounts[spelled_out(target)] = Path(spelled_out(str(source)))
    workdir = None if invocation.folder == "." else spelled_out(invocation.folder)
    container = Container(spelled_out(invocation.container.image), mounts, workdir)
    host_folder = invocation.host_folder or caller.folder
    return WrittenCommand(program, arguments, Path(host_folder), variables, container, frozenset(unset))
