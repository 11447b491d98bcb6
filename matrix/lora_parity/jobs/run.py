"""The main job."""

from __future__ import annotations

from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.events import Listener, Silent
from lora_parity.execution.local import execute
from lora_parity.jobs.merge import merge
from lora_parity.plan import make_plan
from lora_parity.results.folder import check_writable, write_folder
from lora_parity.results.values import Matrix
from lora_parity.spec.load import Spec


def run(spec: Spec, out: Path, *, refresh: bool = False, listener: Listener | None = None) -> Matrix:
    """Measures whatever the store lacks, judges it, and writes the result folder."""
    listener = listener or Silent()
    check_writable(out)
    plan = make_plan(spec, Cache.default(), listener, refresh=refresh)
    outcomes, scripts = execute(plan, listener)
    matrix, evidence = merge(plan, outcomes, scripts)
    write_folder(out, matrix, evidence)
    return matrix
