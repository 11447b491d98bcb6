from __future__ import annotations

from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.progress import Progress
from lora_parity.cli.show import show


def run(
    spec: options.SpecPath = options.DEFAULT_SPEC,
    out: options.Out = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 unless every cell agrees.")] = False,
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    jobs: options.Jobs = None,
    executor: options.Executor = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run one part of N; `report` merges them.")] = "1/1",
    cache_limit: options.CacheLimit = None,
    refresh: options.Refresh = False,
    offline: Annotated[bool, typer.Option("--offline", help="Fetch nothing: use what `build` has made.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Run a spec's matrix and name the versions that break agreement.

    Example: lora-parity run matrix.yaml --out results
    """
    from lora_parity.jobs import run as job
    from lora_parity.spec.load import load_spec

    progress, part = Progress(), options.shard_of(shard)
    out = out or options.default_out(spec, *[f"{part[0]}-of-{part[1]}"] * (part[1] > 1))
    loaded = load_spec(spec, device=device, runtime=runtime, jobs=jobs, executor=executor, cache_limit=cache_limit)
    matrix = job.run(loaded, out, shard=part, refresh=refresh, offline=offline, listener=progress)
    show(matrix, out, progress, as_json=as_json)
    if strict and matrix.fails:
        raise typer.Exit(1)
