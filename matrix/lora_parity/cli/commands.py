"""Each command, as its flags and one call of the API."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, note, print_json, show, show_matrix


def plan(
    context: typer.Context,
    spec: options.SpecPath = options.DEFAULT_SPEC,
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    executor: options.Executor = None,
    miniature: options.Miniature = False,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Show a spec's runs, locks, conflicts and cost, and build nothing.

    Example: lora-parity plan matrix.yaml
    """
    from lora_parity import api
    from lora_parity.api import text

    loaded = api.load_spec(spec, **options.overrides(context))
    show(api.plan(loaded, refresh=refresh, listener=Progress()), text.plan_text, as_json=as_json)


def build(
    context: typer.Context,
    spec: options.SpecPath = options.DEFAULT_SPEC,
    device: options.Device = None,
    runtime: options.Runtime = None,
    miniature: options.Miniature = False,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Fetch and make all that a spec needs, also without a GPU, so that `run --offline` works.

    Example: lora-parity build matrix.yaml --device cuda
    """
    from lora_parity import api
    from lora_parity.api import text

    found = api.build(api.load_spec(spec, **options.overrides(context)), refresh=refresh, listener=Progress())
    show(found, text.build_text, as_json=as_json)
    statuses = [run["status"] for run in found["runs"]]
    if statuses[0] != "built" or {"build_failed", "not_run"} & set(statuses):
        raise typer.Exit(api.JobError.exit_code)


def run(
    context: typer.Context,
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
    miniature: options.Miniature = False,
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

    def run_spec(path: Path) -> tuple[api.Matrix, list[str]]:
        loaded = api.load_spec(path, **options.overrides(context))
        return api.run(
            loaded, folder, shard=part, refresh=refresh, offline=offline, listener=Progress()
        ), loaded.servers

    try:
        matrix, servers = run_spec(spec)
    except api.HubError as error:
        if fallback is None:
            raise
        note(f"{error.repository} can't be fetched from the hub, so {fallback.name} is run in place of {spec.name}.")
        matrix, servers = run_spec(fallback)
    show_matrix(matrix, folder, as_json=as_json, servers=servers)
    if strict and matrix.fails:
        raise typer.Exit(1)


def bisect(
    context: typer.Context,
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
    miniature: options.Miniature = False,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the release or commit of a package at which the answers change.

    Example: lora-parity bisect matrix.yaml --package transformers --good 4.33.0 --bad 4.40.1
    """
    from lora_parity import api

    out = out or options.default_out(spec, "bisect")
    loaded = api.load_spec(spec, checks=check or (), **options.overrides(context))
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
    good: Annotated[Path, typer.Option(help="What gave the right answers: pip freeze, uv.lock, a Python, an image")],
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
    miniature: options.Miniature = False,
    refresh: options.Refresh = False,
    as_json: options.AsJson = False,
) -> None:
    """Find the fewest changes between two environments that break agreement.

    Example: lora-parity isolate matrix.yaml --good old.txt --bad new.txt
    """
    from lora_parity import api

    out = out or options.default_out(spec, "isolate")
    loaded = api.load_spec(spec, checks=check or (), **options.overrides(context))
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


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Result folders, or their matrix.json.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("lora-parity-results/report"),
    against: Annotated[
        Path | None, typer.Option(metavar="OLD", help="Earlier results: list what broke and was fixed since.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 unless every cell agrees; with --against, on a new failure.")
    ] = False,
    redact: Annotated[bool, typer.Option("--redact", help="Leave out prompts, outputs and token ids.")] = False,
    keep: Annotated[
        str,
        typer.Option(metavar="records|logs|locks", help="The evidence to copy: all, all but records, or only locks."),
    ] = "records",
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", help="Only html, markdown, table, csv, junit, badge or constraints. Repeatable."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Merge results, also from other machines, and write a web page, tables, a badge and constraints files.

    Example: lora-parity report results-a100 results-h100 --against last-week --out site
    """
    from lora_parity import api

    written = api.report(folders, out, against=against, redact=redact, keep=keep, formats=formats, listener=Progress())
    for folder in written:
        note(f"Wrote {folder}")
    show_matrix(next(iter(written.values())), out, as_json=as_json, measured=False)
    if strict and any(matrix.fails or matrix.incomplete for matrix in written.values()):
        raise typer.Exit(1)


def explain(folder: options.ResultFolder, cell: options.CellName = None, as_json: options.AsJson = False) -> None:
    """Show the evidence for one cell: its ladder, worst cases, packages and warnings.

    Example: lora-parity explain results vllm-0.31.0-alpha
    """
    from lora_parity import api
    from lora_parity.api import text

    show(api.explain(folder, cell), text.explanation_text, as_json=as_json)


def repro(
    folder: options.ResultFolder,
    cell: options.CellName = None,
    out: Annotated[Path | None, typer.Option(help="A new folder to write. Default: repro-CELL.")] = None,
    adapter: Annotated[
        Path | None, typer.Option(help="The adapter's folder, if the run was on another machine.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a folder that shows one cell's fault without this tool, with the text of a bug report.

    Example: lora-parity repro results vllm-0.31.0-alpha --out repro
    """
    from lora_parity import api
    from lora_parity.api import text

    show(api.repro(folder, cell, out=out, adapter=adapter, listener=Progress()), text.repro_text, as_json=as_json)


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write it.")] = Path(),
    embedded: Annotated[
        bool, typer.Option("--embedded", help="Use the small model that comes with the tool, and no hub.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write a starter spec, with its adapter and cases, that runs as it is.

    Example: lora-parity init parity
    """
    from lora_parity import api

    spec = str(api.init(folder, embedded=embedded))
    words = f"Wrote {spec} with its adapter and cases. Next: lora-parity run {shlex.quote(spec)}"
    show({"spec": spec}, lambda _: words, as_json=as_json)


def doctor(
    spec: Annotated[
        Path | None, typer.Argument(metavar="[SPEC]", help="Also say which of its runs can be made.")
    ] = None,
    pull: Annotated[bool, typer.Option("--pull", help="Pull Docker's base image if it is not here.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Show what this machine can run.

    Example: lora-parity doctor matrix.yaml
    """
    from lora_parity import api
    from lora_parity.api import text

    loaded = api.load_spec(spec) if spec else None
    show(api.doctor(loaded, pull=pull, listener=Progress()), text.doctor_text, as_json=as_json)


def cache(context: typer.Context, as_json: options.AsJson = False) -> None:
    """List the stored environments and the disk that they take, or prune them.

    Example: lora-parity cache
    """
    from lora_parity import api
    from lora_parity.api import text

    if context.invoked_subcommand is None:
        show(api.list_cache(), text.cache_text, as_json=as_json)


def prune(
    limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least recently used down to this.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Remove every environment that is not in use.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Remove environments: by default, those unused for 30 days. Records always stay.

    Example: lora-parity cache prune --limit 40GB
    """
    from lora_parity import api
    from lora_parity.api import text

    if every and limit is not None:
        raise api.InputError("Give --limit or --all, not both.")
    show(api.prune_cache(0 if every else limit), text.cache_text, as_json=as_json)


def schema() -> None:
    """Print the JSON Schema of a spec, for editors.

    Example: lora-parity schema > spec.schema.json
    """
    from lora_parity import api

    print_json(api.json_schema())


def base_image(
    again: Annotated[bool, typer.Option("--again", help="Make it anew even if it exists.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Make a Docker base image from Debian's packages, where no registry can be reached.

    Example: lora-parity base-image
    """
    from lora_parity import api

    name = api.base_image(again=again, listener=Progress())
    show({"image": name}, lambda _: f"{name} is ready. Specs that name no `base_image` use it.", as_json=as_json)
