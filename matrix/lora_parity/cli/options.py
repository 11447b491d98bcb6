"""Declares the arguments that several commands take, and turns their text into what the API takes."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from lora_parity import api

DEFAULT_SPEC = Path("matrix.yaml")


def _use_gpus(gpus: str | None) -> str | None:
    """Limits this process to the GPUs of `--gpus` as soon as that is parsed, so no command has to pass them on."""
    if gpus is not None:
        from lora_parity import api

        api.use_gpus(gpus)
    return gpus


SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec file.")]
ResultFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]
CellName = Annotated[str | None, typer.Argument(metavar="CELL", help="A cell's id, its start, or its label.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="Resolve every lock again, and use no kept list of releases.")]
Strict = Annotated[bool, typer.Option("--strict", help="Exit with 1 unless every cell agrees.")]
Device = Annotated[str | None, typer.Option(metavar="DEVICE", help="auto, cpu or cuda, in place of the spec's.")]
Runtime = Annotated[str | None, typer.Option(metavar="RUNTIME", help="auto, docker or venv, in place of the spec's.")]
Jobs = Annotated[str | None, typer.Option(metavar="N", help="The most runs at once. Default: as the machine allows.")]
Executor = Annotated[str | None, typer.Option(metavar="EXECUTOR", help="local, or ray for the cluster at RAY_ADDRESS.")]
CacheLimit = Annotated[str | None, typer.Option(metavar="SIZE", help="The disk for environments, such as 40GB.")]
Gpus = Annotated[
    str | None,
    typer.Option(metavar="GPUS", help="The GPUs that may be used, such as 0,2, or their UUIDs.", callback=_use_gpus),
]
Miniature = Annotated[
    bool, typer.Option("--miniature", help="Run a small random model of the same architecture. It needs no weights.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The result folder. Default: one in lora-parity-results/.")
]
Redact = Annotated[bool, typer.Option("--redact", help="Leave out prompts, outputs and token ids.")]
Keep = Annotated[
    str, typer.Option(metavar="records|logs|locks", help="The evidence to copy: all, all but records, or only locks.")
]
On = Annotated[str, typer.Option(help="What to search for: answers that differ, or a crash.", metavar="answers|crash")]
Checks = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Run this check alone. It can be given several times.")
]
Adapter = Annotated[str | None, typer.Option(metavar="NAME", help="Use only this one of the spec's adapters.")]


def load_spec(context: typer.Context, path: Path, *, checks: Sequence[str] = ()) -> "api.Spec":
    """Loads a spec, with the command's flags in place of the spec's keys of the same names.

    The flags are read from the context, so a command only has to declare those that it takes.
    """
    from lora_parity import api

    flags = context.params
    return api.load_spec(
        path,
        checks=checks,
        device=flags.get("device"),
        runtime=flags.get("runtime"),
        jobs=flags.get("jobs"),
        executor=flags.get("executor"),
        cache_limit=flags.get("cache_limit"),
        # Without the flag, the spec's own value counts.
        miniature=flags.get("miniature") or None,
    )


def default_out(spec: Path, suffix: str | None = None) -> Path:
    """Returns the result folder for a command without `--out`. It is named after the spec."""
    name = f"{spec.stem}-{suffix}" if suffix else spec.stem
    return Path("lora-parity-results", name)


def parse_shard(text: str) -> tuple[int, int]:
    """Returns the two numbers of a `--shard` like 2/4."""
    from lora_parity import api

    match = re.fullmatch(r"(?P<number>\d{1,9})/(?P<count>\d{1,9})", text)
    if not match:
        raise api.InputError(f"--shard: `{text}` is not a shard. Give one like 2/4.")
    return int(match["number"]), int(match["count"])


def parse_mapping(flag: str, text: str | None) -> dict[str, object]:
    """Returns the JSON object that a flag was given, or an empty one if it was not given."""
    from lora_parity import api

    try:
        mapping = json.loads("{}" if text is None else text)
    except ValueError:
        mapping = None
    if not isinstance(mapping, dict):
        raise api.InputError(f"""{flag} takes a JSON object, such as '{{"enable_thinking": false}}'.""")
    return mapping


def is_crash(symptom: str) -> bool:
    """Returns whether `--on` asks for a search for a crash, and not for answers that differ."""
    from lora_parity import api

    if symptom not in ("answers", "crash"):
        raise api.InputError(f"--on: `{symptom}` is not a symptom. Give `answers` or `crash`.")
    return symptom == "crash"
