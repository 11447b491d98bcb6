"""Each session is one call of lora-parity or of a development tool. Arguments go after `--`."""

from __future__ import annotations

import hashlib
import sys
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
def plan(session: nox.Session) -> None:
    """Show what a spec would run and cost."""
    lora_parity(session, "plan", *with_spec(session)[1])


@nox.session
def build(session: nox.Session) -> None:
    """Fetch and make all that a spec needs, for `run --offline`."""
    lora_parity(session, "build", *with_spec(session)[1])


@nox.session
def explain(session: nox.Session) -> None:
    """Show the evidence for one cell: nox -s explain -- DIR CELL."""
    lora_parity(session, "explain", *session.posargs)


@nox.session
def publish(session: nox.Session) -> None:
    """Merge result folders into a web page and tables: nox -s publish [-- DIR... --out DIR]."""
    published = [] if session.posargs else [str(ROOT / "results" / name) for name in TABLES]
    lora_parity(session, "report", "--out", str(ROOT / "results/scratch/site"), *published, *session.posargs)


@nox.session
def tables(session: nox.Session) -> None:
    """Remake the tables in results/ on the CPU: nox -s tables [-- --runtime docker]."""
    for name in TABLES:
        spec, scratch = ROOT / f"matrix/specs/{name}.yaml", str(ROOT / "results/scratch" / name)
        lora_parity(session, "run", str(spec), "--device=cpu", "--runtime=venv", "--out", scratch, *session.posargs)
        formats = [f"--format={kind}" for kind in ("markdown", "table", "csv", "badge")]
        lora_parity(session, "report", scratch, "--out", str(ROOT / "results" / name), "--keep=locks", *formats)
    session.run("python", "scripts/swap_table.py")
    session.run("python", "scripts/repair_table.py")
    session.run("python", "scripts/architecture_table.py")
    session.run("python", "scripts/architecture_table.py", "--images")
    session.run("python", "scripts/known_faults.py")


@nox.session
def architectures(session: nox.Session) -> None:
    """Remake only results/architectures: nox -s architectures [-- --family qwen3.5 --release vllm==0.29.0].

    With --images, it remakes the rows that are judged on images.
    """
    install(session)
    session.run("python", "scripts/architecture_table.py", *session.posargs)
    session.run("python", "scripts/known_faults.py")


@nox.session
def repro(session: nox.Session) -> None:
    """Write a folder that reproduces one cell's fault: nox -s repro -- DIR CELL."""
    lora_parity(session, "repro", *session.posargs)


@nox.session
def doctor(session: nox.Session) -> None:
    """Show what this machine can run."""
    lora_parity(session, "doctor", *session.posargs)


@nox.session
def base_image(session: nox.Session) -> None:
    """Make a Docker base image where no registry can be reached."""
    lora_parity(session, "base-image", *session.posargs)


@nox.session(python="3.11")
def embedded_model(session: nox.Session) -> None:
    """Train the embedded model and its adapter anew: nox -s embedded_model [-- FOLDER]."""
    session.install("torch==2.1.2", "transformers==4.33.0", "peft==0.4.0", "accelerate==0.20.3", "tokenizers==0.13.3")
    session.install("safetensors==0.3.3", "huggingface-hub==0.17.3", "numpy<2", "setuptools<70")
    session.run("python", "scripts/embedded_model.py", *(session.posargs or ["matrix/specs/embedded"]))


@nox.session
def bench_verdicts(session: nox.Session) -> None:
    """Score verdicts and causes on injected faults and healthy pairs: nox -s bench_verdicts [-- --model M]."""
    install(session)
    session.run("python", "benchmarks/verdicts", *session.posargs)


@nox.session
def bench(session: nox.Session) -> None:
    """Time this tool beside plain Docker and plain nox: nox -s bench [-- --only venv]."""
    install(session, ".[dev]")
    session.install("nox")
    session.run("python", "benchmarks/speed", *session.posargs)


@nox.session
def bench_floor(session: nox.Session) -> None:
    """Time a matrix from empty caches, beside installing and running its engines by hand: [-- SPEC.yaml]."""
    install(session)
    session.run("python", "benchmarks/floor", *session.posargs)


@nox.session
def bench_check(session: nox.Session) -> None:
    """Time `check` beside a bare start: nox -s bench_check -- PYTHON, which has a vLLM that ignores alpha_pattern."""
    install(session)
    session.run("python", "benchmarks/check.py", *session.posargs)


@nox.session
def bench_interpreter(session: nox.Session) -> None:
    """Time the engines' GPU kernels in Triton's interpreter: nox -s bench_interpreter [-- MODEL]."""
    install(session)
    session.run("python", "benchmarks/interpreter.py", *session.posargs)


@nox.session
def bench_miniatures(session: nox.Session) -> None:
    """Hold the verdicts on a miniature of SmolLM2 against those on the real model."""
    install(session)
    session.run("python", "benchmarks/miniatures.py")


@nox.session
def bench_scaling(session: nox.Session) -> None:
    """Measure the orchestrator's own time and memory for ten times the cases, and ten times the cells."""
    install(session, ".[dev]")
    session.run("python", "benchmarks/scaling.py", *session.posargs)


@nox.session
def bench_report(session: nox.Session) -> None:
    """Time writing and opening a report of 10,000 cells."""
    install(session, ".[dev]")
    session.run("python", "benchmarks/report.py", *session.posargs)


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
