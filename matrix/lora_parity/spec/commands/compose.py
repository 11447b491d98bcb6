"""Reads the services of a Compose file."""

import io
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from lora_parity.core.errors import InputError
from lora_parity.spec.commands import gaps
from lora_parity.spec.commands.containers import ContainerStart
from lora_parity.spec.commands.invocation import TextBudget, read_command_file
from lora_parity.spec.commands.search import ServerSearch
from lora_parity.spec.commands.shell_words import CONTINUATION
from lora_parity.spec.commands.yaml_files import YamlMapping, validated, yaml_documents

_TOKEN = re.compile(r"\$\$|\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)(?P<operator>:?[-+?]|(?=\}))|[{}]")


class _ComposeVolume(BaseModel):
    type: str = "volume"
    source: str = ""
    target: str


class _ComposeEnvFile(BaseModel):
    path: str
    required: bool = True


class _ComposeService(BaseModel):
    image: str = ""
    entrypoint: str | list[str] | None = None
    command: str | list[str] = []
    environment: list[str] | dict[str, str | None] = []
    env_file: str | list[str | _ComposeEnvFile] = []
    volumes: list[str | _ComposeVolume] = []
    working_dir: str = "."


def follow_services(services: YamlMapping, path: Path, search: ServerSearch, budget: TextBudget) -> None:
    """Has the search look at each service of the Compose file at `path`."""
    reader = _ServiceReader(path.parent, budget)
    overrides = _overrides(path, budget)
    for name, mapping in services.items():
        if not isinstance(mapping, YamlMapping):
            continue
        servers_before = len(search.servers)
        problems = []
        if "extends" in mapping:
            problems.append(f"{mapping.where}: `extends` is not followed. Give the output of `docker compose config`.")
        if name in overrides:
            problems.append(
                f"{overrides[name]}: Compose merges this into the server's service, and that is not followed. "
                "Give the output of `docker compose config`."
            )
        service = validated(_ComposeService, mapping)
        search.follow_container(reader.container(str(name), service, mapping.where, problems))
        # What is wrong with another service is in nobody's way.
        if problems and len(search.servers) > servers_before:
            raise InputError(problems[0])
        search.obstacles.extend(problems)


def _overrides(path: Path, budget: TextBudget) -> dict[object, str]:
    """Returns where an override file, which Compose reads unasked, changes how each service is started."""
    places: dict[object, str] = {}
    if path.stem not in ("compose", "docker-compose"):
        return places
    for override_path in path.parent.glob("*compose.override.y*ml"):
        for document in yaml_documents(read_command_file(override_path), budget):
            services = document.get("services") if isinstance(document, YamlMapping) else None
            if not isinstance(services, YamlMapping):
                continue
            for name, service in services.items():
                if isinstance(service, YamlMapping) and service.keys() & _ComposeService.model_fields.keys():
                    places[name] = service.where
    return places


class _ServiceReader:
    """Fills in services from the environment and the project's `.env`, of which the environment wins."""

    def __init__(self, folder: Path, budget: TextBudget) -> None:
        self._folder = folder
        self._budget = budget
        self._variables = dict(os.environ)
        if (folder / ".env").is_file():
            self._variables = self._env_file(folder / ".env") | self._variables

    def container(self, name: str, service: _ComposeService, where: str, problems: list[str]) -> ContainerStart:
        """Returns the container of a service, and adds to `problems` what of it can't be read."""
        # This is the name that Compose gives an image that it builds.
        image = self._filled(service.image) or f"{self._folder.name}-{name}".lower()
        start = ContainerStart(where, image, workdir=self._filled(service.working_dir))
        if service.entrypoint is not None:
            start.entrypoint = self._words(service.entrypoint, where)
        start.arguments = self._words(service.command, where)

        for entry in [service.env_file] if isinstance(service.env_file, str) else service.env_file:
            env_file = _ComposeEnvFile(path=entry) if isinstance(entry, str) else entry
            path = gaps.joined_path(str(self._folder), os.path.expanduser(self._filled(env_file.path)))
            if os.path.isfile(path):
                start.variables.update(self._env_file(Path(path)))
            elif env_file.required:
                problems.append(f"{where}: the `env_file` {gaps.spelled_out(path)} doesn't exist.")
        start.variables.update(self._environment(service.environment))

        for volume in service.volumes:
            if isinstance(volume, str):
                source, colon, rest = self._filled(volume).partition(":")
                start.mount_volume(os.path.expanduser(source) + colon + rest, str(self._folder))
            elif volume.type == "bind":
                source = os.path.expanduser(self._filled(volume.source))
                start.mount(source, self._filled(volume.target), str(self._folder))
        return start

    def _words(self, command: str | list[str], where: str) -> list[str]:
        """Returns the words of a command. Compose splits text at blanks and quotes, but gives it to no shell."""
        if isinstance(command, list):
            return [self._filled(word) for word in command]
        try:
            return shlex.split(re.sub(CONTINUATION, "", self._filled(command)))
        except ValueError:
            raise InputError(f"{where}: a quote in this service's command is not closed.") from None

    def _environment(self, entries: list[str] | dict[str, str | None]) -> dict[str, str]:
        """Returns a service's variables. A name without a value passes on the variable from outside."""
        if isinstance(entries, dict):
            entries = [name if value is None else f"{name}={value}" for name, value in entries.items()]
        variables = {}
        for entry in entries:
            name, equals, value = self._filled(entry).partition("=")
            if not gaps.has_gap(name):
                variables[name] = value if equals else self._variables.get(name, gaps.unset(name))
        return variables

    def _env_file(self, path: Path) -> dict[str, str]:
        """Returns the variables of a file. A value may use the earlier ones, unless it is in single quotes."""
        from dotenv.parser import parse_stream

        variables: dict[str, str] = {}
        known = dict(self._variables)
        for binding in parse_stream(io.StringIO(read_command_file(path).text)):
            if binding.error:
                raise InputError(f"{path}:{binding.original.line}: this is not `NAME=value`.")
            if binding.key is None or binding.value is None:
                continue
            is_literal = binding.original.string.partition("=")[2].lstrip().startswith("'")
            variables[binding.key] = binding.value if is_literal else self._filled_from(binding.value, known)
            if binding.key not in self._variables:
                known[binding.key] = variables[binding.key]
        return variables

    def _filled(self, text: str) -> str:
        return self._filled_from(text, self._variables)

    def _filled_from(self, text: str, variables: Mapping[str, str]) -> str:
        """Returns the text with `$NAME`, `${NAME:-default}` and their like filled in, and `$$` as one dollar sign."""
        pieces = []
        position = 0
        while match := _TOKEN.search(text, position):
            pieces.append(text[position : match.start()])
            position = match.end()
            if match["name"]:
                piece = variables.get(match["name"], gaps.unset(match["name"]))
            elif match["braced"]:
                end = _closing_brace(text, position)
                operand = self._filled_from(self._budget.spend(text[position:end]), variables)
                piece = _value(match["braced"], match["operator"], operand, variables)
                position = end + 1
            else:
                piece = match[0][0]
            pieces.append(self._budget.spend(piece))
        return "".join(pieces) + text[position:]


def _closing_brace(text: str, start: int) -> int:
    """Returns the position of the brace that closes the one before `start`, or else the end of the text."""
    depth = 1
    for match in re.compile("[{}]").finditer(text, start):
        depth += 1 if match[0] == "{" else -1
        if depth == 0:
            return match.start()
    return len(text)


def _value(name: str, operator: str, operand: str, variables: Mapping[str, str]) -> str:
    """Returns what `${NAME:-operand}` or its like stands for."""
    is_missing = name not in variables or (operator.startswith(":") and not variables[name])
    if operator.endswith("+"):
        return "" if is_missing else operand
    if not is_missing:
        return variables[name]
    return operand if operator.endswith("-") else gaps.unset(name)
