from __future__ import annotations

from typing import Annotated, Any

import typer

from lora_parity.cli.options import AsJson, print_json
from lora_parity.errors import InputError
from lora_parity.sizes import gigabytes, parse_size
from lora_parity.words import counted

app = typer.Typer(rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def cache(context: typer.Context, as_json: AsJson = False) -> None:
    """List the stored environments and the disk that they take, or prune them.

    Example: lora-parity cache
    """
    if context.invoked_subcommand is None:
        from lora_parity.jobs.storage import listing

        _show(listing(), as_json=as_json)


@app.command()
def prune(
    limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the least recently used down to this.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Remove every environment that is not in use.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove environments: by default, those unused for 30 days. Records always stay.

    Example: lora-parity cache prune --limit 40GB
    """
    from lora_parity.jobs import storage

    if every and limit is not None:
        raise InputError("Give --limit or --all, not both.")
    try:
        most = 0 if every else None if limit is None else parse_size(limit)
    except ValueError as error:
        raise InputError(f"--limit: {error}") from error
    _show(storage.prune(most), as_json=as_json)


def _show(found: dict[str, Any], *, as_json: bool) -> None:
    from lora_parity.reports.table import grid

    if as_json:
        print_json(found)
        return
    if "removed" in found:
        print(f"Removed {counted(len(found['removed']), 'environment')}.")
    rows = [
        [
            ", ".join(" ".join(pair) for pair in entry["packages"].items()),
            entry["runtime"],
            entry["python"],
            "now" if entry["in_use"] else entry["used"][:16].replace("T", " "),
        ]
        for entry in found["environments"]
    ]
    print(grid(["environment", "runtime", "python", "last used (UTC)"], rows) if rows else "No environment is stored.")
    sizes = ", ".join(f"{name} {gigabytes(count)}" for name, count in found["bytes"].items())
    print(f"\n{found['path']}: {sizes}.")
