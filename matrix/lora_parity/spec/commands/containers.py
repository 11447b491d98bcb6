"""A container as `docker run`, Compose and Kubernetes all describe it, and the reader of `docker run`."""

import csv
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec.commands import gaps
from lora_parity.spec.commands.invocation import CommandFile, Invocation
from lora_parity.spec.commands.programs import program_name

RUNNERS = ("docker", "podman", "nerdctl")
#: The options of `docker run` and `podman run` that take no value. All others take one.
_SWITCHES = re.compile(
    "--(detach|disable-content-trust|env-host|help|http-proxy|init|interactive|no-healthcheck|no-hostname|no-hosts"
    "|oom-kill-disable|passwd|privileged|publish-all|quiet|read-only|read-only-tmpfs|replace|rm|rmi|rootfs|sig-proxy"
    "|tls-verify|tty|unsetenv-all|use-api-socket)"
)
_SHORT_OPTIONS = re.compile(r"-[ditPq]*(?:(\w)=?(.*))?", re.DOTALL)
_LONG_NAMES = {"e": "--env", "v": "--volume", "w": "--workdir"}


@dataclass
class ContainerStart:
    """What a container is started with. Any text in it may have gaps."""

    where: str
    image: str = ""
    #: None stands for the image's own entry point.
    entrypoint: list[str] | None = None
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    has_hidden_variables: bool = False
    mounts: dict[str, Path] = field(default_factory=dict)
    files: dict[str, CommandFile] = field(default_factory=dict)
    workdir: str = "."
    host_folder: str | None = None
    #: These two are as in the Invocation of `docker run`.
    written_files: frozenset[str] = frozenset()
    is_conditional: bool = False

    def mount(self, source: str, target: str, folder: str) -> None:
        """Mounts a path of this machine, which may be relative to `folder`."""
        self.mounts[gaps.joined_path("/", target)] = Path(gaps.joined_path(folder, source))

    def mount_volume(self, volume: str, folder: str) -> None:
        """Follows `source:target:options`. A source that is only a name is a volume, which is not on this machine."""
        source, *rest = volume.split(":")
        if rest and (source.startswith(".") or "/" in source or gaps.has_gap(source)):
            self.mount(source, rest[0], folder)


def docker_run_arguments(words: Sequence[str]) -> Sequence[str] | None:
    """Returns the words after `docker run` or its like, or None if this is another command."""
    if program_name(words[0]) not in RUNNERS:
        return None
    position = 1
    while position < len(words) and words[position].startswith("-"):
        takes_value = words[position] in ("-H", "--host", "-c", "--context", "--config", "-l", "--log-level")
        position += 2 if takes_value else 1
    for subcommand in (("run",), ("container", "run")):
        end = position + len(subcommand)
        if tuple(words[position:end]) == subcommand:
            return words[end:]
    return None


def read_docker_run(arguments: Sequence[str], docker: Invocation) -> ContainerStart:
    """Returns the container that `docker run` starts with these arguments, or raises InputError."""
    start = ContainerStart(docker.where, written_files=docker.written_files, is_conditional=docker.is_conditional)
    if not gaps.has_gap(docker.folder):
        start.host_folder = docker.folder
    words = deque(arguments)
    options = _take_options(words)
    if words and gaps.is_gap(words[0]):
        # It could hold more options just as well as the image.
        raise InputError(gaps.explanation(words[0], docker.where))
    if words and words[0] == "--":
        words.popleft()
    if not words:
        raise InputError(f"{docker.where}: `docker run` names no image here.")
    start.image, *start.arguments = words

    environment = {**docker.inherited, **docker.variables}
    # `--env` wins over `--env-file`, whichever comes first.
    for option, value in options:
        if option == "--env-file":
            for entry in _env_file_entries(value, docker):
                _set_variable(start, entry, environment)
    for option, value in options:
        if option == "--env":
            _set_variable(start, value, environment)
        elif option == "--volume":
            start.mount_volume(value, docker.folder)
        elif option == "--mount":
            _mount(start, value, docker)
        elif option == "--workdir":
            start.workdir = value
        elif option == "--entrypoint":
            start.entrypoint = [value] if value else []
    return start


def _take_options(words: deque[str]) -> list[tuple[str, str]]:
    """Takes the options from the front of the words, and returns those that have a value."""
    options = []
    while words and words[0].startswith("-") and words[0] != "--":
        word = words.popleft()
        if short := _SHORT_OPTIONS.fullmatch(word):
            if short[1] is None:
                continue
            option = _LONG_NAMES.get(short[1], word)
            value = short[2]
            has_value = bool(value)
        else:
            option, equals, value = word.partition("=")
            has_value = bool(equals)
        if not has_value and not _SWITCHES.fullmatch(option) and words:
            value = words.popleft()
        options.append((option, value))
    return options


def _env_file_entries(path: str, docker: Invocation) -> list[str]:
    """Returns the lines of an `--env-file`. Docker takes them as they are, quotes and all."""
    if gaps.has_gap(path):
        raise InputError(gaps.explanation(path, docker.where))
    file = docker.file(path)
    if file is None:
        full_path = gaps.spelled_out(gaps.joined_path(docker.folder, path))
        raise InputError(f"{docker.where}: the `--env-file` {full_path} doesn't exist.")
    lines = [line.lstrip() for line in file.text.split("\n")]
    return [line for line in lines if line and not line.startswith("#")]


def _set_variable(start: ContainerStart, entry: str, environment: Mapping[str, str]) -> None:
    """Follows `NAME=value`, or `NAME` alone, which passes on the variable of the shell."""
    name, equals, value = entry.partition("=")
    if gaps.has_gap(name):
        start.has_hidden_variables = True
    elif equals:
        start.variables[name] = value
    else:
        start.variables[name] = environment.get(name, gaps.unset(name))


def _mount(start: ContainerStart, description: str, docker: Invocation) -> None:
    """Follows `--mount type=bind,source=...,target=...`, which is a row of CSV."""
    try:
        entries = next(csv.reader([description]))
    except csv.Error as error:
        raise InputError(f"{docker.where}: a `--mount` is not a list of `key=value` with commas between.") from error
    fields = {}
    for entry in entries:
        key, _, value = entry.partition("=")
        fields[key.lower()] = value
    source = fields.get("source") or fields.get("src")
    target = fields.get("target") or fields.get("destination") or fields.get("dst")
    if fields.get("type") == "bind" and source and target:
        start.mount(source, target, docker.folder)
