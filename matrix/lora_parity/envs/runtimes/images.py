"""Makes one image: from a Dockerfile, by putting a folder on top of another image, or from Debian's packages."""

import hashlib
import itertools
import json
import os
import shutil
import subprocess
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, NotFound

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes.base import append
from lora_parity.envs.runtimes.containers import DOCKER_ERRORS, LABEL, connect

LOCAL_BASE = "lora-parity-base:local"

END = bytes(2 * tarfile.BLOCKSIZE)
#: Each chunk of a request has its cost, and most files are small.
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class TarMember:
    """All belong to root, and anyone may read them. The content can be read once."""

    header: bytes
    size: int = 0
    content: Iterable[bytes] = ()

    @property
    def padding(self) -> int:
        return -self.size % tarfile.BLOCKSIZE


def streamed(name: str, size: int, content: Iterable[bytes], *, mode: int = 0o644, mtime: int = 0) -> TarMember:
    header = tarfile.TarInfo(name)
    header.size, header.mode, header.mtime = size, mode, mtime
    return TarMember(header.tobuf(), size, content)


def file_member(name: str, path: Path) -> TarMember:
    def blocks() -> Iterator[bytes]:
        with path.open("rb") as stream:
            while block := stream.read(CHUNK_BYTES):
                yield block

    stat = path.stat()
    return streamed(
        name, stat.st_size, blocks(), mode=0o755 if stat.st_mode & 0o100 else 0o644, mtime=int(stat.st_mtime)
    )


def folder_member(name: str) -> TarMember:
    header = tarfile.TarInfo(name)
    header.type, header.mode = tarfile.DIRTYPE, 0o755
    return TarMember(header.tobuf())


def tree(name: str, root: Path) -> Iterator[TarMember]:
    for parent, _, files in os.walk(root):
        inside = name + parent.removeprefix(str(root))
        yield folder_member(inside)
        yield from (file_member(f"{inside}/{own}", Path(parent, own)) for own in files)


def size_of(members: Iterable[TarMember]) -> int:
    return sum(len(member.header) + member.size + member.padding for member in members) + len(END)


def archive(members: Iterable[TarMember]) -> Iterator[bytes]:
    """Made as it is sent: Docker's SDK would first write all 5 GB to a file. No chunk is empty."""
    chunk = bytearray()
    for member in members:
        chunk += member.header
        for block in member.content:
            chunk += block
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        chunk += bytes(member.padding)
    yield bytes(chunk + END)


#: Docker's own storage drivers, which load an image whose lower layers are left out if they have them.
#: Its containerd store and Podman want every layer, and give other names here.
STACKING_DRIVERS = ("overlay2", "fuse-overlayfs", "btrfs", "zfs", "vfs")


def image_id(client: docker.DockerClient, name: str) -> str | None:
    try:
        return str(client.images.get(name).id)
    except NotFound:
        return None


def build_image(
    client: docker.DockerClient, dockerfile: Path, site: Path | None, parent: str, tag: str, log: Path, **more: str
) -> None:
    context: Any = archive(itertools.chain([file_member("Dockerfile", dockerfile)], tree("site", site) if site else ()))
    messages = client.api.build(
        fileobj=context,
        custom_context=True,
        tag=tag,
        buildargs={"PARENT": parent, **more},
        network_mode="none",
        rm=True,
        forcerm=True,
        decode=True,
        timeout=client.api.timeout,
    )
    _follow(messages, log)


def can_stack(client: docker.DockerClient) -> bool:
    return client.info().get("Driver") in STACKING_DRIVERS


def stack_image(client: docker.DockerClient, site: Path, parent: str, tag: str, log: Path) -> None:
    """The image of layer.Dockerfile. The builder would copy each file once more, and may search all layers below."""
    below = client.images.get(parent).attrs
    content, digest = [folder_member("opt"), folder_member("opt/env"), *tree("opt/env/site", site)], hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in archive(content):
            digest.update(chunk)
            yield chunk

    def members() -> Iterator[TarMember]:
        yield streamed("layer.tar", size_of(content), hashed())
        layers = [*below["RootFS"]["Layers"], f"sha256:{digest.hexdigest()}"]
        config = {
            "architecture": below["Architecture"],
            "os": below["Os"],
            "created": datetime.now(timezone.utc).isoformat(),
            "config": below["Config"],
            "rootfs": {"type": "layers", "diff_ids": layers},
            "history": [{}] * len(layers),
        }
        yield _document("config.json", config)
        files = ["left-out"] * (len(layers) - 1) + ["layer.tar"]
        yield _document("manifest.json", [{"Config": "config.json", "RepoTags": [tag], "Layers": files}])

    _follow(client.api.load_image(archive(members()), quiet=True), log)  # type: ignore[no-untyped-call]


def _document(name: str, value: Any) -> TarMember:
    text = json.dumps(value).encode()
    return streamed(name, len(text), [text])


def _follow(messages: Iterable[dict[str, Any]], log: Path) -> None:
    for message in messages:
        if "error" in message:
            raise DockerException(message["error"])
        if text := message.get("stream", "").strip():
            append(log, text)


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
