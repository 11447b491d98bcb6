"""Makes a base image from Debian's packages, for machines that reach no image registry."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.errors import JobError
from lora_parity.events import Listener
from lora_parity.runtimes.containers import DOCKER_ERRORS, LABEL, connect
from lora_parity.runtimes.docker import LOCAL_BASE
from lora_parity.runtimes.images import image_id

SUITE = "bookworm"
PACKAGES = "python3,python3-dev,python3-venv,g++,ca-certificates,libnuma1"


def make_base_image(cache: Cache, listener: Listener, *, again: bool = False) -> str:
    try:
        client = connect()
        if again or not image_id(client, LOCAL_BASE):
            with cache.scratch() as folder, listener.step(f"making {LOCAL_BASE} from Debian {SUITE}") as update:
                archive = folder / "base.tar"
                _call([_mmdebstrap(folder), "--variant=minbase", f"--include={PACKAGES}", SUITE, str(archive)], folder)
                update("importing it")
                repository, tag = LOCAL_BASE.split(":")
                client.api.import_image(str(archive), repository, tag, changes=[f"LABEL {LABEL}=base"])
            if not image_id(client, LOCAL_BASE):
                raise JobError("Docker did not accept the base image. Check that its disk is not full.")
    except DOCKER_ERRORS as error:
        raise JobError(f"A base image needs a working Docker engine: {error}") from error
    return LOCAL_BASE


def _mmdebstrap(folder: Path) -> str:
    """The installed one; or else a copy unpacked into `folder`, which leaves the system as it is."""
    if installed := shutil.which("mmdebstrap"):
        return installed
    if not shutil.which("apt-get"):
        raise JobError("Making a base image needs mmdebstrap. Install it, or name an image of yours as `base_image`.")
    (folder / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", f"-oDir::State::Lists={folder / 'lists'}", f"-oDir::Cache={folder}"]
    # An unreachable third-party source makes this fail although Debian's lists arrived.
    subprocess.run([*apt, "update"], capture_output=True, check=False)
    _call([*apt, "download", "mmdebstrap"], folder)
    _call(["dpkg", "-x", str(next(folder.glob("mmdebstrap*.deb"))), "tools"], folder)
    return str(folder / "tools/usr/bin/mmdebstrap")


def _call(command: list[str], cwd: Path) -> None:
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise JobError(f"{Path(command[0]).name} failed:\n" + "\n".join(done.stderr.splitlines()[-10:]))
