"""All that a server of GGUF files is given, in one form for llama.cpp's command and for Ollama's Modelfile."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from lora_parity.spec.gguf.exports import Export
from lora_parity.spec.serving.command import Flag


@dataclass(frozen=True)
class Instruction:
    """One instruction of a Modelfile."""

    #: Its name in capitals, and for PARAMETER and MESSAGE the word after that.
    name: str
    key: str
    #: Its value as it is written, with any quotes.
    value: str

    @property
    def text(self) -> str:
        return " ".join(word for word in (self.name, self.key, self.value) if word)


@dataclass(frozen=True)
class GgufSettings:
    """What a server is told beside its files."""

    #: For llama.cpp: the flags that are passed on, its chat template, and the factor for the adapter.
    flags: tuple[Flag, ...] = ()
    chat_template: str | None = None
    adapter_scale: float = 1.0
    #: For Ollama.
    instructions: tuple[Instruction, ...] = ()


@dataclass(frozen=True)
class GgufDeployment:
    """The user's own files and settings. The tool converts what the user has no file for, and adds nothing."""

    model: Export | None = None
    #: By the adapters' names in the spec: those that were converted, and models that have one merged in.
    adapters: Mapping[str, Export] = field(default_factory=dict)
    merged: Mapping[str, Export] = field(default_factory=dict)
    settings: GgufSettings = field(default_factory=GgufSettings)
    #: The user's command as it is shown. It is empty for the plain one.
    words: tuple[str, ...] = ()
    #: The command's flags that no answer depends on, or that can't be run here.
    other_flags: tuple[Flag, ...] = ()
    #: The parts of the command or the Modelfile that a run is measured without.
    not_measured: tuple[str, ...] = ()

    def of_adapter(self, name: str) -> "GgufDeployment":
        """Returns the deployment without the files of any other adapter."""
        adapters = {name: self.adapters[name]} if name in self.adapters else {}
        merged = {name: self.merged[name]} if name in self.merged else {}
        return replace(self, adapters=adapters, merged=merged)

    @property
    def exports(self) -> list[Export]:
        return [*filter(None, [self.model]), *self.adapters.values(), *self.merged.values()]


@dataclass(frozen=True)
class GgufServe:
    """What a command or a Modelfile serves, before it is known which of a spec's adapters that stands for."""

    engine: str
    #: The value of `serve` that reads back into this from any folder. It holds no key.
    serve: str
    adapter: Export | None
    #: It has the `model`, and no adapters.
    deployment: GgufDeployment
