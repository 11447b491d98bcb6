"""Each session is one call of lora-parity or of a development tool. Arguments go after `--`."""

from __future__ import annotations

import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2024.3.2"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "tests"]

ROOT = Path(__file__).resolve().parent
DEFAULT_SPEC = "matrix/specs/default.yaml"
EMBEDDED_SPEC = "matrix/specs/embedded.yaml"
BISECT_SPEC = "matrix/specs/beam-search.yaml"
BISECT_ENDS = ["--package", "transformers", "--good", "4.33.0", "--bad", "4.40.1"]
TABLES = ("lora-features", "transformers-releases", "swaps")
BENCHMARKS = ("speed", "floor", "check", "scaling", "report", "verdicts", "miniatures", "interpreter")
#: A file's tests stay in one process, so that the fixtures they share are made once.
IN_PARALLEL = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")


def install(session: nox.Session, target: str = ".") -> None:
    """Installs the project, unless this session's venv has it as pyproject.toml now describes it."""
    stamp = Path(session.virtualenv.location, "installed")
    wanted = hashlib.sha256(f"{ROOT}{target}".encode() + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if not stamp.exists() or stamp.read_text() != wanted:
        session.install("-e", target, env={"UV_COMPILE_BYTECODE": "1"})
        stamp.write_text(wanted)


def lora_parity(session: nox.Session, *arguments: str) -> None:
    install(session)
    # Paths in the arguments are relative to where nox was called.
    with session.chdir(session.invoked_from):
        session.run("lora-parity", *arguments, stderr=sys.stderr)


def with_spec(session: nox.Session, ready: str = DEFAULT_SPEC) -> tuple[Path, list[str]]:
    """The spec among the arguments, or the ready one; and the arguments with it."""
    given = [argument for argument in session.posargs if argument.endswith((".yaml", ".yml"))]
    default = [] if given else [str(ROOT / ready)]
    return Path((given or default)[0]), [*default, *session.posargs]


@nox.session
def matrix(session: nox.Session) -> None:
    """Run a spec's matrix: nox -s matrix [-- SPEC.yaml --runtime docker --strict]."""
    spec, arguments = with_spec(session)
    if spec == ROOT / DEFAULT_SPEC:
        arguments = ["--fallback", str(ROOT / EMBEDDED_SPEC), *arguments]
    # The last --out counts, so the caller's own takes the place of this one.
    lora_parity(session, "run", "--out", str(ROOT / "results/scratch" / spec.stem), *arguments)


@nox.session
def bisect(session: nox.Session) -> None:
    """Find the release that changes the answers: nox -s bisect [-- SPEC.yaml --package P --good V --bad V]."""
    spec, arguments = with_spec(session, BISECT_SPEC)
    ends = BISECT_ENDS if spec == ROOT / BISECT_SPEC else []
    lora_parity(session, "bisect", "--out", str(ROOT / "results/scratch" / f"{spec.stem}-bisect"), *ends, *arguments)


@nox.session
def isolate(session: nox.Session) -> None:
    """Find the culprit between two environments: nox -s isolate [-- SPEC.yaml --good FILE --bad FILE]."""
    spec, arguments = with_spec(session, BISECT_SPEC)
    lists = [
        f"--{end}={ROOT}/matrix/specs/vllm-6800/{end}.txt" for end in ("good", "bad") if spec == ROOT / BISECT_SPEC
    ]
    lora_parity(session, "isolate", "--out", str(ROOT / "results/scratch" / f"{spec.stem}-isolate"), *lists, *arguments)


@nox.session
def cli(session: nox.Session) -> None:
    """Run any other command of lora-parity, without installing it: nox -s cli -- explain DIR CELL."""
    lora_parity(session, *(session.posargs or ["--help"]))


@nox.session
def publish(session: nox.Session) -> None:
    """Merge result folders into a web page and tables: nox -s publish [-- DIR... --out DIR]."""
    published = [] if session.posargs else [str(ROOT / "results" / name) for name in TABLES]
    lora_parity(session, "report", "--out", str(ROOT / "results/scratch/site"), *published, *session.posargs)


@nox.session
def tables(session: nox.Session) -> None:
    """Remake the tables in results/ on the CPU: nox -s tables [-- --runtime docker].

    With `-- architectures [--images] [--family qwen3.5] [--release vllm==0.29.0]`, it remakes only that one.
    """
    if session.posargs[:1] == ["architectures"]:
        install(session)
        session.run("python", "scripts/architecture_table.py", *session.posargs[1:])
        session.run("python", "scripts/known_faults.py")
        return
    for name in TABLES:
        spec, scratch = ROOT / f"matrix/specs/{name}.yaml", str(ROOT / "results/scratch" / name)
        lora_parity(session, "run", str(spec), "--device=cpu", "--runtime=venv", "--out", scratch, *session.posargs)
        formats = [f"--format={kind}" for kind in ("markdown", "table", "csv", "badge")]
        lora_parity(session, "report", scratch, "--out", str(ROOT / "results" / name), "--keep=locks", *formats)
    session.run("python", "scripts/swap_table.py")
    session.run("python", "scripts/repair_table.py")
    session.run("python", "scripts/architecture_table.py")
    session.run("python", "scripts/known_faults.py")


@nox.session
def bench(session: nox.Session) -> None:
    """Run a benchmark: nox -s bench -- NAME [ARGUMENTS]. Without a name, it times this tool beside Docker and nox."""
    name, *arguments = session.posargs or ["speed"]
    if name.startswith("-"):
        name, arguments = "speed", session.posargs
    if name not in BENCHMARKS:
        session.error(f"There is no benchmark `{name}`. They are: {', '.join(BENCHMARKS)}.")
    install(session, ".[dev]")
    session.install("nox")
    folder = ROOT / "benchmarks" / name
    session.run("python", str(folder if folder.is_dir() else folder.with_suffix(".py")), *arguments)


@nox.session
def docs(session: nox.Session) -> None:
    """Write docs/reference from the code, and build the manual into results/scratch/manual. A broken link fails it."""
    install(session, ".[docs]")
    session.run("python", "scripts/reference_pages.py")
    manual = ROOT / "results/scratch/manual"
    # The manual links to files all over the repository, and MkDocs writes no site inside its own source.
    with tempfile.TemporaryDirectory() as site:
        session.run("mkdocs", "build", "--strict", "--config-file=docs/mkdocs.yml", f"--site-dir={site}")
        shutil.rmtree(manual, ignore_errors=True)
        shutil.copytree(site, manual)
    session.log(f"The manual starts at {manual / 'index.html'}")


@nox.session
def contracts(session: nox.Session) -> None:
    """Check the harness's calls against the source of real vLLM and SGLang releases."""
    install(session)
    session.run("python", "contracts", *session.posargs)


@nox.session
def gpu_check(session: nox.Session) -> None:
    """Validate the GPU path on this machine, against known answers: nox -s gpu_check [-- --runtime docker]."""
    install(session)
    session.run("python", "benchmarks/gpu_check.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code; and on the source, mypy and the rules for imports."""
    install(session, ".[dev]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")


@nox.session
def tests(session: nox.Session) -> None:
    """Run every test that needs no network, real engine, Docker or browser: nox -s tests [-- PATH]."""
    install(session, ".[dev]")
    session.run("pytest", *IN_PARALLEL, *session.posargs)


@nox.session
def integration(session: nox.Session) -> None:
    """Run the tests that need Docker, Chromium or actionlint, then the real engines: nox -s integration [-- PATH]."""
    install(session, ".[dev]")
    if not session.posargs:
        # These share one Docker engine and its images, so they run in one process.
        session.run("pytest", "tests/containers", "tests/published")
    side_by_side = ("--numprocesses=2", "--dist=loadgroup")
    session.run("pytest", "-v", "--durations=25", *(session.posargs or [*side_by_side, "tests/integration"]))
