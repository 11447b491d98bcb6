from __future__ import annotations

from typing import Annotated

import typer

from lora_parity.cli.options import DEFAULT_SPEC, AsJson, Device, Gpus, Out, Refresh, Runtime, SpecPath, default_out
from lora_parity.cli.progress import Progress
from lora_parity.cli.show import show


def run(
    spec: SpecPath = DEFAULT_SPEC,
    out: Out = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 unless every cell agrees.")] = False,
    device: Device = None,
    gpus: Gpus = None,
    runtime: Runtime = None,
    refresh: Refresh = False,
    offline: Annotated[bool, typer.Option("--offline", help="Fetch nothing: use what `build` has made.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a spec's matrix and name the versions that break agreement.

    Example: lora-parity run matrix.yaml --out results
    """
    from lora_parity.jobs import run as job
    from lora_parity.spec.load import load_spec

    progress = Progress()
    out = out or default_out(spec)
    matrix = job.run(
        load_spec(spec, device=device, runtime=runtime), out, refresh=refresh, offline=offline, listener=progress
    )
    show(matrix, out, progress, as_json=as_json)
    if strict and matrix.fails:
        raise typer.Exit(1)
