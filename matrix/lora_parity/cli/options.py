"""The arguments that several commands take."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_SPEC = Path("matrix.yaml")

SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]
Refresh = Annotated[bool, typer.Option("--refresh", help="Ask the index and the hub again, and resolve again.")]
Device = Annotated[str | None, typer.Option(help="auto, cpu or cuda, in place of the spec's.")]
Runtime = Annotated[str | None, typer.Option(help="auto, docker or venv, in place of the spec's.")]


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=1))


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"
