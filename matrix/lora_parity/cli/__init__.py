"""The command line: the only place that prints or exits. Commands import the API late, to keep --help quick."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
from typing import Annotated

import typer

from lora_parity import __version__
from lora_parity.cli import adapter_commands, commands
from lora_parity.cli.output import note, show_log

FULL_DISK = "The disk is full. Free some, as `lora-parity cache prune --all` does; the same command then resumes."

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(adapter_commands.check)
app.command()(adapter_commands.fix)
for name in "init plan build run bisect isolate report explain repro doctor schema base_image".split():  # noqa: SIM905
    app.command()(getattr(commands, name))
cache = typer.Typer(rich_markup_mode=None, callback=commands.cache, invoke_without_command=True)
cache.command()(commands.prune)
app.add_typer(cache, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lora-parity {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the log, on standard error.")] = False,
) -> None:
    """Find out whether transformers, vLLM and SGLang agree on a LoRA adapter, and which version breaks it."""
    show_log(verbose=verbose)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Records are many small lists without cycles, and the statistics are too small for a pool of threads.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Like Ctrl-C, so that engines and containers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="lora-parity")
    except Exception as error:
        from lora_parity import api

        if not isinstance(error, api.ParityError | OSError):
            raise
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        for line in [FULL_DISK] * full + str(error).splitlines():
            note(line)
        sys.exit(getattr(error, "exit_code", api.JobError.exit_code))
