"""The commands that help to start a spec, and that look after this machine and its cache."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, print_json, show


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
    if as_json:
        print_json({"spec": spec})
    else:
        print(f"Wrote {spec} with its adapter and cases. Next: lora-parity run {shlex.quote(spec)}")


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
    diagnosis = api.doctor(loaded, pull=pull, listener=Progress())
    show(diagnosis, text.doctor_text, as_json=as_json)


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
    pruned = api.prune_cache(0 if every else limit)
    show(pruned, text.cache_text, as_json=as_json)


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
    if as_json:
        print_json({"image": name})
    else:
        print(f"{name} is ready. Specs that name no `base_image` use it.")
