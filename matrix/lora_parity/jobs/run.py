"""The main job."""

from __future__ import annotations

import contextlib
from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.errors import InputError
from lora_parity.events import Listener, Silent
from lora_parity.execution.choose import open_executor
from lora_parity.execution.measurer import Measurer
from lora_parity.execution.schedule import execute, shard_of
from lora_parity.jobs.adapters import warn_of_problems
from lora_parity.jobs.judge import Judge
from lora_parity.jobs.merge import merge
from lora_parity.planner import make_plan
from lora_parity.results.folder import check_writable, write_folder
from lora_parity.results.values import Matrix
from lora_parity.spec.load import Spec


def run(
    spec: Spec,
    out: Path,
    *,
    shard: tuple[int, int] = (1, 1),
    refresh: bool = False,
    offline: bool = False,
    listener: Listener | None = None,
) -> Matrix:
    """Measures whatever the store lacks, judges it, and writes the result folder."""
    listener, cache = listener or Silent(), Cache.default(offline=offline)
    if not 1 <= shard[0] <= shard[1]:
        raise InputError(f"There is no shard {shard[0]} of {shard[1]}. They count from 1.")
    check_writable(out)
    with open_executor(spec.file, cache, listener, refresh=refresh) as executor:
        # Every shard resolves every run, since a lock depends on its neighbour's.
        plan = shard_of(make_plan(spec, cache, executor, listener, refresh=refresh), *shard)
        warn_of_problems(plan, listener)
        measurer = Measurer(plan, executor, listener)
        outcomes = execute(measurer)
        with contextlib.closing(Judge(measurer)) as judge:
            matrix, evidence = merge(judge, outcomes)
        return write_folder(out, matrix, evidence)
