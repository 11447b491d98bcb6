"""Runs one of the harness's programs as a process on this machine, and ends it with all that it started."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.files import remove
from lora_parity.envs.programs.installing import PROGRAMS_VARIABLE
from lora_parity.envs.runtimes.base import STARTED, Launch, Poll

#: The host's variables that a run sees: those that find compilers, drivers and GPUs.
PASSED_ON = ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CC", "CXX")
#: Hides every GPU. The empty text would not do: vLLM takes that to mean that Ray will hand it a GPU later.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1"}
#: How the name of a program's temporary folder starts.
TEMPORARY_PREFIX = "lp-"

#: Takes a command, its variables and its temporary folder, and returns another command that runs it.
Wrapper = Callable[[list[str], dict[str, str], str], list[str]]


@contextlib.contextmanager
def host_process(cache: Cache, python: Path, launch: Launch, wrapper: Wrapper | None = None) -> Iterator[Poll]:
    """Runs the program with this interpreter, in a session and a temporary folder of its own, until the block ends."""
    with (
        # This is not under the cache, because the engines put Unix sockets here, whose paths must be short.
        tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, ignore_cleanup_errors=True) as temporary_folder,
        launch.log.open("ab") as log,
        cache.claim(STARTED) as claim,
    ):
        run_variables = {"TMPDIR": temporary_folder} | launch.env | _gpu_variables(launch)
        command = [str(python), "-m", launch.module, *launch.arguments]
        if wrapper:
            command = wrapper(command, run_variables, temporary_folder)
        process = subprocess.Popen(
            command,
            env=_host_variables(python, launch) | run_variables,
            cwd=temporary_folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            claim.write_text(json.dumps({"session": process.pid, "folder": os.path.realpath(temporary_folder)}))
            yield process.poll
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            claim.unlink()


def _host_variables(python: Path, launch: Launch) -> dict[str, str]:
    """Returns the variables that a run takes from the host. Its programs and interpreter come first on its PATH."""
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    search_path = os.environ.get("PATH", os.defpath)
    if python.is_absolute():
        search_path = f"{python.parent}{os.pathsep}{search_path}"
    if programs := launch.env.get(PROGRAMS_VARIABLE):
        search_path = f"{programs}{os.pathsep}{search_path}"
    variables["PATH"] = search_path
    return variables


def _gpu_variables(launch: Launch) -> dict[str, str]:
    """Returns the variables that show the program only the GPUs which it may use."""
    if not launch.gpu:
        return NO_GPU
    if not launch.gpus:
        return {}
    # Only a MIG slice goes by its UUID, since older vLLM releases read numbers from this variable.
    names = [gpu.uuid if gpu.uuid.startswith("MIG-") else gpu.index for gpu in launch.gpus]
    # In this order, CUDA's numbers are those of nvidia-smi.
    return {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def end_session(session_id: int, temporary_folder: Path) -> None:
    """Kills what is left of a program that `host_process` had started, and removes its temporary folder.

    Process ids are used again, so the session counts only if one of its processes works in that folder.
    """
    import psutil

    members = []
    is_ours = False
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == session_id:
                members.append(process)
                if Path(process.cwd()) == temporary_folder:
                    is_ours = True
    if is_ours:
        for process in members:
            with contextlib.suppress(psutil.Error):
                process.kill()
    if temporary_folder.name.startswith(TEMPORARY_PREFIX):
        remove(temporary_folder)
