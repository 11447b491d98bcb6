"""Builds one image from a Dockerfile and a folder."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, NotFound

from lora_parity.runtimes.base import append


def image_id(client: docker.DockerClient, name: str) -> str | None:
    try:
        return str(client.images.get(name).id)
    except NotFound:
        return None


def build_image(
    client: docker.DockerClient, dockerfile: Path, site: Path | None, parent: str, tag: str, log: Path, **more: str
) -> None:
    context: Any = _context(dockerfile, site)
    for message in client.api.build(
        fileobj=context,
        custom_context=True,
        tag=tag,
        buildargs={"PARENT": parent, **more},
        network_mode="none",
        rm=True,
        forcerm=True,
        decode=True,
        timeout=client.api.timeout,
    ):
        if "error" in message:
            raise DockerException(message["error"])
        if text := message.get("stream", "").strip():
            append(log, text)


def _context(dockerfile: Path, site: Path | None) -> Iterator[bytes]:
    """A tar archive, made as it is sent: the SDK's own would first write all 5 GB to a temporary file."""
    yield from _member("Dockerfile", dockerfile)
    for folder, _, files in os.walk(site) if site else ():
        for path in (Path(folder, name) for name in files):
            yield from _member(f"site/{os.path.relpath(path, site)}", path)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _member(name: str, path: Path) -> Iterator[bytes]:
    stat = path.stat()
    header = tarfile.TarInfo(name)
    header.size, header.mtime = stat.st_size, int(stat.st_mtime)
    header.mode = 0o755 if stat.st_mode & 0o100 else 0o644
    yield header.tobuf()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            yield block
    # An empty chunk would end the request.
    if padding := -stat.st_size % tarfile.BLOCKSIZE:
        yield bytes(padding)
