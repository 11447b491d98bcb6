"""Writes what a machine or a container looks like from inside: python -m lora_parity_harness.probe OUTPUT"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

MIG_SLICE = re.compile(r"MIG (\S*?(\d+)gb\S*)\s+Device\s+(\d+): \(UUID: (MIG-[^)]+)\)")
#: A slice has a little less than its profile's name says.
MIB_IN_SLICE_GB = 950


def visible_rows(listing: str, visible: str | None) -> list[list[str]]:
    """The rows of nvidia-smi's CSV listing that CUDA_VISIBLE_DEVICES leaves."""
    rows = [[part.strip() for part in line.split(",")] for line in listing.splitlines() if line.count(",") == 4]
    if visible is None:
        return rows
    wanted = dict.fromkeys(name.strip() for name in visible.split(",") if name.strip())
    return [row for name in wanted for row in rows if row[0] in (name, f"{name}:0") or row[1].startswith(name)]


def visible_gpus(listing: str, visible: str | None, capabilities: str = "") -> list[dict[str, Any]]:
    """`capabilities` is a listing with those in its last column."""
    known = {row[1]: {"capability": row[4]} for row in visible_rows(capabilities, None) if row[4][:1].isdigit()}
    return [
        {"name": name, "memory_mib": int(memory) if memory.isdigit() else 0, "driver": driver, **known.get(uuid, {})}
        for _, uuid, name, memory, driver in visible_rows(listing, visible)
    ]


def _asked(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def nvidia_smi(last: str = "driver_version") -> str:
    """A GPU that MIG divides gives way to its slices, which only `-L` lists. Their numbers are like 0:1."""
    listing = _asked(f"--query-gpu=index,uuid,name,memory.total,{last}", "--format=csv,noheader,nounits")
    parts = re.split(r"^GPU (\d+):", _asked("-L") if listing else "", flags=re.MULTILINE)
    slices = {index: MIG_SLICE.findall(text) for index, text in zip(parts[1::2], parts[2::2])}
    rows = []
    for row in visible_rows(listing, None):
        # What other slices have in use takes nothing from one.
        shared = "0" if last == "memory.used" else row[4]
        rows += [
            [f"{row[0]}:{number}", uuid, f"{row[2]} MIG {profile}", str(int(size) * MIB_IN_SLICE_GB), shared]
            for profile, size, number, uuid in slices.get(row[0], ())
        ] or [row]
    return "".join(", ".join(row) + "\n" for row in rows)


def facts() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    processor = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"^model name\s*: (.*)", processor, re.MULTILINE)
    library, version = platform.libc_ver()
    return {
        "system": platform.system(),
        "arch": platform.machine(),
        "glibc": version if library == "glibc" else None,
        "python": "{}.{}".format(*sys.version_info),
        "cpu": name[1] if name else platform.processor(),
        "cpu_features": sorted(set(re.findall(r"\b(avx2|avx512f|avx512_bf16|amx_tile)\b", processor))),
        "compiler": shutil.which(os.environ.get("CXX", "g++")) is not None,
        "gpus": visible_gpus(nvidia_smi(), os.environ.get("CUDA_VISIBLE_DEVICES"), nvidia_smi("compute_cap")),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(facts()), "utf-8")
