"""The commands that take a spec."""

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, note, show, show_matrix


def plan(
    spec: options.SpecPath = options.DEFAULT_SPEC,
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    executor: options.Executor = None,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Show a spec's runs, locks, conflicts and cost, and build nothing.

    Example: lora-parity plan matrix.yaml
    """
    from lora_parity import api
    from lora_parity.api import text

    loaded = api.load_spec(spec, device=device, runtime=runtime, executor=executor)
    show(api.plan(loaded, refresh=refresh, listener=Progress()), text.plan_text, as_json=as_json)


def build(
    spec: options.SpecPath = options.DEFAULT_SPEC,
    device: options.Device = None,
    runtime: options.Runtime = None,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Fetch and make all that a spec needs, also without a GPU, so that `run --offline` works.

    Example: lora-parity build matrix.yaml --device cuda
    """
    from lora_parity import api
    from lora_parity.api import text

    found = api.build(api.load_spec(spec, device=device, runtime=runtime), refresh=refresh, listener=Progress())
    show(found, text.build_text, as_json=as_json)
    statuses = [run["status"] for run in found["runs"]]
    if statuses[0] != "built" or {"build_failed", "not_run"} & set(statuses):
        raise typer.Exit(api.JobError.exit_code)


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
    fallback: Annotated[
        Path | None,
        typer.Option(metavar="SPEC", help="The spec to run instead, if the hub doesn't give what SPEC names."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Run a spec's matrix and name the versions that break agreement.

    Example: lora-parity run matrix.yaml --out results
    """
    from lora_parity import api

    part = options.shard_of(shard)
    folder = out or options.default_out(spec, *[f"{part[0]}-of-{part[1]}"] * (part[1] > 1))

    def run_spec(path: Path) -> api.Matrix:
        loaded = api.load_spec(
            path, device=device, runtime=runtime, jobs=jobs, executor=executor, cache_limit=cache_limit
        )
        return api.run(loaded, folder, shard=part, refresh=refresh, offline=offline, listener=Progress())

    try:
        matrix = run_spec(spec)
    except api.HubError as error:
        if fallback is None:
            raise
        note(f"{error.repository} can't be fetched from the hub, so {fallback.name} is run in place of {spec.name}.")
        matrix = run_spec(fallback)
    show_matrix(matrix, folder, as_json=as_json)
    if strict and matrix.fails:
        raise typer.Exit(1)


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
    from lora_parity import api

    out = out or options.default_out(spec, "bisect")
    loaded = api.load_spec(
        spec, device=device, runtime=runtime, jobs=jobs, executor=executor, cache_limit=cache_limit, checks=check or ()
    )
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
    from lora_parity import api

    out = out or options.default_out(spec, "isolate")
    loaded = api.load_spec(
        spec, device=device, runtime=runtime, jobs=jobs, executor=executor, cache_limit=cache_limit, checks=check or ()
    )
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
