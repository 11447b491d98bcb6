"""The files that ship with the tool, in a wheel or in a checkout."""

import ast
import functools
import shutil
from pathlib import Path

from lora_parity.core.cache import Cache, digest
from lora_parity_harness import protocol

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]

DOCKERFILES = _ROOT / "dockerfiles"
SPECS = _ROOT / "matrix" / "specs"
HARNESS = Path(protocol.__file__).resolve().parent
#: The harness's programs that answer requests, compile vLLM's CPU kernels, work out a small model's shapes,
#: and convert files for an engine.
SERVER = f"{HARNESS.name}.serve"
KERNEL_BUILDER = f"{HARNESS.name}.cpu.vllm_kernels"
LAYOUT_MAKER = f"{HARNESS.name}.layout"
CONVERTER = f"{HARNESS.name}.conversion"
#: And the one that lists what an environment has.
LISTER = f"{HARNESS.name}.installed"


@functools.cache
def harness_digest(*modules: str) -> str:
    """Of these modules, with all of the harness that they import; or with none, of the whole harness."""
    files = {file for module in modules for file in _imported_by(module)} or HARNESS.rglob("*.py")
    return digest({file.relative_to(HARNESS).as_posix(): file.read_text("utf-8") for file in files})


@functools.cache
def code_digest(*packages: str) -> str:
    """Returns a digest of the source of these packages of the orchestrator, and of the shared code that they use.

    It belongs in the key of whatever they work out for the cache, so that other code never takes it for its own.
    """
    files = [file for package in ("core", *packages) for file in (_PACKAGE / package).rglob("*.py")]
    sources = {file.relative_to(_PACKAGE).as_posix(): file.read_text("utf-8") for file in files}
    return digest(sources, harness_digest())


def _imported_by(module: str) -> set[Path]:
    """Its own file too. A module from outside the harness has none, since the lock stands for it."""
    found: set[Path] = set()
    waiting = [module]
    while waiting:
        package, *parts = (name := waiting.pop()).split(".")
        base = HARNESS.joinpath(*parts)
        file = base / "__init__.py" if base.is_dir() else base.with_suffix(".py")
        if package == HARNESS.name and file.is_file() and file not in found:
            found.add(file)
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.ImportFrom):
                    # Only a package's own file says `from . import`.
                    source = node.module or name
                    waiting += [source, *(f"{source}.{alias.name}" for alias in node.names)]
                elif isinstance(node, ast.Import):
                    waiting += [alias.name for alias in node.names]
    return found


def harness_path(cache: Cache) -> Path:
    """A folder for PYTHONPATH that holds the harness and none of the packages that are installed beside it."""
    skip = shutil.ignore_patterns("__pycache__")
    return cache.made("harness", harness_digest(), lambda to: shutil.copytree(HARNESS, to / HARNESS.name, ignore=skip))
