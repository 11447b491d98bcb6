"""What `check` is asked."""

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from lora_parity.core.engines import ENGINES
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.servers import ServerType
from lora_parity.core.text import listed
from lora_parity.spec.commands.reading import read_command
from lora_parity.spec.gguf.deployment import GgufServe
from lora_parity.spec.gguf.entries import read_gguf_serve
from lora_parity.spec.locations import not_found
from lora_parity.spec.quantised import TrainedOn
from lora_parity.spec.schema import GGUF_TYPES
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.spec.versions import web_address
from lora_parity.workflows.check.case_options import CaseOptions
from lora_parity.workflows.check.subject_choice import SubjectChoice

DEFAULT_OUT = Path("lora-parity-results/check")


@dataclass(frozen=True)
class AskedEngine:
    """A serving engine that the user named."""

    #: Its name in a spec.
    name: str
    #: It is the value for the engine's package in a spec. It is empty if any version will do.
    version: str

    @property
    def server(self) -> ServerType | None:
        """Its server, unless that is one of GGUF files."""
        return ENGINES[self.name].server

    @property
    def serves_gguf(self) -> bool:
        return bool(ENGINES[self.name].gguf_served_by)

    @classmethod
    def parse(cls, text: str) -> "AskedEngine":
        """Takes apart a value of --engine, such as vllm or vllm==0.32.0. Raises InputError if it is no engine."""
        try:
            requirement = Requirement(text)
        except InvalidRequirement as error:
            raise InputError(f"--engine: `{text}` is not an engine. Give one like vllm or vllm==0.32.0.") from error
        names = {engine: engine for engine, row in ENGINES.items() if row.server or row.gguf_served_by}
        aliases = {alias: engine for engine in names for alias in ENGINES[engine].aliases}
        name = (names | aliases).get(requirement.name.lower())
        if name is None:
            raise InputError(f"--engine: {unknown('engine', requirement.name.lower(), names)}")
        return cls(name, str(requirement.specifier).removeprefix("=="))


@dataclass(frozen=True)
class ServerOptions:
    """Which server `check` judges, and how the user's requests ask it."""

    #: The user's command, or `@` and the file that holds it. Without it and `url`, the plain command is judged.
    serve: str | None = None
    #: The address of a running server, and the variable that holds its key.
    url: str | None = None
    api_key_variable: str | None = None
    #: The `model` that requests give.
    served_as: str | None = None
    #: The options that the trainer gave the chat template, and whether requests carry them too.
    template_options: Mapping[str, Any] = field(default_factory=dict)
    send_template_options: bool = False
    #: Whether the user asks for the check `swap`, and so lets adapters be loaded into a running server.
    swap: bool = False

    def __post_init__(self) -> None:
        for flag, text in (("--serve", self.serve), ("--url", self.url), ("--served-as", self.served_as)):
            if text is not None and not text.strip():
                raise InputError(f"{flag} is empty.")
        if self.url:
            try:
                web_address(self.url)
            except ValueError as error:
                raise InputError(f"--url: {error}") from error
        if self.api_key_variable is not None and not re.fullmatch(r"[A-Za-z_]\w*", self.api_key_variable):
            raise InputError("--api-key-variable takes the name of a variable that holds the key, and not the key.")
        if self.api_key_variable and self.url and not os.environ.get(self.api_key_variable):
            # The name is not repeated, since it may be the key itself.
            raise InputError("--api-key-variable: no variable of that name is set. Give the name, and not the key.")

    @functools.cached_property
    def gguf(self) -> GgufServe | None:
        """What the user's command or Modelfile serves, if it is for llama.cpp or Ollama. It may raise InputError."""
        return None if self.serve is None else read_gguf_serve(self.serve, Path.cwd(), "--serve")

    def command(self) -> ServerCommand | None:
        """Returns the user's command for vLLM or SGLang taken apart, or raises InputError."""
        if self.serve is None or self.gguf:
            return None
        return ServerCommand.parse(read_command(self.serve, Path.cwd(), "--serve"), "--serve")


@dataclass(frozen=True)
class CheckOptions:
    """What `check` is asked. Making one raises InputError for a wrong option, or one that would have no effect."""

    #: It is a folder, or an id on the hub.
    adapter: str
    #: It says whether to look only at the files, the command and the published tables.
    quick: bool
    #: If it is None, the model is the one that the adapter's config names.
    model: str | None
    #: It is None unless the user says that the trainer quantised the model as it loaded it.
    trained_on: TrainedOn | None
    server: ServerOptions
    #: Each is like vllm or vllm==0.32.0.
    engines: tuple[str, ...]
    #: These are interpreters and Docker images that already have an engine.
    pythons: tuple[str, ...]
    images: tuple[str, ...]
    #: Each is llama.cpp's server or Ollama, or its folder.
    programs: tuple[str, ...]
    #: The user's GGUF file, merged checkpoint or Modelfile, or a folder of those.
    export: Path | None
    #: The types of GGUF file to judge.
    quantizations: tuple[str, ...]
    #: If it is None, built-in prompts are used.
    cases: CaseOptions | None
    #: If it is None, the results go into `DEFAULT_OUT`.
    given_out: Path | None
    device: str | None
    runtime: str | None
    subject: SubjectChoice

    def __post_init__(self) -> None:
        server = self.server
        which_release: dict[str, object] = {"--engine": self.engines, "--python": self.pythons, "--image": self.images}
        what_runs: dict[str, object] = {"--programs": self.programs, "--export": self.export}
        what_runs |= {"--quantization": self.quantizations, **self.subject.flags}
        if self.quick:
            for_measuring: dict[str, object] = {"--url": server.url, "--cases": self.cases, "--out": self.given_out}
            for_measuring |= {"--device": self.device, "--runtime": self.runtime, "--swap": server.swap}
            refuse_unused("--quick measures nothing", what_runs | for_measuring)
        if server.url:
            for_starting = {"--serve": server.serve, **which_release, **what_runs}
            refuse_unused("--url names a server that runs already", for_starting)
        else:
            refuse_unused("there is no --url", {"--api-key-variable": server.api_key_variable})
        if not self.subject.has_trained_weights:
            refuse_unused("random weights can't show what quantisation changes", {"--trained-on": self.trained_on})
        if server.serve:
            refuse_unused("--serve says what is served", {"--export": self.export})
        if self.export and not self.export.exists():
            raise InputError(f"--export: {not_found(self.export, str(self.export), 'file or folder', in_spec=False)}")
        for name in self.quantizations:
            if name not in ("none", *GGUF_TYPES):
                raise InputError(f"--quantization: {unknown('type', name, ('none', *GGUF_TYPES))}")
        self.asked_engines()

    @property
    def out(self) -> Path:
        return self.given_out or DEFAULT_OUT

    def asked_engines(self) -> list[AskedEngine]:
        """Returns the engines taken apart, or raises InputError."""
        return [AskedEngine.parse(text) for text in self.engines]


def refuse_unused(reason: str, values: Mapping[str, object]) -> None:
    """Raises InputError if any of these flags has a value. `reason` says why they would have no effect."""
    given = [flag for flag, value in values.items() if value]
    if given:
        raise InputError(f"{listed(given)} would have no effect, since {reason}.")
