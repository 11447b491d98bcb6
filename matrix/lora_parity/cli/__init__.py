"""The command line, which is the only part that prints or exits.

Each command is a function whose parameters are its flags and whose docstring is its help. It imports the API only when
it runs, which keeps `--help` quick.
"""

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
from lora_parity.cli import adapter_commands, matrix_commands, result_commands, search_commands, setup_commands
from lora_parity.cli.help import CommandsByJob, OptionsByJob
from lora_parity.cli.output import note, show_log

FULL_DISK = "The disk is full. Free some, as `lora-parity cache prune --all` does; the same command then resumes."

app = typer.Typer(cls=CommandsByJob, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    adapter_commands.check,
    adapter_commands.fix,
    matrix_commands.plan,
    matrix_commands.build,
    matrix_commands.run,
    matrix_commands.watch,
    search_commands.bisect,
    search_commands.isolate,
    result_commands.report,
    result_commands.explain,
    result_commands.repro,
    setup_commands.init,
    setup_commands.doctor,
    setup_commands.schema,
    setup_commands.base_image,
):
    app.command(cls=OptionsByJob)(command)

cache_app = typer.Typer(rich_markup_mode=None, callback=setup_commands.cache, invoke_without_command=True)
cache_app.command()(setup_commands.prune)
app.add_typer(cache_app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"lora-parity {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the log, on standard error.")] = False,
) -> None:
    """Find out whether a server answers with a LoRA adapter as its trainer did, and if not, why and since when.

    Example: lora-parity check ./adapter --serve @serve.sh
    """
    show_log(verbose=verbose)


def main() -> None:
    """Runs the command in `sys.argv`. An expected error ends it with a message and an exit code, not a traceback."""
    _set_up_process()
    try:
        app(prog_name="lora-parity")
    except Exception as error:
        from lora_parity import api

        if isinstance(error, api.ParityError):
            exit_code = error.exit_code
        elif isinstance(error, OSError):
            exit_code = api.JobError.exit_code
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                note(FULL_DISK)
        else:
            raise
        for line in str(error).splitlines():
            note(line)
        sys.exit(exit_code)


def _set_up_process() -> None:
    """Makes the settings that affect the whole process, which a program may make and a library may not."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Records are many small lists without cycles, so collecting garbage often, or at the end, only costs time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # The statistics are too small for a pool of threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # SIGTERM then acts like Ctrl-C, so that engines and containers are stopped on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
