"""The commands that check one adapter, and repair it."""

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, note, print_json, show

TrainedOnOption = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help="For QLoRA, how the trainer quantised the model: nf4, fp4 or int8."),
]


def check(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="Its folder, or its id on the hub.")],
    model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="The model that it was trained on. Default: the one in the adapter's config."
        ),
    ] = None,
    trained_on: TrainedOnOption = None,
    serve: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Your server's command, or @ and the file with it, or a Modelfile."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(metavar="URL", help="A server that is running, such as http://localhost:8000/v1.")
    ] = None,
    served_as: Annotated[str | None, typer.Option(metavar="NAME", help="The `model` that your requests give.")] = None,
    api_key_variable: Annotated[
        str | None, typer.Option(metavar="NAME", help="The environment variable that holds the key for --url.")
    ] = None,
    template_options: Annotated[
        str | None, typer.Option(metavar="JSON", help="The chat_template_kwargs that the trainer used.")
    ] = None,
    send_template_options: Annotated[
        bool, typer.Option("--send-template-options", help="Your requests carry the chat_template_kwargs.")
    ] = False,
    swap: Annotated[
        bool, typer.Option("--swap", help="Also replace a copy of the adapter while the server runs, even with --url.")
    ] = False,
    engine: Annotated[
        list[str] | None,
        typer.Option(metavar="ENGINE", help="Such as vllm==0.32.0 or ollama. It can be given several times."),
    ] = None,
    python: Annotated[list[str] | None, typer.Option(metavar="PATH", help="An interpreter that has an engine.")] = None,
    image: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A Docker image that has an engine.")] = None,
    programs: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Your llama-server or ollama, or its folder.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Your GGUF file or merged checkpoint, or the folder with those.")
    ] = None,
    quantization: Annotated[
        list[str] | None, typer.Option(metavar="TYPES", help="The types of GGUF to compare, as in f16,q8_0,q4_k_m.")
    ] = None,
    cases: Annotated[Path | None, typer.Option(metavar="FILE", help="Your prompts, in place of built-in ones.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="[PART=]NAME", help="The column of --cases with the prompt, or a part.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Makes each prompt of a row's columns, as in 'Q: {question}'.")
    ] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="That of --cases, such as cp1252.")] = None,
    out: options.Out = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only look at the files, the command and the tables.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 unless every server agrees; with --quick, on a finding.")
    ] = False,
    device: options.Device = None,
    gpus: options.Gpus = None,
    runtime: options.Runtime = None,
    miniature: options.Miniature = False,
    as_json: options.AsJson = False,
) -> None:
    """Find out whether your server will answer as your trainer did. It needs no spec.

    Example: lora-parity check ./adapter --serve @serve.sh --python ~/serve/.venv
    """
    from lora_parity import api
    from lora_parity.api import text

    if quick and gpus:
        raise api.InputError("--gpus would have no effect, since --quick measures nothing.")
    if not quick:
        out = out or options.default_out(Path("check"))
    result = api.check(
        adapter,
        quick=quick,
        model=model,
        trained_on=trained_on,
        serve=serve,
        url=url,
        served_as=served_as,
        api_key_variable=api_key_variable,
        template_options=options.parse_mapping("--template-options", template_options),
        send_template_options=send_template_options,
        swap=swap,
        engines=engine or (),
        pythons=python or (),
        images=image or (),
        programs=programs or (),
        export=export,
        quantizations=quantization or (),
        cases=cases,
        columns=column or (),
        template=template,
        encoding=encoding,
        out=out,
        device=device,
        runtime=runtime,
        miniature=miniature,
        listener=Progress(),
    )
    if isinstance(result, api.Matrix):
        assert out
        if as_json:
            print_json(result.to_json())
        else:
            print(text.check_text(result, out))
        fails = result.fails
    else:
        show(result, text.quick_text, as_json=as_json)
        fails = result.has_finding
    if strict and fails:
        raise typer.Exit(1)


def fix(
    context: typer.Context,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the repaired adapter.")],
    spec: options.SpecPath = options.DEFAULT_SPEC,
    adapter: Annotated[
        str | None, typer.Option(metavar="NAME", help="The one to repair, if the spec has several.")
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Write a merged checkpoint, and no adapter.")] = False,
    trained_on: TrainedOnOption = None,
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
    repair = api.fix(
        loaded,
        out,
        adapter=adapter,
        merge=merge,
        trained_on=trained_on,
        results=results,
        refresh=refresh,
        listener=Progress(),
    )
    if repair["results"]:
        note(f"The proof's results are in {results}")
    show(repair, text.fix_text, as_json=as_json)
    if not repair["proved"]:
        raise typer.Exit(api.JobError.exit_code)
