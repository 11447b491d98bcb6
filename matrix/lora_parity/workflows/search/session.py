"""A session in which a search's runs are planned and measured, and what it found is kept."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import between
from lora_parity.core.checks import in_ladder_order, records_for
from lora_parity.core.engines import ENGINES
from lora_parity.core.errors import InputError, unknown
from lora_parity.core.events import Listener
from lora_parity.envs.wheels import PackageSources
from lora_parity.reports import write_reports
from lora_parity.results.folder import write_folder
from lora_parity.results.model import Boundary
from lora_parity.results.searches import Search, SearchResult
from lora_parity.runner.measurer import Measurer, RunOutcome, Scope, require_scripts
from lora_parity.runner.plan import Run, run_name
from lora_parity.runner.planner import Planner
from lora_parity.runner.worker import Executor
from lora_parity.spec.cases import stress_cases
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant, is_excluded, multiply
from lora_parity.workflows.inspecting import warn_of_problems
from lora_parity.workflows.judging import Judging
from lora_parity.workflows.matrix import cell_id, judge_cells, subject_of, tally, with_causes
from lora_parity_harness.protocol import Record

#: A run, and which of its measurements.
RunRepeat = tuple[Run, int]


@dataclass(frozen=True)
class Trouble:
    status: str
    reason: str
    #: As in a record.
    error: str = ""

    @property
    def is_crash(self) -> bool:
        return self.status in ("crashed", "timeout")

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"


def varied(spec: Spec, package_sources: PackageSources, listener: Listener, packages: Sequence[str]) -> Variant:
    """The run whose `packages` a search varies: the first of the first entry, or else the reference."""
    side = spec.matrix[0] if spec.matrix else spec.reference
    if side is None:
        raise spec.document.error((), "there is nothing to vary. Add `matrix: [{engine: hf}]`, or a `reference`.")
    variants = list(multiply(spec, side, package_sources.index.meant_by))
    variants = [variant for variant in variants if not is_excluded(spec, variant)] or variants
    own = [v for v in variants if not ENGINES[v.family].training_library and v.package in packages]
    chosen = (own or variants)[0]
    if chosen.environment:
        listener.note(f"{spec.document.where(side.place)}: a search builds environments, so `environment` is left out.")
        chosen = Variant(side, chosen.engine, {axis: v for axis, v in chosen.axes.items() if axis != "environment"})
    for axis, value in {"engine": chosen.engine, **chosen.axes}.items():
        values = {repr(variant.engine if axis == "engine" else variant.axes.get(axis, value)) for variant in variants}
        if len(values) > 1 and axis.removeprefix("packages.") not in packages:
            listener.note(f"{spec.document.where(side.place)}: `{axis}` has several values; the search takes {value}.")
    return chosen


class SearchSession:
    """`like` are variants like those that will be run. `adapter` leaves the spec's other adapters out."""

    def __init__(
        self,
        spec: Spec,
        like: list[Variant],
        package_sources: PackageSources,
        executor: Executor,
        listener: Listener,
        adapter: str | None,
    ) -> None:
        if adapter is not None and adapter not in spec.subject.adapters:
            raise InputError(f"--adapter: {unknown('adapter', adapter, spec.subject.adapters)}")
        if not spec.file.stress.strict:
            # Latent risks don't decide a probe, so measuring them would only slow the search.
            spec = dataclasses.replace(spec, stress=stress_cases("none"))
        references = list(multiply(spec, spec.reference, package_sources.index.meant_by)) if spec.reference else []
        self.planner = Planner(spec, references + like, package_sources, executor, listener, alike=True)
        self.plan = self.planner.plan
        self.listener = listener
        #: All that the ends are measured on.
        self.whole = Scope((adapter,) if adapter else tuple(self.plan.adapters), tuple(self.plan.spec.checks))
        #: How many probes are worth measuring at once.
        self.width = executor.probes
        self._measurer = Measurer(self.plan, executor, listener)
        self._judging = Judging(self._measurer)
        self._outcomes: dict[RunRepeat, RunOutcome] = {}
        self._set_aside: set[Run] = set()
        for reference in references:
            self.planner.add(reference, run_name(reference))

    def start(self) -> None:
        """Has the first run write the scripts: the spec's reference, or else the good end."""
        spec = self.plan.spec
        who = f"{spec.document.where(('reference',))}: the reference" if spec.reference else "The good end"
        warn_of_problems(self.plan, self.listener)
        require_scripts(self.measure(self.plan.runs[0], self.whole), self._measurer.scripts, who)

    def measure(self, run: Run, scope: Scope, repeat: int = 0) -> RunOutcome:
        known = self._outcomes.get((run, repeat))
        if known:
            scope = Scope(
                tuple(dict.fromkeys(known.scope.adapters + scope.adapters)),
                tuple(in_ladder_order(known.scope.checks + scope.checks)),
            )
        if known is None or scope != known.scope:
            if repeat:
                self.listener.note(f"{run.label}: measuring it again, to be sure")
            outcome = self._measurer.carry_out(run, scope, repeat=repeat)
            outcome.executed |= bool(known and known.executed)
            self._outcomes[run, repeat] = outcome
        return self._outcomes[run, repeat]

    def trouble(self, run: Run, scope: Scope, repeat: int = 0) -> Trouble | None:
        """Why some of the scope went unmeasured."""
        outcome = self.measure(run, scope, repeat)
        if outcome.failure:
            return Trouble(outcome.failure.status, outcome.failure.reason)
        records = (
            self.side((run, repeat), a).records.get(n)
            for a in scope.adapters
            for n in sorted(records_for(scope.checks))
        )
        failed = [
            record for record in records if record and not record.ok and not (record.lacking and scope.checks[1:])
        ]
        worst: Record | None = min(failed, key=lambda record: record.outcome == "unsupported", default=None)
        return Trouble(worst.outcome, worst.reason, worst.error) if worst else None

    def measurable(self, run: Run) -> Scope:
        """The adapters, and then the checks, that this run can answer for."""
        whole = self.whole
        pairs = [(a, c) for a in whole.adapters for c in whole.checks if not self.trouble(run, Scope((a,), (c,)))]
        counts = Counter(adapter for adapter, _ in pairs)
        adapters = [adapter for adapter in whole.adapters if counts[adapter] == max(counts.values(), default=0)]
        checks = [check for check in whole.checks if all((adapter, check) in pairs for adapter in adapters)]
        return Scope(tuple(adapters), tuple(checks or whole.checks))

    def differ(self, one: Run, other: Run, adapter: str | None) -> bool:
        """By their first measurements."""
        findings = between(self.comparison((one, 0), (other, 0), adapter), self.whole.checks)
        return any(finding.status == "differs" for finding in findings.values())

    def set_aside(self, run: Run) -> None:
        """Leaves a run out of the results, since another one stands for the same release."""
        self._set_aside.add(run)

    def measured(self, run: Run) -> int:
        return sum(other is run for other, _ in self._outcomes)

    def last(self, run: Run) -> RunRepeat:
        """Where measurements disagreed, the last one is what settled it."""
        return run, self.measured(run) - 1

    def side(self, taken: RunRepeat, adapter: str | None) -> Side:
        return self._judging.side(self._outcomes[taken], adapter)

    def comparison(self, one: RunRepeat, other: RunRepeat, adapter: str | None) -> Comparison:
        return self._judging.comparison(self.side(one, adapter), self.side(other, adapter), adapter)

    def imported(self, *runs: Run) -> set[str]:
        outcomes = (outcome for (run, _), outcome in self._outcomes.items() if run in runs)
        records = (found.record for outcome in outcomes for cell in outcome.cells.values() for found in cell.values())
        return {name for record in records for name in record.imported}

    def cell(self, run: Run, adapter: str | None) -> str:
        return cell_id(self.plan, subject_of(self.plan), run, adapter)

    def cells(self, run: Run) -> list[str]:
        return [self.cell(run, adapter) for adapter in self._outcomes[self.last(run)].scope.adapters]

    def write(self, out: Path, search: Search, boundaries: Sequence[Boundary]) -> SearchResult:
        reference = self.plan.runs[0]
        shown: dict[str, RunOutcome] = {}
        for run in self.plan.runs:
            if self.measured(run) and run not in self._set_aside:
                shown.setdefault(run.variant.identity, self._shown(run, first=run is reference))
        with contextlib.closing(self._judging) as judging:
            matrix, evidence, sides = judge_cells(judging, list(shown.values()))
            boundaries = with_causes(judging, boundaries, matrix.cells, sides)
        found: dict[str, Any] = vars(matrix) | {
            "boundaries": boundaries,
            "runs": tally(judging, self._outcomes.values()),
        }
        result = write_folder(out, SearchResult(**found, search=search), evidence)
        write_reports(out, result, listener=self.listener)
        return result

    def _shown(self, run: Run, *, first: bool) -> RunOutcome:
        """The last measurement, with the adapters that only the first one had. The script's author keeps its first."""
        earliest, last = self._outcomes[run, 0], self._outcomes[self.last(run)]
        if first or last.failure:
            return earliest
        scope = Scope(tuple(dict.fromkeys(earliest.scope.adapters + last.scope.adapters)), last.scope.checks)
        return dataclasses.replace(last, scope=scope, cells=earliest.cells | last.cells)
