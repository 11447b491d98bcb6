"""Sums up the files that an index lists for a package as one `Release` for each version."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

#: Matches the file name of a wheel that is pure Python or is built for Linux.
USABLE_WHEEL = re.compile(r"-(any\.whl|(many)?linux)")
#: Matches the `python-abi` tag of a wheel that is built for one CPython, such as cp311-cp311 or cp38-abi3.
CPYTHON_TAG = re.compile(r"cp3(?P<minor>\d+)-(?P<abi>\w+)")


@dataclass(frozen=True)
class Release:
    """What the index says about one version of a package. The cache stores these fields by name."""

    version: str
    #: When its first file was uploaded, where the index says so.
    uploaded: str | None
    yanked: bool
    requires_python: str
    #: The size of a Linux or pure wheel, for each `python-abi` tag that it has.
    wheels: dict[str, int]

    @property
    def date(self) -> datetime | None:
        return datetime.fromisoformat(self.uploaded) if self.uploaded else None

    def wheel_size(self, python: str) -> int | None:
        """Returns the bytes of its wheel for a Python such as 3.11, or None if it has no wheel for that."""
        for tag, size in self.wheels.items():
            if _tag_suits(tag, python):
                return size
        return None

    def suits(self, python: str) -> bool:
        """Returns whether it allows this Python and, unless it has no wheels at all, has one for it."""
        try:
            # Any patch release of that Python will do, so the latest conceivable one is tried.
            if not SpecifierSet(self.requires_python).contains(f"{python}.99"):
                return False
        except InvalidSpecifier:
            pass  # A requirement that can't be read rules nothing out.
        return not self.wheels or self.wheel_size(python) is not None


def _tag_suits(tag: str, python: str) -> bool:
    match = CPYTHON_TAG.fullmatch(tag)
    if not match:
        return True
    minor = int(python.split(".")[1])
    built_for = int(match["minor"])
    if match["abi"] == "abi3":
        return built_for <= minor
    return built_for == minor


def releases_of(files: list[DistributionPackage]) -> list[Release]:
    """Returns the releases that these files belong to, oldest first. Files with no valid version are left out."""
    files_by_version: dict[Version, list[DistributionPackage]] = defaultdict(list)
    for file in files:
        try:
            version = Version(file.version or "")
        except InvalidVersion:
            continue
        files_by_version[version].append(file)
    return [_release(version, files_by_version[version]) for version in sorted(files_by_version)]


def _release(version: Version, files: list[DistributionPackage]) -> Release:
    upload_times = [file.upload_time for file in files if file.upload_time]
    return Release(
        version=str(version),
        uploaded=min(upload_times).isoformat() if upload_times else None,
        yanked=all(file.is_yanked for file in files),
        requires_python=files[0].requires_python or "",
        wheels=_wheel_sizes(files),
    )


def _wheel_sizes(files: list[DistributionPackage]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    # The newest x86-64 wheel of each tag comes last, so its size is the one that stays.
    for file in sorted(files, key=lambda file: ("x86_64" in file.filename, file.filename)):
        if file.package_type == "wheel" and USABLE_WHEEL.search(file.filename):
            python_and_abi = file.filename.split("-")[-3:-1]
            sizes["-".join(python_and_abi)] = file.size or 0
    return sizes
