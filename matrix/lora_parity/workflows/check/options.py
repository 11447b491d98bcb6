"""What `check` is asked."""

from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from lora_parity.core.engines import ENGINES
from lora_parity.core.errors import InputError, unknown
from lora_parity.workflows.check.subject_choice import SubjectChoice


@dataclass(frozen=True)
class AskedEngine:
    """A serving engine that the user named."""

    name: str
    #: It is the value for the engine's package in a spec. It is empty if any version will do.
    version: str

    @classmethod
    def parse(cls, text: str) -> "AskedEngine":
        """Takes apart a value of --engine, such as vllm or vllm==0.32.0. Raises InputError if it is no engine."""
        try:
            requirement = Requirement(text)
        except InvalidRequirement as error:
            raise InputError(f"--engine: `{text}` is not an engine. Give one like vllm or vllm==0.32.0.") from error
        name = requirement.name.lower()
        serving_engines = [engine for engine, row in ENGINES.items() if row.serving]
        if name not in serving_engines:
            raise InputError(f"--engine: {unknown('engine', name, serving_engines)}")
        return cls(name, str(requirement.specifier).removeprefix("=="))


@dataclass(frozen=True)
class CheckOptions:
    """What `check` is asked. Making one raises InputError if it is to measure an engine that doesn't exist."""

    #: It is a folder, or an id on the hub.
    adapter: str
    #: It says whether to look only at the files and the published tables. The options after `model` are then unused.
    quick: bool
    #: If it is None, the model is the one that the adapter's config names.
    model: str | None
    #: Each is like vllm or vllm==0.32.0.
    engines: tuple[str, ...]
    #: These are interpreters and Docker images that already have an engine.
    pythons: tuple[str, ...]
    images: tuple[str, ...]
    #: If it is None, built-in prompts are used.
    cases: Path | None
    out: Path
    device: str | None
    runtime: str | None
    subject: SubjectChoice

    def __post_init__(self) -> None:
        if not self.quick:
            self.asked_engines()

    def asked_engines(self) -> list[AskedEngine]:
        """Returns the engines taken apart, or raises InputError."""
        return [AskedEngine.parse(text) for text in self.engines]
