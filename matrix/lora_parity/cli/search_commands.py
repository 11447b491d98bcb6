"""The commands that search for the release, commit or package that breaks agreement."""

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, show_matrix


def bisect(
    context: typer.Context,
    package: Annotated[str, typer.Option(metavar="NAME", help="The package whose history is searched.")],
    good: Annotated[
        str, typer.Option(metavar="VERSION", help="A release with the right answers. It may be the newer one.")
    ],
    bad: Annotated[str, typer.Option(metavar="VERSION", help="A release with other answers.")],
    spec: options.SpecPath = options.DEFAULT_SPEC,
    every: Annotated[bool, typer.Option("--all", help="Look for every boundary, not only the first.")] = False,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Like --all, but try every release.")] = False,
    on: options.On = "answers",
    check: options.Checks = None,
    adapter: options.Adapter = None,
    repo: Annotated[
        str | None, typer.Option(metavar="URL", help="A git URL or folder. --good and --bad are then revisions.")
    ] = None,
    wheel_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="With --repo: a wheel, or a page of wheels, for each {commit}."),
    ] = None,
    out: options.Out = None,
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    jobs: options.Jobs = None,
    executor: options.Executor = None,
    cache_limit: options.CacheLimit = None,
    miniature: options.Miniature = False,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the release or commit of a package at which the answers change.

    Example: lora-parity bisect matrix.yaml --package transformers --good 4.33.0 --bad 4.40.1
    """
    from lora_parity import api

    out = out or options.default_out(spec, "bisect")
    loaded = options.load_spec(context, spec, checks=check or ())
    result = api.bisect(
        loaded,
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
        listener=Progress(),
    )
    show_matrix(result, out, as_json=as_json)


def isolate(
    context: typer.Context,
    good: Annotated[
        Path,
        typer.Option(metavar="FILE", help="What gave the right answers: pip freeze, uv.lock, a Python or an image."),
    ],
    bad: Annotated[Path, typer.Option(metavar="FILE", help="The packages that give other answers.")],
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
    miniature: options.Miniature = False,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the fewest changes between two environments that break agreement.

    Example: lora-parity isolate matrix.yaml --good old.txt --bad new.txt
    """
    from lora_parity import api

    out = out or options.default_out(spec, "isolate")
    loaded = options.load_spec(context, spec, checks=check or ())
    result = api.isolate(
        loaded,
        out,
        good=good,
        bad=bad,
        narrow=not no_bisect,
        crash=options.is_crash(on),
        adapter=adapter,
        refresh=refresh,
        listener=Progress(),
    )
    show_matrix(result, out, as_json=as_json)
