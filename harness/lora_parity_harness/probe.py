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


def visible_rows(listing: str, visible: str | None) -> list[list[str]]:
    """The rows of nvidia-smi's CSV listing that CUDA_VISIBLE_DEVICES leaves."""
    rows = [[part.strip() for part in line.split(",")] for line in listing.splitlines() if line.count(",") == 4]
    if visible is None or visible.startswith("MIG-"):
        return rows
    wanted = dict.fromkeys(name.strip() for name in visible.split(",") if name.strip())
    return [row for name in wanted for row in rows if name == row[0] or row[1].startswith(name)]


def visible_gpus(listing: str, visible: str | None) -> list[dict[str, Any]]:
    return [
        {"name": name, "memory_mib": int(memory) if memory.isdigit() else 0, "driver": driver}
        for _, _, name, memory, driver in visible_rows(listing, visible)
    ]


def nvidia_smi(last: str = "driver_version") -> str:
    command = ["nvidia-smi", f"--query-gpu=index,uuid,name,memory.total,{last}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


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
        "gpus": visible_gpus(nvidia_smi(), os.environ.get("CUDA_VISIBLE_DEVICES")),
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(facts()), "utf-8")
