"""What is in a venv, or in uv's store of unpacked wheels, going by each package's own list of files."""

from __future__ import annotations

import csv
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from packaging.utils import canonicalize_name


def package_of(info: Path) -> tuple[str, str]:
    """The name and version of a .dist-info folder."""
    name, _, version = info.stem.partition("-")
    return canonicalize_name(name), version


def damaged(site: Path, packages: Collection[str]) -> set[str]:
    """Those that lack a file, or have one of another size. A file that two of them bring may be either's."""
    owners: dict[str, dict[str, str]] = defaultdict(dict)
    found = set(packages)
    for info in site.glob("*.dist-info"):
        name = package_of(info)[0]
        try:
            with (info / "RECORD").open(encoding="utf-8", newline="") as listing:
                for path, _, size in filter(None, csv.reader(listing)):
                    owners[path][name] = size
        except (OSError, ValueError, csv.Error):
            continue
        if name in owners.get(f"{info.name}/RECORD", ()):
            found.discard(name)
    for path, sizes in owners.items():
        try:
            whole = not {"", str(os.stat(f"{site}/{path}").st_size)}.isdisjoint(sizes.values())
        except OSError:
            whole = path.endswith(".pyc")
        if not whole:
            found.update(sizes)
    return found & set(packages)
