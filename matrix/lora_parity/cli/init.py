from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli.options import AsJson, print_json


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")] = Path(),
    as_json: AsJson = False,
) -> None:
    """Write a starter spec, with its adapter and cases, that runs as it is.

    Example: lora-parity init parity
    """
    from lora_parity.jobs.starter import write_starter

    spec = write_starter(folder)
    if as_json:
        print_json({"spec": str(spec)})
    else:
        print(f"Wrote {spec} with its adapter and cases. Next: lora-parity run {shlex.quote(str(spec))}")
