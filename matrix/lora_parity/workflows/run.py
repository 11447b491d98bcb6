"""Runs a spec's matrix, which is the tool's main job."""

import contextlib
import dataclasses
import functools

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import InputError
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.files import PathArgument, user_path
from lora_parity.results.folder import check_writable
from lora_parity.results.model import Matrix, Shard
from lora_parity.runner import open_executor
from lora_parity.runner.execution import execute, shard_of
from lora_parity.runner.idle_engine import IdleEngine
from lora_parity.runner.measurer import Measurer
from lora_parity.runner.plan import Plan
from lora_parity.runner.planner import make_plan
from lora_parity.runner.worker import Executor
from lora_parity.spec.load import Spec
from lora_parity.workflows.evidence import EvidenceTexts
from lora_parity.workflows.inspecting import warn_of_problems
from lora_parity.workflows.judging import Judging, locate_ahead
from lora_parity.workflows.matrix import make_matrix
from lora_parity.workflows.result_writing import write_results


def run(
    spec: Spec,
    out: PathArgument,
    *,
    shard: tuple[int, int] = (1, 1),
    refresh: bool = False,
    offline: bool = False,
    listener: Listener | None = None,
) -> Matrix:
    """Measures whatever the store lacks, judges it, and writes the result folder with its reports.

    With a `shard` such as (2, 3), only the second of three parts of the matrix is run.
    """
    out = user_path(out)
    listener = listener or LogListener()
    cache = Cache.default(offline=offline)
    shard_number, shard_count = shard
    if not 1 <= shard_number <= shard_count:
        raise InputError(f"There is no shard {shard_number} of {shard_count}. They count from 1.")
    check_writable(out)

    matrix, evidence = measure_matrix(spec, cache, listener, shard=shard, refresh=refresh)
    return write_results(out, matrix, evidence, listener)


def measure_matrix(
    spec: Spec, cache: Cache, listener: Listener, *, shard: tuple[int, int] = (1, 1), refresh: bool = False
) -> tuple[Matrix, EvidenceTexts]:
    """Measures whatever the store lacks, and returns the judged matrix with its evidence. It writes no results."""
    shard_number, shard_count = shard
    with open_executor(spec.file, cache, listener, refresh=refresh) as executor:
        # Every shard resolves every run, since a lock depends on its neighbour's.
        whole_plan = make_plan(spec, cache, executor, listener, refresh=refresh)
        matrix, evidence = measure_plan(shard_of(whole_plan, shard_number, shard_count), executor, listener)
    if shard_count > 1:
        whole_digest = digest([planned_run.variant.identity for planned_run in whole_plan.runs])
        matrix = dataclasses.replace(matrix, shards=[Shard(whole_digest, shard_number, shard_count)])
    return matrix, evidence


def measure_plan(plan: Plan, executor: Executor, listener: Listener) -> tuple[Matrix, EvidenceTexts]:
    """Carries out a plan's runs, and returns the judged matrix with its evidence."""
    warn_of_problems(plan, listener)
    with contextlib.closing(IdleEngine(plan, plan.runs[0])) as idle_reference:
        measurer = Measurer(
            plan,
            executor,
            listener,
            before_ending=functools.partial(locate_ahead, plan),
            idle_reference=idle_reference if executor.keeps_idle_engines else None,
        )
        outcomes = execute(measurer)
        with contextlib.closing(Judging(measurer)) as judging:
            return make_matrix(judging, outcomes)
