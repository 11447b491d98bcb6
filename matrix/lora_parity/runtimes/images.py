"""Makes one image: from a Dockerfile and a folder, or by putting the folder on top of another image."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException, NotFound

from lora_parity.runtimes.archives import Member, archive, file, folder, size_of, streamed, tree
from lora_parity.runtimes.base import append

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
    context: Any = archive(itertools.chain([file("Dockerfile", dockerfile)], tree("site", site) if site else ()))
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
    content, digest = [folder("opt"), folder("opt/env"), *tree("opt/env/site", site)], hashlib.sha256()

    def hashed() -> Iterator[bytes]:
        for chunk in archive(content):
            digest.update(chunk)
            yield chunk

    def members() -> Iterator[Member]:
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


def _document(name: str, value: Any) -> Member:
    text = json.dumps(value).encode()
    return streamed(name, len(text), [text])


def _follow(messages: Iterable[dict[str, Any]], log: Path) -> None:
    for message in messages:
        if "error" in message:
            raise DockerException(message["error"])
        if text := message.get("stream", "").strip():
            append(log, text)
