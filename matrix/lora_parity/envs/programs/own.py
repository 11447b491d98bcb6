"""Looks at a server that the user has installed: which programs it has, their version, and their content."""

import os
import re
import socket
import subprocess
from pathlib import Path

from packaging.version import InvalidVersion, Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.engines import families
from lora_parity.core.files import file_digest
from lora_parity.core.packages import Packages, Programs
from lora_parity.envs.locked_programs import OwnPrograms
from lora_parity.spec.environments import Environment

VERSION_SECONDS = 60
#: Most of a server's code is in these libraries, so its program can stay the same when it is built again.
LIBRARIES = ("libllama*", "libggml*", "libmtmd*")
#: Where a build or an installer puts them, as seen from the program's folder.
LIBRARY_FOLDERS = (".", "../lib", "../lib64", "lib/ollama/**", "../lib/ollama/**")
#: Matches `version: 9222 (3c585b3)` and `client version is 0.24.0`.
VERSION_LINE = re.compile(r"version(?::| is) v?(?P<number>\d[\d.]*)(?: \((?P<commit>[0-9a-f]+)\))?")
#: llama.cpp's number counts its commits, so a build from an archive or a shallow clone has one of these.
NO_BUILD_NUMBER = ("0", "1")


def look_at_programs(cache: Cache, environment: Environment, packages: Packages) -> OwnPrograms:
    """Returns the user's programs for the engine with these packages. Raises InputError if they can't be used."""
    key = ("own programs", environment.target, packages.package)
    return cache.memory.once(key, lambda: _look(cache, environment, packages))


def _look(cache: Cache, environment: Environment, packages: Packages) -> OwnPrograms:
    programs = packages.programs
    assert programs
    paths = _find(environment, programs)
    server = paths[programs.names[0]]
    output = _version_output(cache, environment, server, programs)
    version = _version(output, server, packages.package)
    if version is None:
        raise environment.error(f"doesn't tell its version: `{server.name} --version` said {_last_line(output)}")

    contents = {name: _content_hash(cache, path) for name, path in paths.items()}
    library_contents = sorted(_content_hash(cache, library) for library in _libraries(server))
    return OwnPrograms(version, {name: str(path) for name, path in paths.items()}, digest(contents, library_contents))


def _find(environment: Environment, programs: Programs) -> dict[str, Path]:
    """Returns the real path of the server, and of each other program that is beside it."""
    server_name, *other_names = programs.names
    given = Path(environment.target)
    candidates = [given / server_name, given / "bin" / server_name] if given.is_dir() else [given]
    server = next(filter(_is_program, candidates), None)
    if server is None:
        raise environment.error(f"has no program {server_name}. Give that program, or the folder that it is in")
    if server.name != server_name and server.name in _all_program_names():
        raise environment.error(f"is {server.name}, and this engine needs {server_name}")
    paths = {server_name: server.resolve()}
    for name in other_names:
        beside = [server.with_name(name), server.resolve().with_name(name)]
        if program := next(filter(_is_program, beside), None):
            paths[name] = program.resolve()
    return paths


def _all_program_names() -> set[str]:
    names: set[str] = set()
    for packages in families().values():
        if packages.programs:
            names.update(packages.programs.names)
    return names


def _is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _version_output(cache: Cache, environment: Environment, server: Path, programs: Programs) -> str:
    """Returns what the server prints for `--version`."""
    variables = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    with cache.scratch() as home, socket.socket() as closed_port:
        variables["HOME"] = str(home)
        if programs.address_variable:
            # It would tell the version of a server that runs. Nothing can listen on a port that is bound here.
            closed_port.bind(("127.0.0.1", 0))
            variables[programs.address_variable] = f"127.0.0.1:{closed_port.getsockname()[1]}"
        try:
            process = subprocess.run(
                [server, "--version"],
                env=variables,
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=VERSION_SECONDS,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise environment.error(f"could not be asked for its version: {error}") from error
    return process.stdout.decode("utf-8", "replace")


def _version(output: str, server: Path, package: str) -> str | None:
    """Returns the version that a server's output tells, or None.

    A build without a number has that of its conda package, or else 0, which counts as newer than any release.
    """
    match = VERSION_LINE.search(output)
    if not match:
        return None
    number = match["number"].rstrip(".")
    if number in NO_BUILD_NUMBER:
        unnumbered = f"0+g{match['commit']}" if match["commit"] else "0"
        number = _conda_version(server, package) or unnumbered
    try:
        return str(Version(number))
    except InvalidVersion:
        return None


def _conda_version(server: Path, package: str) -> str | None:
    """Returns the package's version in the conda environment that the server is in, if it is in one."""
    for record in server.parent.parent.glob(f"conda-meta/{package}-[0-9]*.json"):
        _name, version, _build = record.stem.rsplit("-", 2)
        return version
    return None


def _last_line(output: str) -> str:
    lines = output.strip().splitlines()
    return f"`{lines[-1][-200:]}`" if lines else "nothing"


def _libraries(server: Path) -> set[Path]:
    libraries = set()
    for folder in LIBRARY_FOLDERS:
        for pattern in LIBRARIES:
            for path in server.parent.glob(f"{folder}/{pattern}"):
                if path.is_file():
                    libraries.add(path.resolve())
    return libraries


def _content_hash(cache: Cache, file: Path) -> str:
    """Returns a file's SHA-256. It is kept until the file changes, since a library for CUDA has a gigabyte."""
    status = file.stat()
    key = digest(str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cache.remember("program-hashes", key, lambda: file_digest(file))
