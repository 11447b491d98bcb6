"""The commands that plan, build and run a spec's matrix."""

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, note, show, show_matrix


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

    loaded = options.load_spec(context, spec)
    planned = api.plan(loaded, refresh=refresh, listener=Progress())
    show(planned, text.plan_text, as_json=as_json)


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

    loaded = options.load_spec(context, spec)
    built = api.build(loaded, refresh=refresh, listener=Progress())
    show(built, text.build_text, as_json=as_json)
    statuses = [built_run["status"] for built_run in built["runs"]]
    reference_is_built = statuses[0] == "built"
    if not reference_is_built or "build_failed" in statuses or "not_run" in statuses:
        raise typer.Exit(api.JobError.exit_code)


def run(
    context: typer.Context,
    spec: options.SpecPath = options.DEFAULT_SPEC,
    out: options.Out = None,
    strict: options.Strict = False,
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

    shard_number, shard_count = options.parse_shard(shard)
    if out is None:
        suffix = f"{shard_number}-of-{shard_count}" if shard_count > 1 else None
        out = options.default_out(spec, suffix)

    def run_loaded(loaded: api.Spec) -> api.Matrix:
        return api.run(
            loaded, out, shard=(shard_number, shard_count), refresh=refresh, offline=offline, listener=Progress()
        )

    try:
        loaded = options.load_spec(context, spec)
        matrix = run_loaded(loaded)
    except api.HubError as error:
        if fallback is None:
            raise
        note(f"{error.repository} can't be fetched from the hub, so {fallback.name} is run in place of {spec.name}.")
        loaded = options.load_spec(context, fallback)
        matrix = run_loaded(loaded)
    show_matrix(matrix, out, as_json=as_json, servers=loaded.servers)
    if strict and matrix.fails:
        raise typer.Exit(1)


def watch(
    context: typer.Context,
    spec: options.SpecPath = options.DEFAULT_SPEC,
    out: Annotated[Path | None, typer.Option(metavar="SITE", help="The folder to keep up to date.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if something new has broken.")] = False,
    redact: options.Redact = False,
    keep: options.Keep = "records",
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    jobs: options.Jobs = None,
    executor: options.Executor = None,
    cache_limit: options.CacheLimit = None,
    miniature: options.Miniature = False,
    as_json: options.AsJson = False,
) -> None:
    """Measure the releases that a published table lacks, bisect what they broke, and publish it again, with a feed.

    Example: lora-parity watch matrix.yaml --out site
    """
    from lora_parity import api
    from lora_parity.api import text

    loaded = options.load_spec(context, spec)
    watched = api.watch(loaded, out or options.default_out(spec, "site"), redact=redact, keep=keep, listener=Progress())
    show(watched, text.watch_text, as_json=as_json)
    if strict and any(news["change"] == "broke" for news in watched["news"]):
        raise typer.Exit(1)
    if watched["not_run"]:
        raise typer.Exit(api.JobError.exit_code)
