from __future__ import annotations

from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.progress import Progress
from lora_parity.cli.show import show


def bisect(
    package: Annotated[str, typer.Option(help="The package whose history is searched.")],
    good: Annotated[str, typer.Option(help="A release with the right answers. It may be the newer one.")],
    bad: Annotated[str, typer.Option(help="A release with other answers.")],
    spec: options.SpecPath = options.DEFAULT_SPEC,
    every: Annotated[bool, typer.Option("--all", help="Look for every boundary, not only the first.")] = False,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Like --all, but try every release.")] = False,
    on: options.On = "answers",
    check: options.Checks = None,
    adapter: options.Adapter = None,
    repo: Annotated[str | None, typer.Option(help="A git URL or folder. --good and --bad are then revisions.")] = None,
    wheel_url: Annotated[
        str | None,
        typer.Option(help="With --repo: a wheel, or a page of wheels, for each {commit}, in place of building it."),
    ] = None,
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
    """Find the release or commit of a package at which the answers change.

    Example: lora-parity bisect matrix.yaml --package transformers --good 4.33.0 --bad 4.40.1
    """
    from lora_parity.jobs import bisect as job
    from lora_parity.spec.load import load_spec

    progress = Progress()
    out = out or options.default_out(spec, "bisect")
    result = job.bisect(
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
        package=package,
        good=good,
        bad=bad,
        every=every,
        exhaustive=exhaustive,
        crash=options.is_crash(on),
        adapter=adapter,
        repo=repo,
        wheel_url=wheel_url,
        refresh=refresh,
        listener=progress,
    )
    show(result, out, progress, as_json=as_json)
