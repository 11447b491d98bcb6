from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.progress import Progress
from lora_parity.cli.show import show


def isolate(
    good: Annotated[Path, typer.Option(help="The packages that gave the right answers: pip freeze, uv.lock, ...")],
    bad: Annotated[Path, typer.Option(help="The packages that give other answers.")],
    spec: options.SpecPath = options.DEFAULT_SPEC,
    no_bisect: Annotated[bool, typer.Option("--no-bisect", help="Don't narrow the culprits to releases.")] = False,
    on: options.On = "answers",
    check: options.Checks = None,
    adapter: options.Adapter = None,
    out: options.Out = None,
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    jobs: options.Jobs = None,
    executor: options.Executor = None,
    cache_limit: options.CacheLimit = None,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the fewest changes between two environments that break agreement.

    Example: lora-parity isolate matrix.yaml --good old.txt --bad new.txt
    """
    from lora_parity.jobs import isolate as job
    from lora_parity.spec.load import load_spec

    progress = Progress()
    out = out or options.default_out(spec, "isolate")
    result = job.isolate(
        load_spec(
            spec,
            device=device,
            runtime=runtime,
            jobs=jobs,
            executor=executor,
            cache_limit=cache_limit,
            checks=check or (),
        ),
        out,
        good=good,
        bad=bad,
        narrow=not no_bisect,
        crash=options.is_crash(on),
        adapter=adapter,
        refresh=refresh,
        listener=progress,
    )
    show(result, out, progress, as_json=as_json)
