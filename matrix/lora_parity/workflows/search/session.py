"""Plans and measures a search's runs one at a time, remembers their outcomes, and writes the result."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import between
from lora_parity.core.checks import in_ladder_order, records_for
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener
from lora_parity.envs.wheels import PackageSources
from lora_parity.results.findings import Finding
from lora_parity.results.model import Boundary
from lora_parity.results.searches import Search, SearchResult
from lora_parity.runner.measurer import Measurer, RunOutcome, Scope, require_scripts
from lora_parity.runner.plan import Run, run_name
from lora_parity.runner.planner import Planner
from lora_parity.runner.worker import Executor
from lora_parity.spec.cases import stress_cases
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant, multiply
from lora_parity.workflows.between_cells import with_causes
from lora_parity.workflows.inspecting import warn_of_problems
from lora_parity.workflows.judging import Judging
from lora_parity.workflows.matrix import count_runs, judge_cells
from lora_parity.workflows.planned_cells import cell_id, subject_of
from lora_parity.workflows.result_writing import write_results
from lora_parity_harness.protocol import Record

#: One measurement: a run, and how often that run had been measured before.
RunRepeat = tuple[Run, int]


@dataclass(frozen=True)
class Trouble:
    """Why a run gave no answer to some of what it was asked."""

    status: str
    reason: str
    #: It tells one crash from another: the exception's class, or how the process ended.
    error: str = ""

    @property
    def is_crash(self) -> bool:
        """It is true for a hang too."""
        return self.status in ("crashed", "timeout")

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"


class SearchSession:
    """The plan of a search, which grows by a run for each probe, and all that has been measured so far."""

    def __init__(
        self,
        spec: Spec,
        typical_variants: list[Variant],
        package_sources: PackageSources,
        executor: Executor,
        listener: Listener,
        adapter: str | None,
    ) -> None:
        """Plans the reference, and prepares for runs like `typical_variants`. `adapter` leaves the others out."""
        if adapter is not None and adapter not in spec.subject.adapters:
            raise InputError(f"--adapter: {unknown('adapter', adapter, spec.subject.adapters)}")
        if not spec.file.stress.strict:
            # Latent risks don't decide a probe, so measuring them would only slow the search.
            spec = dataclasses.replace(spec, stress=stress_cases("none"))
        references: list[Variant] = []
        if spec.reference:
            references = list(multiply(spec, spec.reference, package_sources.index.meant_by))
        self.planner = Planner(spec, references + typical_variants, package_sources, executor, listener)
        self.plan = self.planner.plan
        self.listener = listener
        adapters = (adapter,) if adapter else tuple(self.plan.adapters)
        #: These are all the adapters and checks that the two ends are measured on.
        self.full_scope = Scope(adapters, tuple(self.plan.spec.checks))
        #: It says how many probes are worth measuring at once.
        self.probes_at_once = executor.unhindered_engines
        self._measurer = Measurer(self.plan, executor, listener)
        self._judging = Judging(self._measurer)
        self._outcomes: dict[RunRepeat, RunOutcome] = {}
        self._set_aside: set[Run] = set()
        for reference in references:
            self.planner.add(reference, run_name(reference))

    @property
    def reference(self) -> Run:
        """It is the run whose tokens all others score: the spec's reference, or else the good end."""
        return self.plan.runs[0]

    def start(self) -> None:
        """Measures the reference, which writes the scripts that all other runs follow."""
        spec = self.plan.spec
        who = f"{spec.document.where(('reference',))}: the reference" if spec.reference else "The good end"
        warn_of_problems(self.plan, self.listener)
        outcome = self.measure(self.reference, self.full_scope)
        require_scripts(outcome, self._measurer.scripts, who)

    def measure(self, run: Run, scope: Scope, repeat: int = 0) -> RunOutcome:
        """Returns the outcome of one measurement. If that exists but lacks some of the scope, it is widened."""
        earlier = self._outcomes.get((run, repeat))
        if earlier:
            checks = in_ladder_order(earlier.scope.checks + scope.checks)
            scope = Scope(_adapters_of_both(earlier.scope, scope), tuple(checks))
            if scope == earlier.scope:
                return earlier
        if repeat:
            self.listener.note(f"{run.label}: measuring it again, to be sure")
        outcome = self._measurer.carry_out(run, scope, repeat=repeat)
        if earlier and earlier.executed:
            outcome.executed = True
        self._outcomes[run, repeat] = outcome
        return outcome

    def trouble(self, run: Run, scope: Scope, repeat: int = 0) -> Trouble | None:
        """Measures the run, and returns why some of the scope went unanswered, if any did."""
        outcome = self.measure(run, scope, repeat)
        if outcome.failure:
            return Trouble(outcome.failure.status, outcome.failure.reason)
        failed = self._failed_records((run, repeat), scope)
        if not failed:
            return None
        # Any other failure is worse than a refusal.
        worst = min(failed, key=lambda record: record.outcome == "unsupported")
        return Trouble(worst.outcome, worst.reason, worst.error)

    def _failed_records(self, measurement: RunRepeat, scope: Scope) -> list[Record]:
        """Returns the records that failed. A measurement that the engine lacks counts only if there is one check."""
        has_several_checks = len(scope.checks) > 1
        failed = []
        for adapter in scope.adapters:
            records = self._side(measurement, adapter).records
            for name in sorted(records_for(scope.checks)):
                record = records.get(name)
                if record is None or record.ok or (record.lacking and has_several_checks):
                    continue
                failed.append(record)
        return failed

    def answerable_scope(self, run: Run) -> Scope:
        """Returns the adapters for which the run answers the most checks, and the checks that it answers for all."""
        all_checks = self.full_scope.checks
        answered = {adapter: self._answered_checks(run, adapter) for adapter in self.full_scope.adapters}
        most = max(map(len, answered.values()), default=0)
        adapters = tuple(adapter for adapter, checks in answered.items() if len(checks) == most)
        shared = set(all_checks).intersection(*(answered[adapter] for adapter in adapters))
        checks = tuple(check for check in all_checks if check in shared)
        return Scope(adapters, checks or all_checks)

    def _answered_checks(self, run: Run, adapter: str | None) -> list[str]:
        return [check for check in self.full_scope.checks if not self.trouble(run, Scope((adapter,), (check,)))]

    def findings(
        self, one: RunRepeat, other: RunRepeat, adapter: str | None, checks: Sequence[str]
    ) -> dict[str, Finding]:
        """Returns what each check says of two measurements that have been made."""
        return between(self._comparison(one, other, adapter), checks)

    def _comparison(self, one: RunRepeat, other: RunRepeat, adapter: str | None) -> Comparison:
        return self._judging.comparison(self._side(one, adapter), self._side(other, adapter), adapter)

    def _side(self, measurement: RunRepeat, adapter: str | None) -> Side:
        return self._judging.side(self._outcomes[measurement], adapter)

    def differ(self, one: Run, other: Run, adapter: str | None) -> bool:
        """Returns whether the first measurements of two runs differ at any check."""
        findings = self.findings((one, 0), (other, 0), adapter, self.full_scope.checks)
        return any(finding.status == "differs" for finding in findings.values())

    def set_aside(self, run: Run) -> None:
        """Leaves a run out of the results, since another one stands for the same release."""
        self._set_aside.add(run)

    def times_measured(self, run: Run) -> int:
        return sum(other is run for other, _ in self._outcomes)

    def last(self, run: Run) -> RunRepeat:
        """Returns the run's last measurement. Where measurements disagreed, that is the one that settled it."""
        return run, self.times_measured(run) - 1

    def imported(self, *runs: Run) -> set[str]:
        """Returns the packages that the engine imported in any measurement of these runs."""
        packages: set[str] = set()
        for run in runs:
            if run.lock and run.lock.programs:
                # Its server and converters are processes of their own, which don't tell what they import.
                packages.update(run.lock.pins)
        for (run, _), outcome in self._outcomes.items():
            if run not in runs:
                continue
            for cell in outcome.cells.values():
                for stored in cell.values():
                    packages.update(stored.record.imported)
        return packages

    def cell(self, run: Run, adapter: str | None) -> str:
        """Returns the id of the run's cell for an adapter."""
        return cell_id(self.plan, subject_of(self.plan), run, adapter)

    def cells(self, run: Run) -> list[str]:
        """Returns the ids of the cells of the run's last measurement."""
        adapters = self._outcomes[self.last(run)].scope.adapters
        return [self.cell(run, adapter) for adapter in adapters]

    def write(self, out: Path, search: Search, boundaries: Sequence[Boundary]) -> SearchResult:
        """Judges every measured run against the reference, and writes the result folder with its reports."""
        shown: dict[str, RunOutcome] = {}
        for run in self.plan.runs:
            if self.times_measured(run) and run not in self._set_aside:
                shown.setdefault(run.variant.identity, self._outcome_to_show(run))
        with contextlib.closing(self._judging) as judging:
            matrix, evidence, sides = judge_cells(judging, list(shown.values()))
            boundaries = with_causes(judging, boundaries, matrix.cells, sides)
        matrix_fields: dict[str, Any] = dict(vars(matrix))
        matrix_fields["boundaries"] = boundaries
        matrix_fields["runs"] = count_runs(judging, self._outcomes.values())
        return write_results(out, SearchResult(**matrix_fields, search=search), evidence, self.listener)

    def _outcome_to_show(self, run: Run) -> RunOutcome:
        """Returns the last measurement, with the adapters that only the first one had.

        The reference keeps its first, since that one wrote the scripts.
        """
        first = self._outcomes[run, 0]
        last = self._outcomes[self.last(run)]
        if run is self.reference or last.failure:
            return first
        scope = Scope(_adapters_of_both(first.scope, last.scope), last.scope.checks)
        return dataclasses.replace(last, scope=scope, cells=first.cells | last.cells)


def _adapters_of_both(one: Scope, other: Scope) -> tuple[str | None, ...]:
    return tuple(dict.fromkeys(one.adapters + other.adapters))
