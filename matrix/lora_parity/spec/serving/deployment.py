"""Finds out which model, tokenizer, adapters and files a server's command means on this machine."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.text import some
from lora_parity.spec.commands.written import WrittenCommand
from lora_parity.spec.locations import Location, is_hub_id, locate, not_found
from lora_parity.spec.serving.command import ListedAdapter, ServerCommand

#: The values of `--generation-config` that are no folder.
_NO_FOLDERS = ("auto", "vllm")
_MOST_NAMED = 8
#: The tool's name for each value of `--dtype` but `auto`.
DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16", "float": "float32", "float32": "float32"}


@dataclass(frozen=True)
class Deployment:
    """A server's command, with all that it names found. Adapters go by their names in the spec."""

    command: ServerCommand
    #: The line of the spec, or the flag, that gives it.
    where: str
    #: The trainer's model and adapters. An adapter is None if it has no files of the user's.
    trained_model: Location
    trained_adapters: Mapping[str, Location | None]
    model: Location
    #: It is None if the command names no tokenizer.
    tokenizer: Location | None = None
    #: How the command lists each adapter that it has.
    listed: Mapping[str, ListedAdapter] = field(default_factory=dict)
    #: The files of those listed adapters that are not the spec's.
    other_files: Mapping[str, Location] = field(default_factory=dict)
    #: For each flag that names a file or a folder, the file that the server reads.
    files: Mapping[str, Path] = field(default_factory=dict)
    #: The name that requests give as their `model` for an adapter, where the user says so.
    served_as: Mapping[str, str] = field(default_factory=dict)
    #: The paths that this machine doesn't have, each with what was measured in its place.
    stand_ins: Mapping[str, Location] = field(default_factory=dict)
    #: Whether requests carry the cases' options for the chat template.
    sends_template_options: bool = False

    def with_command(self, command: ServerCommand, served_as: Mapping[str, str] | None = None) -> "Deployment":
        """Returns the deployment of a changed command, or raises InputError."""
        names = {**self.served_as, **(served_as or {})}
        changed = find_deployment(command, self.where, self.trained_model, self.trained_adapters, names, self.stand_ins)
        return dataclasses.replace(changed, sends_template_options=self.sends_template_options)

    def path_for(self, location: Location) -> str:
        """Returns the word by which the command can name a folder or a hub id."""
        return path_in(self.command.source, location)

    @property
    def serves_merged(self) -> bool:
        """Whether the command has no adapters, and another model, which is then taken to have the adapter merged in."""
        has_lora = bool(self.command.adapters) or self.command.has("enable-lora")
        return not has_lora and self.model != self.trained_model and len(self.trained_adapters) == 1

    @property
    def doubts(self) -> list[str]:
        """Sentences on what the command is taken to mean, which only a measurement can bear out."""
        if not self.serves_merged:
            return []
        return [
            f"The command has no LoRA, so {self.model.text} must have the adapter merged in. That was not looked at."
        ]

    @property
    def loads_later(self) -> bool:
        """Whether the command lets adapters be loaded while the server runs."""
        variable = self.command.server.loading_variable
        is_allowed = not variable or self.command.source.variables.get(variable, "").lower() in ("1", "true")
        return is_allowed and self.command.has("enable-lora")

    @property
    def can_swap(self) -> bool:
        """Whether an adapter's weights can be replaced while the server runs. Listing an adapter may be enough."""
        return self.loads_later or (self.command.server.adapters_enable_lora and bool(self.command.adapters))

    def right_name(self, adapter: str) -> str | None:
        """Returns the name with which a request gets the adapter, or None if the command doesn't list it."""
        return self.command.request_name(self.listed[adapter].name) if adapter in self.listed else None

    def asked_name(self, adapter: str) -> str | None:
        """Returns the name that requests give for the adapter. It is None if the adapter is loaded later."""
        given = self.served_as.get(adapter)
        if adapter in self.listed:
            return given or self.right_name(adapter)
        if self.loads_later and given not in self.command.model_names:
            return None
        return given or self.command.model_names[0]


def find_deployment(
    command: ServerCommand,
    where: str,
    model: Location,
    adapters: Mapping[str, Location | None],
    served_as: Mapping[str, str],
    stand_ins: Mapping[str, Location] | None = None,
) -> Deployment:
    """Returns what a command serves, or raises InputError. `model` and `adapters` are those of the trainer.

    An adapter is None if it has no files of the user's. `stand_ins` are paths whose meaning is known already.
    """
    _check_values(command, where)
    finder = _PathFinder(command, where, dict(stand_ins or {}))
    listed = _listed_by_name(finder, adapters, served_as)
    other_files = {}
    for name, listing in listed.items():
        if (trained := adapters[name]) is None:
            continue
        served = finder.find(listing.path, "adapter", stand_in=trained)
        if is_same_place(served, trained):
            continue
        if listing.path == path_in(command.source, trained):
            # A command can't name an adapter's revision.
            finder.stand_ins[listing.path] = trained
        else:
            other_files[name] = served

    served_model = _with_revision(finder.find(command.model, "model", stand_in=model), command.value("revision"))
    tokenizer = _tokenizer_named(command, finder, served_model)
    return Deployment(
        command,
        where,
        model,
        dict(adapters),
        model if is_same_place(served_model, model) else served_model,
        tokenizer,
        listed,
        other_files,
        finder.files(),
        dict(served_as),
        finder.stand_ins,
    )


def _check_values(command: ServerCommand, where: str) -> None:
    """Raises InputError if a flag that the verdict depends on has an unknown value, or one that no server takes."""
    server = command.server
    deciding = ("dtype", "revision", "max-lora-rank", "lora-target-modules", "default-chat-template-kwargs")
    for flag in command.flags:
        is_deciding = flag.name in (*deciding, server.sampling_flag, server.stop_ids_flag)
        for name in sorted(command.source.unset) if is_deciding else ():
            if f"${{{name}}}" in " ".join(flag.values):
                raise InputError(f"{where}: {flag.spelling} has the variable {name}, which is not set. Set it.")
    dtype = command.value("dtype")
    if dtype is not None and dtype not in ("auto", *DTYPES):
        raise InputError(f"{where}: the server would refuse this --dtype: {unknown('dtype', dtype, ['auto', *DTYPES])}")


def path_in(command: WrittenCommand, location: Location) -> str:
    """Returns the word by which a command can name a folder or a hub id."""
    if location.folder is None:
        return location.text.partition("@")[0]
    if command.on_this_machine(location.text) == location.folder:
        return location.text
    mounts = command.container.mounts if command.container else {}
    for target, mounted in mounts.items():
        if location.folder.is_relative_to(mounted):
            return str(PurePosixPath(target, location.folder.relative_to(mounted)))
    if command.container is None and location.folder.is_relative_to(command.folder):
        return f"./{location.folder.relative_to(command.folder)}"
    return str(location.folder)


def is_same_place(one: Location, other: Location) -> bool:
    """Returns whether two locations are one folder, or one revision on the hub."""
    if one.folder and other.folder:
        return one.folder.resolve() == other.folder.resolve()
    if one.folder or other.folder:
        return False
    return one.text.removesuffix("@main") == other.text.removesuffix("@main")


def model_of(command: ServerCommand, where: str) -> Location | None:
    """Returns the command's model, or None if this machine doesn't have its path."""
    finder = _PathFinder(command, where, {})
    if not finder.is_here(command.model, "model"):
        return None
    return _with_revision(finder.find(command.model, "model"), command.value("revision"))


def _with_revision(location: Location, revision: str | None) -> Location:
    if not revision or location.folder:
        return location
    return dataclasses.replace(location, text=f"{location.text.partition('@')[0]}@{revision}")


@dataclass
class _PathFinder:
    """Finds a command's paths. One that lies in a container or on another machine may get a stand-in."""

    command: ServerCommand
    where: str
    stand_ins: dict[str, Location]

    def local_path(self, text: str) -> Path | None:
        """Returns the file or folder that a path means, if it is there."""
        for written, stand_in in self.stand_ins.items():
            if stand_in.folder and PurePosixPath(text).is_relative_to(written):
                path = stand_in.folder / PurePosixPath(text).relative_to(written)
                return path if os.path.exists(path) else None
        mounted = self.command.source.on_this_machine(text)
        return mounted if mounted and os.path.exists(mounted) else None

    def is_here(self, text: str, kind: str) -> bool:
        return text in self.stand_ins or bool(self.local_path(text)) or is_hub_id(text, kind)

    def find(self, text: str, kind: str, stand_in: Location | None = None) -> Location:
        """Returns the model, tokenizer or adapter that a word of the command names."""
        if text in self.stand_ins:
            return self.stand_ins[text]
        if path := self.local_path(text):
            location = locate(path, str(path), self.where, kind, in_spec=False)
            if location.folder != path:
                cause = f"`{text}` holds no adapter itself, and a server doesn't look into its subfolders"
                raise InputError(f"{self.where}: {cause}. Give it {location.text}.")
            return dataclasses.replace(location, text=str(path) if self.command.source.container else text)
        if is_hub_id(text, kind):
            return Location(text, self.where)
        may_be_elsewhere = self.command.source.container or os.path.isabs(text) or "${" in text or "://" in text
        if stand_in is None or not may_be_elsewhere:
            raise self._missing(text, "folder")
        self.stand_ins[text] = stand_in
        return stand_in

    def files(self) -> dict[str, Path]:
        """Returns the file that the server reads for each of its flags that names a path."""
        files = {}
        for flag, file_in_folder in self.command.server.path_flags.items():
            text = self.command.value(flag)
            if not text or text in _NO_FOLDERS:
                continue
            path = self.local_path(str(PurePosixPath(text, file_in_folder))) if "{%" not in text else None
            if path and os.path.isfile(path):
                files[flag] = path
            elif file_in_folder and is_hub_id(text, "adapter"):
                raise InputError(
                    f"{self.where}: this tool reads --{flag} only from a folder, and `{text}` is none here."
                )
            elif file_in_folder or _looks_like_path(text):
                raise self._missing(str(PurePosixPath(text, file_in_folder)), "file")
        return files

    def _missing(self, text: str, kind: str) -> InputError:
        path = self.command.source.on_this_machine(text)
        if "${" in text:
            return InputError(f"{self.where}: `{text}` has a variable that is not set. Set it, and try again.")
        if path is None:
            advice = "The answers depend on it, so put a copy here and mount that, or name it in the command."
            return InputError(f"{self.where}: the {kind} `{text}` is only in the container. {advice}")
        return InputError(f"{self.where}: {not_found(path, text, kind, in_spec=False)}")


def _tokenizer_named(command: ServerCommand, finder: _PathFinder, served_model: Location) -> Location | None:
    """Returns the tokenizer that the command's flags choose, or None if they leave the choice to the model."""
    text = command.value(command.server.tokenizer_flag)
    revision = command.value(command.server.tokenizer_revision_flag)
    if not text and not revision:
        return None
    if not text or text == command.model:
        return _with_revision(served_model, revision)
    return _with_revision(finder.find(text, "tokenizer"), revision)


def _looks_like_path(template: str) -> bool:
    """Returns whether a value of `--chat-template` is meant as a file, and is no template or a template's name."""
    is_template = "{%" in template or "{{" in template
    return not is_template and ("/" in template or "${" in template or template.endswith((".jinja", ".json", ".j2")))


def _listed_by_name(
    finder: _PathFinder, adapters: Mapping[str, Location | None], served_as: Mapping[str, str]
) -> dict[str, ListedAdapter]:
    """Returns how the command lists each of the spec's adapters: by the name asked for, by its files, or by its name.

    If the spec and the command have one adapter each, they are the same.
    """
    command = finder.command
    listed = {}
    for name, location in adapters.items():
        listing = _listing_of(finder, name, location, served_as.get(name))
        if listing is None and len(adapters) == 1 and len(command.adapters) == 1:
            listing = command.adapters[0]
        if listing:
            listed[name] = listing
    if len(adapters) == 1 and len(command.adapters) > 1 and not listed and not served_as:
        names = some([listing.name for listing in command.adapters], _MOST_NAMED)
        advice = "Say which is yours, with `--served-as`, or in a spec with `served_as`."
        raise InputError(f"{finder.where}: the command has the adapters {names}. {advice}")
    return listed


def _listing_of(finder: _PathFinder, name: str, location: Location | None, asked: str | None) -> ListedAdapter | None:
    """Returns the command's adapter that requests ask for, or else that with these files, or else with this name."""
    command = finder.command
    for listing in command.adapters:
        if asked in (listing.name, command.request_name(listing.name)):
            return listing
    for listing in command.adapters:
        if location and _leads_to(finder, listing.path, location):
            return listing
    return next((listing for listing in command.adapters if listing.name == name), None)


def _leads_to(finder: _PathFinder, text: str, location: Location) -> bool:
    return is_same_place(Location(text, finder.where, finder.local_path(text)), location)
