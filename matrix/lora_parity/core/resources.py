"""The files that ship with the tool, in a wheel or in a checkout."""

import ast
import functools
import importlib.util
import shutil
import threading
from collections.abc import Iterable
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity_harness import protocol

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has these files under `data`, and a checkout at its top.
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]

DOCKERFILES = _ROOT / "dockerfiles"
SPECS = _ROOT / "matrix" / "specs"
HARNESS = Path(protocol.__file__).resolve().parent

#: The harness's program that answers requests.
SERVER = f"{HARNESS.name}.serve"
#: The one that compiles vLLM's CPU kernels.
KERNEL_BUILDER = f"{HARNESS.name}.cpu.vllm_kernels"
#: The one that works out a small model's shapes.
LAYOUT_MAKER = f"{HARNESS.name}.layout"
#: The one that converts files for an engine.
CONVERTER = f"{HARNESS.name}.conversion"
#: The one that lists what an environment has.
LISTER = f"{HARNESS.name}.installed"

#: In some releases of Python 3.11 and 3.12, `ast.parse` fails if another thread calls it at the same time.
_PARSING = threading.Lock()


@functools.cache
def harness_digest(*modules: str) -> str:
    """Returns a digest of the source of these modules, and of all of the harness that they import.

    If none of them is in the harness, it is the digest of the whole harness.
    """
    files: set[Path] = set()
    for module in modules:
        files |= _imported_by(module)
    if not files:
        files = set(HARNESS.rglob("*.py"))
    return digest(_sources(files, HARNESS))


@functools.cache
def code_digest(*packages: str) -> str:
    """Returns a digest of the source of these packages of the orchestrator, and of the shared code that they use.

    It belongs in the key of whatever they work out for the cache, so that other code never takes it for its own.
    """
    files: list[Path] = []
    for package in ("core", *packages):
        files.extend((_PACKAGE / package).rglob("*.py"))
    return digest(_sources(files, _PACKAGE), harness_digest())


def _sources(files: Iterable[Path], root: Path) -> dict[str, str]:
    """Returns the text of each file, by its path below `root`."""
    return {file.relative_to(root).as_posix(): file.read_text("utf-8") for file in files}


def _imported_by(module: str) -> set[Path]:
    """Returns the file of a module of the harness, and those of the harness that it imports, however indirectly.

    A module from outside the harness has none, since the lock stands for it.
    """
    files: set[Path] = set()
    waiting = [module]
    while waiting:
        name = waiting.pop()
        file = _harness_file(name)
        if file and file not in files:
            files.add(file)
            waiting.extend(_imported_names(name, file))
    return files


def _harness_file(name: str) -> Path | None:
    """Returns the file of the module with this dotted name, or None if the harness has no such module."""
    top_package, *parts = name.split(".")
    if top_package != HARNESS.name:
        return None
    path = HARNESS.joinpath(*parts)
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return file if file.is_file() else None


def _imported_names(module: str, file: Path) -> list[str]:
    """Returns the full dotted name of everything that a module's file imports. Not all of them are modules."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    names: list[str] = []
    with _PARSING:
        tree = ast.parse(file.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            as_written = "." * node.level + (node.module or "")
            origin = importlib.util.resolve_name(as_written, package)
            names.append(origin)
            names.extend(f"{origin}.{alias.name}" for alias in node.names)
    return names


def harness_path(cache: Cache) -> Path:
    """Returns a folder for PYTHONPATH that holds the harness and none of the packages that are installed beside it."""

    def copy_harness(folder: Path) -> None:
        shutil.copytree(HARNESS, folder / HARNESS.name, ignore=shutil.ignore_patterns("__pycache__"))

    return cache.made("harness", harness_digest(), copy_harness)
