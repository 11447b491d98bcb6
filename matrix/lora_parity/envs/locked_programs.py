"""Defines what a lock holds of an engine's programs."""

from dataclasses import dataclass

from lora_parity.core.cache import digest


@dataclass(frozen=True)
class CondaBuild:
    """One exact file of conda-forge. The cache stores these fields by name."""

    name: str
    version: str
    build: str
    #: The channel's folder that has it, such as linux-64.
    subdir: str
    file_name: str
    sha256: str
    #: The bytes of the file, which is compressed.
    size: int

    @property
    def folder_name(self) -> str:
        """The name of the folder that conda's package cache unpacks it into."""
        return f"{self.name}-{self.version}-{self.build}"


@dataclass(frozen=True)
class OwnPrograms:
    """A server that the user has installed, with the programs beside it."""

    version: str
    #: The absolute path of each program, by the name under which the harness looks for it.
    paths: dict[str, str]
    #: It changes with the content of the programs and of their own libraries.
    fingerprint: str


@dataclass(frozen=True)
class LockedPrograms:
    """The programs of one engine. They come from conda-forge's `builds`, or are the user's `own`."""

    #: The names under which the harness looks for them. The first is the server.
    names: tuple[str, ...]
    #: The package that has the converters. Its version is among the lock's pins.
    converter: str
    builds: tuple[CondaBuild, ...] = ()
    own: OwnPrograms | None = None

    @property
    def digest(self) -> str:
        """A key that is equal for programs with the same content, wherever they are."""
        if self.own:
            return self.own.fingerprint
        return digest(self.names, sorted(build.sha256 for build in self.builds))

    def description(self) -> list[str]:
        """Returns lines that say exactly which files these are."""
        if self.own:
            return [f"the user's own {' and '.join(self.own.paths)}, with the digest {self.own.fingerprint}"]
        return [f"conda-forge/{build.subdir}/{build.file_name} sha256:{build.sha256}" for build in self.builds]
