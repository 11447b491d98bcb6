"""The arguments that several commands take."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_SPEC = Path("matrix.yaml")


def _only_gpus(given: str | None) -> str | None:
    if given is not None:
        from lora_parity import api

        api.use_gpus(given)
    return given


SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec file.")]
ResultFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]
CellName = Annotated[str | None, typer.Argument(metavar="CELL", help="A cell's id, its start, or its label.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="Ask the index and the hub again, and resolve again.")]
Device = Annotated[str | None, typer.Option(help="auto, cpu or cuda, in place of the spec's.")]
Runtime = Annotated[str | None, typer.Option(help="auto, docker or venv, in place of the spec's.")]
Jobs = Annotated[str | None, typer.Option(metavar="N", help="The most runs at once. Default: as the machine allows.")]
Executor = Annotated[str | None, typer.Option(help="local, or ray for the cluster at RAY_ADDRESS.")]
CacheLimit = Annotated[str | None, typer.Option(metavar="SIZE", help="The disk for environments, such as 40GB.")]
Gpus = Annotated[
    str | None,
    typer.Option(help="The GPUs that may be used, such as 0,2: nvidia-smi's numbers or UUIDs.", callback=_only_gpus),
]
Miniature = Annotated[
    bool, typer.Option("--miniature", help="Run a small random model of the same architecture. It needs no weights.")
]
Out = Annotated[Path | None, typer.Option(help="The result folder. Default: one in lora-parity-results/.")]
On = Annotated[str, typer.Option(help="What to search for: answers that differ, or a crash.", metavar="answers|crash")]
Checks = Annotated[list[str] | None, typer.Option(help="Run this check alone. It can be given several times.")]
Adapter = Annotated[str | None, typer.Option(help="Use only this one of the spec's adapters.")]


def default_out(spec: Path, *job: str) -> Path:
    return Path("lora-parity-results", "-".join([spec.stem, *job]))


def shard_of(text: str) -> tuple[int, int]:
    from lora_parity import api

    if not (found := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)):
        raise api.InputError(f"--shard: `{text}` is not a shard. Give one like 2/4.")
    return int(found[1]), int(found[2])


def is_crash(on: str) -> bool:
    from lora_parity import api

    if on not in ("answers", "crash"):
        raise api.InputError(f"--on: `{on}` is not a symptom. Give `answers` or `crash`.")
    return on == "crash"


def overrides(context: typer.Context) -> dict[str, Any]:
    """The flags that take the place of a spec's keys."""
    given = {name: context.params.get(name) for name in ("device", "runtime", "jobs", "executor", "cache_limit")}
    return given | {"miniature": context.params.get("miniature") or None}
