from __future__ import annotations

import typer

from lora_parity.cli.options import DEFAULT_SPEC, AsJson, Device, Refresh, Runtime, SpecPath, print_json
from lora_parity.cli.progress import Progress
from lora_parity.errors import JobError
from lora_parity.words import printable


def build(
    spec: SpecPath = DEFAULT_SPEC,
    device: Device = None,
    runtime: Runtime = None,
    refresh: Refresh = False,
    as_json: AsJson = False,
) -> None:
    """Fetch and make all that a spec needs, also without a GPU, so that `run --offline` works.

    Example: lora-parity build matrix.yaml --device cuda
    """
    from lora_parity.jobs import build as job
    from lora_parity.reports.table import grid
    from lora_parity.spec.load import load_spec

    found = job.build(load_spec(spec, device=device, runtime=runtime), refresh=refresh, listener=Progress())
    runs = found["runs"]
    if as_json:
        print_json(found)
    else:
        rows = [
            [
                *(run[key] for key in ("label", "status", "device")),
                ", ".join(" ".join(pair) for pair in run.get("imported", {}).items()) or "-",
                run.get("cuda") or "-",
            ]
            for run in runs
        ]
        print(grid(["run", "status", "device", "imported", "torch's CUDA"], rows))
        for run in filter(lambda run: run["reason"], runs):
            print(printable(f"{run['label']} ({run['status']}): {run['reason']}"))
    if runs[0]["status"] != "built" or any(run["status"] in ("build_failed", "not_run") for run in runs):
        raise typer.Exit(JobError.exit_code)
