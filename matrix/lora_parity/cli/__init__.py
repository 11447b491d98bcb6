"""The command line: the only place that prints or exits. Commands import their jobs late, to keep --help quick."""

from __future__ import annotations

import errno
import gc
import io
import os
import signal
import sys
from typing import Annotated

import typer

from lora_parity import __version__
from lora_parity.cli import (
    base_image,
    bisect,
    build,
    cache,
    doctor,
    explain,
    init,
    isolate,
    plan,
    report,
    repro,
    run,
    schema,
)
from lora_parity.errors import JobError, ParityError
from lora_parity.words import printable

FULL_DISK = "The disk is full. Free some, as `lora-parity cache prune --all` does; the same command then resumes."

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(init.init)
app.command()(plan.plan)
app.command()(build.build)
app.command()(run.run)
app.command()(bisect.bisect)
app.command()(isolate.isolate)
app.command()(report.report)
app.command()(explain.explain)
app.command()(repro.repro)
app.command()(doctor.doctor)
app.add_typer(cache.app, name="cache")
app.command()(schema.schema)
app.command("base-image")(base_image.base_image)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lora-parity {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Find out whether transformers, vLLM and SGLang agree on a LoRA adapter, and which version breaks it."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Records are many small lists without cycles, and the statistics are too small for a pool of threads.
    gc.set_threshold(100_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Like Ctrl-C, so that engines and containers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="lora-parity")
    except (ParityError, OSError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            print(FULL_DISK, file=sys.stderr)
        print(*map(printable, str(error).splitlines()), sep="\n", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, ParityError) else JobError.exit_code)
