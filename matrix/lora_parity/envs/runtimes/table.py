"""The class of each runtime in `core.runtimes`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes.base import Machine, Runtime, RuntimeOptions
from lora_parity.envs.runtimes.venv import VenvRuntime


class RuntimeClass(Protocol):
    """What is called on a runtime's class itself. `Runtime` explains each."""

    def __call__(self, cache: Cache, host: Machine, listener: Listener, options: RuntimeOptions, /) -> Runtime: ...

    def end_leftover(self, noted: Mapping[str, Any], /) -> bool: ...

    def remove_parts(self, cache: Cache, parts: Sequence[str], /) -> bool: ...

    def bytes_outside(self, parts: Mapping[str, str], /) -> int: ...


def _docker() -> RuntimeClass:
    from lora_parity.envs.runtimes.docker import DockerRuntime

    return DockerRuntime


#: Each is behind a function, because Docker's SDK takes a while to import and many commands don't need it.
RUNTIME_CLASSES: dict[str, Callable[[], RuntimeClass]] = {"docker": _docker, "venv": lambda: VenvRuntime}
