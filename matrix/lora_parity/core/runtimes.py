"""What every level knows of each runtime. Its class is in `envs.runtimes.table`, under the same name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RuntimeType:
    """One way to build environments, and to start programs in them."""

    #: What messages call it.
    title: str
    #: What messages call the system from which its environments take programs such as g++.
    system: str
    #: The key under which it notes a program that it has started, so that a later invocation can end that.
    started_key: str
    #: Whether it holds a copy of each layer beside the unpacked wheels.
    copies_layers: bool = False


#: `runtime: auto` takes the first that works. The last must work anywhere.
RUNTIMES = {
    "docker": RuntimeType("Docker", system="the base image", started_key="container", copies_layers=True),
    "venv": RuntimeType("venvs", system="this machine", started_key="session"),
}
#: The runtime in which programs have this machine's own libraries.
HOST_RUNTIME = "venv"
