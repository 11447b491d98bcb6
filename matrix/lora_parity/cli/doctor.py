from __future__ import annotations

from lora_parity.cli.options import AsJson, print_json
from lora_parity.cli.progress import Progress
from lora_parity.sizes import gigabytes


def doctor(as_json: AsJson = False) -> None:
    """Show what this machine can run.

    Example: lora-parity doctor
    """
    from lora_parity.jobs.doctor import examine
    from lora_parity.reports.table import grid

    found = examine(Progress())
    if as_json:
        print_json(found)
        return
    machine, cache = found["machine"], found["cache"]
    print(f"lora-parity {found['tool']} on {machine['system']} {machine['arch']}, {machine['cpu']}\n")
    rows = [[name, "yes" if part["ok"] else "no", part["detail"]] for name, part in found["can"].items()]
    print(grid(["part", "usable", "detail"], rows))
    print(f"\n`auto` means device {found['device']} and runtime {found['runtime']} here.")
    print(f"The cache is {cache['path']}, with {gigabytes(cache['free_bytes'])} free.")
    print("Each torch takes about 5 GB, or 10 with Docker.")
