"""The main job."""

from __future__ import annotations

import contextlib
from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.events import Listener, Silent
from lora_parity.execution.local import execute
from lora_parity.jobs.adapters import warn_of_problems
from lora_parity.jobs.judge import Judge
from lora_parity.jobs.merge import merge
from lora_parity.planner import make_plan
from lora_parity.results.folder import check_writable, write_folder
from lora_parity.results.values import Matrix
from lora_parity.spec.load import Spec


def run(
    spec: Spec, out: Path, *, refresh: bool = False, offline: bool = False, listener: Listener | None = None
) -> Matrix:
    """Measures whatever the store lacks, judges it, and writes the result folder."""
    listener = listener or Silent()
    check_writable(out)
    plan = make_plan(spec, Cache.default(offline=offline), listener, refresh=refresh)
    warn_of_problems(plan, listener)
    outcomes, scripts = execute(plan, listener)
    with contextlib.closing(Judge(plan, scripts, listener)) as judge:
        matrix, evidence = merge(judge, outcomes)
    return write_folder(out, matrix, evidence)
