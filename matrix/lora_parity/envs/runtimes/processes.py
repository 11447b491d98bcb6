"""One program's life as a process on this machine."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.envs.runtimes.base import STARTED, Launch, Poll

#: The host's variables that a run sees: those that find compilers, drivers and GPUs.
PASSED_ON = ("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_VISIBLE_DEVICES", "CC", "CXX")
#: Not the empty text: vLLM takes that to mean that Ray will hand it a GPU later.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1"}

#: Puts a command into another, given its variables and its temporary folder.
Wrapper = Callable[[list[str], dict[str, str], str], list[str]]


@contextlib.contextmanager
def host_process(cache: Cache, python: Path, launch: Launch, wrapper: Wrapper | None = None) -> Iterator[Poll]:
    # Not under the cache: the engines put Unix sockets here, whose paths must be short.
    with (
        tempfile.TemporaryDirectory(prefix="lp-", ignore_cleanup_errors=True) as temporary,
        launch.log.open("ab") as log,
        cache.claim(STARTED) as claim,
    ):
        host = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
        host["PATH"] = f"{python.parent}{os.pathsep}" * python.is_absolute() + os.environ.get("PATH", os.defpath)
        own = {"TMPDIR": temporary} | launch.env | _gpu_variables(launch)
        command = [str(python), "-m", launch.module, *launch.arguments]
        process = subprocess.Popen(
            wrapper(command, own, temporary) if wrapper else command,
            env=host | own,
            cwd=temporary,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            claim.write_text(json.dumps({"session": process.pid, "folder": os.path.realpath(temporary)}))
            yield process.poll
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            claim.unlink()


def _gpu_variables(launch: Launch) -> dict[str, str]:
    if not launch.gpu:
        return NO_GPU
    # Only a MIG slice goes by UUID: older vLLM releases read numbers from it. This order makes them nvidia-smi's.
    names = (gpu.uuid if gpu.uuid.startswith("MIG-") else gpu.index for gpu in launch.gpus)
    chosen = {"CUDA_VISIBLE_DEVICES": ",".join(names), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return chosen if launch.gpus else {}
