"""Writes what a machine or a container looks like from inside to a JSON file:

    python -m lora_parity_harness.probe OUTPUT

It imports nothing of its package, so that it can also be run by its path.

A *listing* is CSV text in nvidia-smi's form, with a row for each GPU. Its columns are the index, the UUID, the name,
the memory in MiB, and one more value that the caller chooses.
"""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import TypedDict

LISTING_COLUMNS = 5
#: Finds a slice of a GPU in the output of `nvidia-smi -L`, with its profile, its gigabytes, its number and its UUID.
MIG_SLICE = re.compile(r"MIG (\S*?(\d+)gb\S*)\s+Device\s+(\d+): \(UUID: (MIG-[^)]+)\)")
#: A slice has a little less memory than its profile's name says.
MIB_IN_SLICE_GB = 950


class _RequiredGpuKeys(TypedDict):
    """Holds the keys that every `ProbedGpu` has."""

    name: str
    #: It is 0 where nvidia-smi gives no number.
    memory_mib: int
    driver: str


class ProbedGpu(_RequiredGpuKeys, total=False):
    """Describes a GPU, or a MIG slice of one."""

    #: The compute capability, such as 8.0, if nvidia-smi tells it.
    capability: str


class ProbedMachine(TypedDict):
    """Describes a machine or a container. It is what this program writes."""

    system: str
    arch: str
    #: The version of glibc, or None with another C library.
    glibc: str | None
    python: str
    cpu: str
    #: Which of the instruction sets that matter to the engines the processor has.
    cpu_features: list[str]
    #: Whether there is a C++ compiler.
    compiler: bool
    gpus: list[ProbedGpu]


def _rows_of(listing: str) -> list[list[str]]:
    rows = []
    for line in listing.splitlines():
        values = line.split(",")
        if len(values) == LISTING_COLUMNS:
            rows.append([value.strip() for value in values])
    return rows


def _is_meant_by(device: str, row: list[str]) -> bool:
    """Tells whether an entry of CUDA_VISIBLE_DEVICES means this row. A divided GPU's index means its first slice."""
    index, uuid = row[:2]
    return index in (device, f"{device}:0") or uuid.startswith(device)


def visible_rows(listing: str, visible: str | None) -> list[list[str]]:
    """Returns the rows of a listing that `visible`, a value of CUDA_VISIBLE_DEVICES, leaves, in that value's order."""
    rows = _rows_of(listing)
    if visible is None:
        return rows
    devices = [device.strip() for device in visible.split(",")]
    chosen_rows = []
    for device in dict.fromkeys(devices):
        if device:
            chosen_rows += [row for row in rows if _is_meant_by(device, row)]
    return chosen_rows


def visible_gpus(listing: str, visible: str | None, capabilities: str = "") -> list[ProbedGpu]:
    """Returns the GPUs that `visible`, a value of CUDA_VISIBLE_DEVICES, leaves.

    `listing` has the driver's version in its last column, and the listing `capabilities` the compute capability.
    """
    capability_by_uuid = {}
    for _, uuid, _, _, capability in _rows_of(capabilities):
        if capability[:1].isdigit():
            capability_by_uuid[uuid] = capability

    gpus = []
    for _, uuid, name, memory, driver in visible_rows(listing, visible):
        memory_mib = int(memory) if memory.isdigit() else 0
        gpu: ProbedGpu = {"name": name, "memory_mib": memory_mib, "driver": driver}
        if uuid in capability_by_uuid:
            gpu["capability"] = capability_by_uuid[uuid]
        gpus.append(gpu)
    return gpus


def _run_nvidia_smi(*arguments: str) -> str:
    """Returns what nvidia-smi prints, or no text if it is missing or fails."""
    try:
        process = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return ""
    return process.stdout


def _slices_by_gpu() -> dict[str, list[tuple[str, str, str, str]]]:
    """Returns the groups of MIG_SLICE for each slice, by the index of its GPU. Only `nvidia-smi -L` lists slices."""
    parts = re.split(r"^GPU (\d+):", _run_nvidia_smi("-L"), flags=re.MULTILINE)
    indexes = parts[1::2]
    descriptions = parts[2::2]
    return {index: MIG_SLICE.findall(description) for index, description in zip(indexes, descriptions)}


def nvidia_smi(last: str = "driver_version") -> str:
    """Returns a listing of this machine's GPUs, with nvidia-smi's field `last` in the last column.

    A GPU that MIG divides gives way to its slices, whose indexes are like 0:1.
    """
    listing = _run_nvidia_smi(f"--query-gpu=index,uuid,name,memory.total,{last}", "--format=csv,noheader,nounits")
    if not listing:
        return ""
    slices_by_gpu = _slices_by_gpu()
    rows = []
    for gpu_row in _rows_of(listing):
        index, _, name, _, last_value = gpu_row
        slices = slices_by_gpu.get(index)
        if not slices:
            rows.append(gpu_row)
            continue
        if last == "memory.used":
            # What other slices have in use takes nothing from this one.
            last_value = "0"
        for profile, gigabytes, number, uuid in slices:
            memory_mib = int(gigabytes) * MIB_IN_SLICE_GB
            rows.append([f"{index}:{number}", uuid, f"{name} MIG {profile}", str(memory_mib), last_value])
    return "".join(", ".join(row) + "\n" for row in rows)


def facts() -> ProbedMachine:
    """Describes the machine or the container that this process runs in."""
    cpuinfo_file = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_file.read_text() if cpuinfo_file.exists() else ""
    cpu_name = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    cpu_features = re.findall(r"\b(avx2|avx512f|avx512_bf16|amx_tile)\b", cpuinfo)
    libc_name, libc_version = platform.libc_ver()
    compiler = shutil.which(os.environ.get("CXX", "g++"))
    gpus = visible_gpus(nvidia_smi(), os.environ.get("CUDA_VISIBLE_DEVICES"), nvidia_smi("compute_cap"))
    return {
        "system": platform.system(),
        "arch": platform.machine(),
        "glibc": libc_version if libc_name == "glibc" else None,
        "python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "cpu": cpu_name[1] if cpu_name else platform.processor(),
        "cpu_features": sorted(set(cpu_features)),
        "compiler": compiler is not None,
        "gpus": gpus,
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(facts()), "utf-8")
