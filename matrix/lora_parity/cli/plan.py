from __future__ import annotations

from lora_parity.cli.options import (
    DEFAULT_SPEC,
    AsJson,
    Device,
    Executor,
    Gpus,
    Refresh,
    Runtime,
    SpecPath,
    print_json,
)
from lora_parity.cli.progress import Progress
from lora_parity.sizes import gigabytes
from lora_parity.words import counted, printable


def plan(
    spec: SpecPath = DEFAULT_SPEC,
    device: Device = None,
    gpus: Gpus = None,
    runtime: Runtime = None,
    executor: Executor = None,
    refresh: Refresh = False,
    as_json: AsJson = False,
) -> None:
    """Show a spec's runs, locks, conflicts and cost, and build nothing.

    Example: lora-parity plan matrix.yaml
    """
    from lora_parity.jobs.preview import preview
    from lora_parity.reports.table import grid, name_of
    from lora_parity.spec.load import load_spec

    found = preview(
        load_spec(spec, device=device, runtime=runtime, executor=executor), refresh=refresh, listener=Progress()
    )
    if as_json:
        print_json(found)
        return
    cells = found["cells"]
    shown = ("torch", "transformers", "peft")
    rows = [
        [
            name_of(cell["label"], cell["reference"]),
            cell["adapter"] or "-",
            cell["status"],
            *(cell["packages"].get(name, "-") for name in shown),
            cell["settings"]["python"] or "-",
            cell["settings"]["dtype"],
            cell["settings"]["cuda"] or "-",
            (cell["lock"] or "-")[:8],
        ]
        for cell in cells
    ]
    print(grid(["run", "adapter", "status", *shown, "python", "dtype", "cuda", "lock"], rows), end="\n\n")
    for line in dict.fromkeys(
        f"{cell['label']} ({cell['status']}): {cell['reason']}" for cell in cells if cell["reason"]
    ):
        print(printable(line))
    settings, disk = cells[0]["settings"], found["disk"]
    print(f"Checks: {', '.join(found['subject']['checks'])}.")
    print(f"Device: {settings['device']}. Runtime: {settings['runtime']}.")
    print(
        f"{counted(found['runs']['planned'], 'run')} to do, {found['runs']['cached']} cached. Their environments need "
        f"about {gigabytes(disk['needed_bytes'])} more; {gigabytes(disk['free_bytes'])} are free."
    )
