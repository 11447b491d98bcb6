"""A server's command as the user keeps it, with the shell, the container and the file format taken away."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Container:
    """The container that a command runs in."""

    image: str
    #: The folder or file of this machine that is mounted at each absolute path in the container.
    mounts: Mapping[str, Path] = field(default_factory=dict)
    #: The folder in the container that relative paths start from, if the command names one.
    workdir: str | None = None


@dataclass(frozen=True)
class WrittenCommand:
    """The one command that starts an engine's server."""

    #: The words that start the server, such as ("vllm", "serve") or ("python3", "-m", "sglang.launch_server").
    program: tuple[str, ...]
    #: The words after those. Variables are filled in, and the flags of a `--config` file stand in its place.
    arguments: tuple[str, ...]
    #: The folder of this machine that relative paths start from, outside a container.
    folder: Path
    #: The environment variables that the command itself sets for the server.
    variables: Mapping[str, str] = field(default_factory=dict)
    container: Container | None = None
    #: The variables that it uses and that have no value here. Each stands in the words as `${NAME}`.
    unset: frozenset[str] = frozenset()

    def on_this_machine(self, path: str) -> Path | None:
        """Returns where a path in the command lies here, whether it exists or not. It is None if it isn't mounted."""
        if self.container is None:
            return Path(os.path.abspath(self.folder / os.path.expanduser(path)))
        inside = PurePosixPath(os.path.normpath(os.path.join(self.container.workdir or "", path)))
        for target in sorted(self.container.mounts, key=len, reverse=True):
            if inside.is_relative_to(target):
                return self.container.mounts[target] / inside.relative_to(target)
        return None
