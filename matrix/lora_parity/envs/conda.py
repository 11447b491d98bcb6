"""Lists, solves and installs conda-forge's packages with rattler, so that users need neither conda nor micromamba.

rattler takes a while to import, so each function imports it when it is called.
"""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import InputError, JobError
from lora_parity.envs.locked_programs import CondaBuild
from lora_parity.envs.releases import Release

if TYPE_CHECKING:
    import rattler

CHANNEL = "conda-forge"
#: conda's own variable for the address of a mirror, under which the channel has its name.
MIRROR_VARIABLE = "CONDA_CHANNEL_ALIAS"
#: The cache's folder in which each package is unpacked once. Every installation is hard links into it.
PACKAGE_CACHE = "conda"
#: conda-forge's builds of a server begin with the name of their device.
CPU_BUILDS = "cpu"
CUDA_BUILDS = "cuda"
_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


class ChannelError(JobError):
    """conda-forge doesn't answer, or a package of it can't be fetched or unpacked."""


class NoCondaSolution(Exception):
    """No build of the release can be installed on the platform. The message is the solver's."""


def channel_key() -> str:
    """Returns a key that changes with the place that the channel's packages come from."""
    return digest(CHANNEL, os.environ.get(MIRROR_VARIABLE, ""))


def releases(cache: Cache, package: str) -> list[Release]:
    """Returns the package's releases that have a CPU build for this machine, oldest first. Raises ChannelError."""
    import rattler
    from rattler.exceptions import GatewayError

    try:
        query = _gateway(cache).query([_channel()], [rattler.Subdir.current()], [package], recursive=False)
        records_by_subdir = asyncio.run(query)
    except GatewayError as error:
        raise _no_answer(package, error) from error

    versions = set()
    for records in records_by_subdir:
        for record in records:
            if str(record.build).startswith(CPU_BUILDS):
                versions.add(_release_number(str(record.version)))
    return [Release(str(version), None, False, "", {}) for version in sorted(filter(None, versions))]


def _release_number(text: str) -> Version | None:
    """Returns a conda version as a spec would pin it, or None if a spec can't."""
    try:
        return Version(text)
    except InvalidVersion:
        return None


def solve(cache: Cache, package: str, version: str, platform: str | None, cuda: str | None) -> list[CondaBuild]:
    """Returns the release's build for this CUDA, or without one for the CPU, and all that it needs.

    `platform` is in uv's spelling, or None for the host's own. Raises NoCondaSolution or ChannelError.
    """
    import rattler
    from rattler.exceptions import GatewayError, SolverError

    device = CUDA_BUILDS if cuda else CPU_BUILDS
    subdir, system = _system(platform, cuda)
    solving = rattler.solve(
        [_channel()],
        [f"{package} =={version} {device}*"],
        gateway=_gateway(cache),
        platforms=[subdir, "noarch"],
        virtual_packages=system,
    )
    try:
        records = asyncio.run(solving)
    except SolverError as error:
        raise NoCondaSolution(str(error)) from error
    except GatewayError as error:
        raise _no_answer(package, error) from error
    return sorted((_build_of(record) for record in records), key=lambda build: build.name)


def _system(platform: str | None, cuda: str | None) -> tuple[rattler.Subdir, list[rattler.GenericVirtualPackage]]:
    """Returns the channel's folder for a platform, and the virtual packages that tell the solver what it has."""
    import rattler

    if platform is None:
        return rattler.Subdir.current(), [package.into_generic() for package in rattler.VirtualPackage.detect()]
    arch, _, glibc = platform.partition("-manylinux_")
    versions = {"__unix": "0", "__linux": "0", "__glibc": glibc.replace("_", ".")}
    if cuda:
        versions["__cuda"] = cuda
    system = []
    for name, version in versions.items():
        build = rattler.BuildString("0")
        system.append(rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build))
    return rattler.Subdir(_SUBDIRS[arch]), system


def _build_of(record: rattler.RepoDataRecord) -> CondaBuild:
    if not record.sha256:
        raise ChannelError(f"{CHANNEL} gives no hash for {record.file_name}, so it can't be locked.")
    return CondaBuild(
        name=record.name.normalized,
        version=str(record.version),
        build=str(record.build),
        subdir=record.subdir,
        file_name=record.file_name,
        sha256=record.sha256.hex(),
        size=record.size or 0,
    )


def unpacked_folder(cache: Cache, build: CondaBuild) -> Path:
    """Returns the folder in which the package cache keeps a build."""
    return cache.root / PACKAGE_CACHE / build.folder_name


def install(cache: Cache, builds: Sequence[CondaBuild], draft: Path, final: Path) -> None:
    """Installs the builds into `draft`, which is to be renamed to `final`. Raises ChannelError.

    Each download is held against its hash, and no package's scripts are run.
    """
    import rattler
    from rattler.exceptions import InstallerError

    installing = rattler.install(
        [_record_of(build) for build in builds],
        draft,
        cache_dir=cache.root / PACKAGE_CACHE,
        execute_link_scripts=False,
        show_progress=False,
        client=rattler.Client.default_client(),
        alternative_target_prefix=final,
    )
    try:
        asyncio.run(installing)
    except (InstallerError, OSError) as error:
        raise ChannelError(_without_addresses(error)) from error


def _record_of(build: CondaBuild) -> rattler.RepoDataRecord:
    """Returns a build as rattler takes it. A lock holds no address, so any mirror can serve it."""
    import rattler

    package = rattler.PackageRecord(
        build.name,
        build.version,
        rattler.BuildString(build.build),
        build_number=0,
        subdir=build.subdir,
        sha256=bytes.fromhex(build.sha256),
        size=build.size or None,
    )
    channel_url = _channel().base_url.rstrip("/")
    url = f"{channel_url}/{build.subdir}/{build.file_name}"
    return rattler.RepoDataRecord(package, build.file_name, url, channel_url)


def _channel() -> rattler.Channel:
    import rattler

    mirror = os.environ.get(MIRROR_VARIABLE)
    if not mirror:
        return rattler.Channel(CHANNEL)
    if not re.match(r"(https?|file)://\S+$", mirror):
        raise InputError(f"{MIRROR_VARIABLE} must be an address that starts with https://, http:// or file://.")
    return rattler.Channel(CHANNEL, rattler.ChannelConfig(mirror.rstrip("/") + "/"))


def _gateway(cache: Cache) -> rattler.Gateway:
    import rattler

    return rattler.Gateway(cache.root / "conda-index", client=rattler.Client.default_client())


def _no_answer(package: str, error: Exception) -> ChannelError:
    return ChannelError(
        f"{CHANNEL} did not answer for {package} ({_without_addresses(error)}). Check the network, name a mirror in "
        f"{MIRROR_VARIABLE}, or give your own programs with `environment: {{programs: PATH}}`."
    )


def _without_addresses(error: Exception) -> str:
    """Returns an error's text on one line. An address may hold a password or a token, so only its last part stays."""
    text = re.sub(r"\w+://\S*/", "", str(error))
    return " ".join(text.split())
