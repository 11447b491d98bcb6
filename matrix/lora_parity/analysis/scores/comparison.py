"""The two sides that a check is given, with all that it needs to judge them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.flips import Flips, Paired
from lora_parity.analysis.scores.logprobs import Distance, Tolerance
from lora_parity.analysis.scores.near_ties import TieRule
from lora_parity.results.findings import Finding
from lora_parity.results.shapes import ScoreKind
from lora_parity.spec.cases import Task
from lora_parity_harness.protocol import bits_in, coarsest


@dataclass(frozen=True)
class Comparison:
    """Two runs of the same script, which are to be compared."""

    #: The reference, or the older of two neighbouring runs.
    left: Side
    #: The run that is judged.
    right: Side
    #: The ids of the cases, in the order of the records' items.
    cases: Sequence[str]
    calibration: Calibration = field(default_factory=Calibration)
    task: Task | None = None
    #: Whether a fault on a stress case counts like one on the spec's own cases.
    strict: bool = False
    #: If the sides hold only one stress case, this is its id.
    stress_case: str | None = None

    @property
    def precisions(self) -> tuple[str, str]:
        """The dtypes that the two sides' rounding is judged by."""
        return self.left.precision, self.right.precision

    @property
    def in_float32(self) -> bool:
        """Whether both sides compute in float32, where rounding explains hardly any difference."""
        return set(self.precisions) == {"float32"}

    @property
    def quantisation(self) -> str | None:
        """The coarser side's precision, such as `4-bit`, if it has quantised files."""
        precision = coarsest(self.precisions)
        return precision if bits_in(precision) else None

    def tolerance(self, scores: str = "adapter_scores") -> Tolerance:
        """Returns how far the two sides may lie apart in the record with this name."""
        return self.calibration.tolerance(scores, self.precisions, self.stress_case)

    def tolerance_from_itself(self) -> Tolerance:
        """Returns how far two answers of the right side may lie apart."""
        precision = self.right.precision
        return self.calibration.tolerance("adapter_scores", [precision, precision])

    def with_measured_tolerances(self) -> Comparison:
        """Returns the same comparison without the tolerances that the spec sets."""
        calibration = dataclasses.replace(self.calibration, overrides={})
        return dataclasses.replace(self, calibration=calibration)

    def paired(self, name: str) -> list[Paired]:
        """Returns each case's id, with its item in either side's record of this name."""
        return list(zip(self.cases, self.left.items(name), self.right.items(name), strict=True))

    def scores(self, name: str) -> tuple[ScoreTable, ScoreTable]:
        """Returns the logprobs in either side's record of this name."""
        return self.left.scores(name), self.right.scores(name)

    def flips(self, paired: Sequence[Paired]) -> Flips:
        """Returns which of these outputs differ between the sides, and which of those part at a near-tie."""
        sides = self.left, self.right
        # The user's own code and a running server may give no logprobs. With beams, no engine gives any.
        without_beams = all(side.generation.get("num_beams", 1) == 1 for side in sides)
        one_side_suffices = without_beams and any(side.engine.may_lack_logprobs for side in sides)
        # Quantising can lift a token from beyond the few likeliest, which are all that a record has.
        rule = TieRule(self.tolerance().max_abs, one_side_suffices, beyond_top=bool(self.quantisation))
        return Flips.of(paired, rule)

    def distance(self, scores: str, kind: ScoreKind) -> Finding:
        """Returns the finding that follows from nothing but the distance between the records with this name."""
        left, right = self.scores(scores)
        return Distance.of(left, right, self.cases).finding(self.tolerance(scores), kind)

    def stress(self, case: str) -> Comparison:
        """Returns the comparison as if this stress case were its only case."""
        return dataclasses.replace(
            self,
            left=self.left.stress(case),
            right=self.right.stress(case),
            cases=[case],
            strict=False,
            stress_case=case,
        )
