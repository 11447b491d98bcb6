"""Works out which runs a spec stands for today, and measures them a few at a time."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from lora_parity.core.events import Listener
from lora_parity.envs.index import Index
from lora_parity.envs.wheels import PackageSources
from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix
from lora_parity.runner.plan import Run
from lora_parity.runner.planner import Planner
from lora_parity.runner.worker import Executor
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant, expand
from lora_parity.spec.versions import is_range
from lora_parity.workflows.planned_cells import cell_id, subject_of
from lora_parity.workflows.result_writing import write_results
from lora_parity.workflows.run import measure_plan

NOTHING_MOVES = (
    "The spec names only exact releases, so no new one will ever be found. Give a range, such as `vllm: '>=0.32'`."
)


class WatchedRuns:
    """The runs of a spec's matrix. Only the reference and those that are measured get a lock."""

    def __init__(self, spec: Spec, package_sources: PackageSources, executor: Executor, listener: Listener) -> None:
        if spec.reference is None:
            raise spec.document.error((), "`reference` is missing. Name the run whose answers count as right.")
        index = package_sources.index
        reference, *others = expand(spec, spec.reference, index.meant_by)
        if not (_has_range(spec) or any(map(_takes_the_newest, others))):
            listener.note(NOTHING_MOVES)
        variants = _distinct([reference, *(_with_release(variant, index) for variant in others)])

        self._executor = executor
        self._listener = listener
        self._planner = Planner(spec, variants, package_sources, executor, listener)
        reference_outline, *self._outlines = self._planner.outlines(variants)
        self._reference = self._planner.add(reference_outline.variant, reference_outline.label)
        self._subject = subject_of(self._planner.plan)
        #: The run with its lock, for each outline that has been measured.
        self._locked: dict[Run, Run] = {}

    def _cell_ids(self, outline: Run) -> list[str]:
        plan = self._planner.plan
        return [cell_id(plan, self._subject, outline, adapter) for adapter in plan.adapters]

    def lacking_in(self, matrix: Matrix | None) -> list[Run]:
        """Returns the outlines of the runs that have a cell which the matrix lacks, or lacks a check of."""
        cells = {cell.id: cell for cell in matrix.cells} if matrix else {}
        checks = self._planner.plan.spec.checks
        lacking = []
        for outline in self._outlines:
            if not all(_is_settled(cells.get(name), checks) for name in self._cell_ids(outline)):
                lacking.append(outline)
        return lacking

    def outline_of(self, cell: Cell) -> Run | None:
        """Returns the outline of a cell's run, or None if the spec no longer stands for that run."""
        return next((outline for outline in self._outlines if cell.id in self._cell_ids(outline)), None)

    def measure(self, outlines: Sequence[Run], out: Path) -> Matrix:
        """Measures these runs against the reference, and writes a result folder."""
        for outline in outlines:
            if outline not in self._locked:
                self._locked[outline] = self._planner.add(outline.variant, outline.label)
        runs = [self._reference, *(self._locked[outline] for outline in outlines)]
        plan = dataclasses.replace(self._planner.plan, runs=runs)
        matrix, evidence = measure_plan(plan, self._executor, self._listener)
        return write_results(out, matrix, evidence, self._listener)


def _is_settled(cell: Cell | None, checks: Sequence[str]) -> bool:
    """Returns whether a cell is there with all these checks. One that a full disk or the like prevented is not."""
    if cell is None or cell.status == "not_run":
        return False
    if cell.date is None:
        # No engine could be started for it, which further checks don't change.
        return True
    return all(check in cell.checks and cell.checks[check].status != "not_run" for check in checks)


def _has_range(spec: Spec) -> bool:
    for loaded_entry in spec.matrix:
        for values in loaded_entry.entry.packages.values():
            if any(map(is_range, values)):
                return True
    return False


def _takes_the_newest(variant: Variant) -> bool:
    """Returns whether the variant leaves its engine's release to the index."""
    entry = variant.loaded_entry.entry
    return not (variant.pins or entry.environment or entry.url or entry.wheels)


def _with_release(variant: Variant, index: Index) -> Variant:
    """Returns the variant with the newest release pinned, if it takes that, so that each release gets its own row."""
    if not _takes_the_newest(variant):
        return variant
    return variant.pinning({variant.package: index.newest(variant.package)})


def _distinct(variants: Sequence[Variant]) -> list[Variant]:
    by_identity: dict[str, Variant] = {}
    for variant in variants:
        by_identity.setdefault(variant.identity, variant)
    return list(by_identity.values())
