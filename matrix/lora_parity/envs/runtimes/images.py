"""Makes one image: from a Dockerfile, by putting a folder on top of another image, or from Debian's packages."""

import hashlib
import json
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, NotFound

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes.base import append_to_log
from lora_parity.envs.runtimes.containers import DOCKER_ERRORS, LABEL, connect
from lora_parity.envs.runtimes.tar_stream import (
    TarMember,
    archive_chunks,
    archive_size,
    file_member,
    folder_member,
    streamed_member,
    tree_members,
)

#: The base image that is made here, for a machine that can't pull one, and what goes into it.
LOCAL_BASE = "lora-parity-base:local"
DEBIAN_SUITE = "bookworm"
DEBIAN_PACKAGES = "python3,python3-dev,python3-venv,g++,ca-certificates,libnuma1"
#: Docker's own storage drivers, which load an image whose lower layers are left out if they have them.
#: Its containerd store and Podman want every layer, and give other names here.
STACKING_DRIVERS = ("overlay2", "fuse-overlayfs", "btrfs", "zfs", "vfs")


def image_id(client: docker.DockerClient, name: str) -> str | None:
    """Returns the id of an image, or None if it is not on this machine."""
    try:
        return str(client.images.get(name).id)
    except NotFound:
        return None


def build_image(
    client: docker.DockerClient,
    dockerfile: Path,
    site: Path | None,
    parent: str,
    tag: str,
    log: Path,
    **build_arguments: str,
) -> None:
    """Builds a Dockerfile on the image `parent`, with no network. It can copy the folder `site`, if there is one."""
    # The SDK's types ask for a file, but it streams any iterable of bytes.
    context: Any = archive_chunks(_build_context(dockerfile, site))
    messages = client.api.build(
        fileobj=context,
        custom_context=True,
        tag=tag,
        buildargs={"PARENT": parent, **build_arguments},
        network_mode="none",
        rm=True,
        forcerm=True,
        decode=True,
        timeout=client.api.timeout,
    )
    _log_until_done(messages, log)


def _build_context(dockerfile: Path, site: Path | None) -> Iterator[TarMember]:
    yield file_member("Dockerfile", dockerfile)
    if site:
        yield from tree_members("site", site)


def can_stack(client: docker.DockerClient) -> bool:
    """Returns whether `stack_image` works with this Docker engine."""
    return client.info().get("Driver") in STACKING_DRIVERS


def stack_image(client: docker.DockerClient, site: Path, parent: str, tag: str, log: Path) -> None:
    """Makes the image that layer.Dockerfile would, by loading `site` as one more layer on `parent`.

    That is faster, since Docker's builder would copy each file once more, and may search all layers below.
    """
    parent_details = client.images.get(parent).attrs
    layer = [folder_member("opt"), folder_member("opt/env"), *tree_members("opt/env/site", site)]
    image = archive_chunks(_saved_image(layer, parent_details, tag))
    messages = client.api.load_image(image, quiet=True)  # type: ignore[no-untyped-call]
    _log_until_done(messages, log)


def _saved_image(layer: list[TarMember], parent_details: dict[str, Any], tag: str) -> Iterator[TarMember]:
    """Yields the files that `docker save` would write for the parent with one more layer, without the parent's layers.

    The layer comes first, because the config needs its digest, which is known only once it has been sent.
    """
    layer_hash = hashlib.sha256()

    def hashed_chunks() -> Iterator[bytes]:
        for chunk in archive_chunks(layer):
            layer_hash.update(chunk)
            yield chunk

    yield streamed_member("layer.tar", archive_size(layer), hashed_chunks())
    parent_layers = parent_details["RootFS"]["Layers"]
    layer_ids = [*parent_layers, f"sha256:{layer_hash.hexdigest()}"]
    config = {
        "architecture": parent_details["Architecture"],
        "os": parent_details["Os"],
        "created": datetime.now(timezone.utc).isoformat(),
        "config": parent_details["Config"],
        "rootfs": {"type": "layers", "diff_ids": layer_ids},
        "history": [{} for _ in layer_ids],
    }
    yield _document("config.json", config)
    layer_files = ["left-out" for _ in parent_layers]
    layer_files.append("layer.tar")
    yield _document("manifest.json", [{"Config": "config.json", "RepoTags": [tag], "Layers": layer_files}])


def _document(name: str, value: object) -> TarMember:
    """Returns a JSON file for an archive."""
    content = json.dumps(value).encode()
    return streamed_member(name, len(content), [content])


def _log_until_done(messages: Iterable[dict[str, Any]], log: Path) -> None:
    """Appends Docker's messages to the log as they come. Raises DockerException for one that tells of an error."""
    for message in messages:
        if "error" in message:
            raise DockerException(message["error"])
        if text := message.get("stream", "").strip():
            append_to_log(log, text)


def make_base_image(cache: Cache, listener: Listener, *, again: bool = False) -> str:
    """Makes a base image from Debian's packages, and returns its name. One that is here stays, unless `again`."""
    try:
        client = connect()
        if again or not image_id(client, LOCAL_BASE):
            _import_debian(client, cache, listener)
            if not image_id(client, LOCAL_BASE):
                raise JobError("Docker did not accept the base image. Check that its disk is not full.")
    except DOCKER_ERRORS as error:
        raise JobError(f"A base image needs a working Docker engine: {error}") from error
    return LOCAL_BASE


def _import_debian(client: docker.DockerClient, cache: Cache, listener: Listener) -> None:
    with cache.scratch() as folder, listener.step(f"making {LOCAL_BASE} from Debian {DEBIAN_SUITE}") as update:
        archive = str(folder / "base.tar")
        mmdebstrap = _find_mmdebstrap(folder)
        _run([mmdebstrap, "--variant=minbase", f"--include={DEBIAN_PACKAGES}", DEBIAN_SUITE, archive], folder)
        update("importing it")
        repository, tag = LOCAL_BASE.split(":")
        client.api.import_image(archive, repository, tag, changes=[f"LABEL {LABEL}=base"])


def _find_mmdebstrap(folder: Path) -> str:
    """Returns the installed mmdebstrap, or else a copy unpacked into `folder`, which leaves the system as it is."""
    if installed := shutil.which("mmdebstrap"):
        return installed
    if not shutil.which("apt-get"):
        raise JobError("Making a base image needs mmdebstrap. Install it, or name an image of yours as `base_image`.")
    (folder / "lists/partial").mkdir(parents=True)
    apt_get = ["apt-get", f"-oDir::State::Lists={folder / 'lists'}", f"-oDir::Cache={folder}"]
    # An unreachable third-party source makes this fail although Debian's lists arrived.
    subprocess.run([*apt_get, "update"], capture_output=True, check=False)
    _run([*apt_get, "download", "mmdebstrap"], folder)
    package_file = next(folder.glob("mmdebstrap*.deb"))
    _run(["dpkg", "-x", str(package_file), "tools"], folder)
    return str(folder / "tools/usr/bin/mmdebstrap")


def _run(command: list[str], cwd: Path) -> None:
    """Runs a command. If it fails, raises JobError with the end of what it said."""
    process = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if process.returncode:
        last_lines = "\n".join(process.stderr.splitlines()[-10:])
        raise JobError(f"{Path(command[0]).name} failed:\n{last_lines}")
