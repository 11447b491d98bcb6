"""The commands that check one adapter, and repair it."""

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, note, print_json, show


def check(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="Its folder, or its id on the hub.")],
    model: Annotated[
        str | None, typer.Option(help="A folder or hub id. Default: the one in the adapter's config.")
    ] = None,
    engine: Annotated[
        list[str] | None, typer.Option(help="Such as vllm==0.32.0. It can be given several times.")
    ] = None,
    python: Annotated[list[str] | None, typer.Option(metavar="PATH", help="An interpreter that has an engine.")] = None,
    image: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A Docker image that has an engine.")] = None,
    cases: Annotated[Path | None, typer.Option(metavar="FILE", help="Your prompts, in place of built-in ones.")] = None,
    out: options.Out = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only look at the files and the published tables.")] = False,
    strict: options.Strict = False,
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    miniature: options.Miniature = False,
    as_json: options.AsJson = False,
) -> None:
    """Find out whether your engine applies an adapter as peft does. It needs no spec.

    Example: lora-parity check ./adapter --python ~/serve/.venv/bin/python
    """
    from lora_parity import api
    from lora_parity.api import text

    if quick and strict:
        raise api.InputError("--quick measures nothing, so --strict could never pass. Give only one of them.")
    quick_result = api.check(adapter, model=model, quick=True, listener=Progress())
    if quick:
        show(quick_result, text.quick_text, as_json=as_json)
        return
    # What the files tell is shown at once, since measuring takes a while.
    for line in text.quick_text(quick_result, last=False).splitlines():
        if as_json:
            note(line)
        else:
            print(line, flush=True)
    out = out or options.default_out(Path("check"))
    matrix = api.check(
        adapter,
        model=model,
        engines=engine or (),
        pythons=python or (),
        images=image or (),
        cases=cases,
        out=out,
        device=device,
        runtime=runtime,
        miniature=miniature,
        listener=Progress(),
    )
    if as_json:
        print_json(matrix.to_json())
    else:
        print(f"\n{text.check_text(matrix, out)}")
    if strict and matrix.fails:
        raise typer.Exit(1)


def fix(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the repaired adapter.")],
    spec: options.SpecPath = options.DEFAULT_SPEC,
    adapter: Annotated[str | None, typer.Option(help="The one to repair, if the spec has several.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a merged checkpoint, and no adapter.")] = False,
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
    """Rewrite an adapter so that the spec's engines apply it rightly, and prove that they do.

    Example: lora-parity fix matrix.yaml --adapter router --out router-fixed
    """
    from lora_parity import api
    from lora_parity.api import text

    loaded = options.load_spec(context, spec)
    results = options.default_out(spec, "fix")
    repair = api.fix(loaded, out, adapter=adapter, merge=merge, results=results, refresh=refresh, listener=Progress())
    if repair["results"]:
        note(f"The proof's results are in {results}")
    show(repair, text.fix_text, as_json=as_json)
    if not repair["proved"]:
        raise typer.Exit(api.JobError.exit_code)
