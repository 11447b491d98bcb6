"""What a check is given."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.logprobs import Distance, Flips, Paired, Tolerance
from lora_parity.results.mappings import ScoreKind
from lora_parity.results.model import Finding
from lora_parity.spec.cases import Task


@dataclass(frozen=True)
class Comparison:
    """`left` is the reference, or the older of two neighbours."""

    left: Side
    right: Side
    cases: Sequence[str]
    calibration: Calibration = field(default_factory=Calibration)
    task: Task | None = None
    #: Whether a fault on a stress case counts like one on the spec's own.
    strict: bool = False
    #: Where the sides hold only one stress case.
    stress_case: str | None = None

    @property
    def precisions(self) -> tuple[str, str]:
        return self.left.precision, self.right.precision

    @property
    def in_float32(self) -> bool:
        return set(self.precisions) == {"float32"}

    def tolerance(self, scores: str = "adapter_scores") -> Tolerance:
        return self.calibration.tolerance(scores, self.precisions, self.stress_case)

    def with_measured_tolerances(self) -> Comparison:
        """Returns the same comparison without the tolerances that the spec sets."""
        return dataclasses.replace(self, calibration=dataclasses.replace(self.calibration, overrides={}))

    def paired(self, name: str) -> list[Paired]:
        """Each case's id, and its item on either side."""
        return list(zip(self.cases, self.left.items(name), self.right.items(name), strict=True))

    def scores(self, name: str) -> tuple[ScoreTable, ScoreTable]:
        return self.left.scores(name), self.right.scores(name)

    def flips(self, paired: Sequence[Paired]) -> Flips:
        """The user's own code and a running server may give no logprobs. With beams, nobody does."""
        sides = self.left, self.right
        plain = all(side.generation.get("num_beams", 1) == 1 for side in sides)
        blind = plain and any(side.engine.may_lack_logprobs for side in sides)
        return Flips.of(paired, self.tolerance().max_abs, blind=blind)

    def distance(self, scores: str, kind: ScoreKind) -> Finding:
        """By the distance of one record alone."""
        return Distance.of(*self.scores(scores), self.cases).finding(self.tolerance(scores), kind)

    def stress(self, case: str) -> Comparison:
        left, right = self.left.stress(case), self.right.stress(case)
        return dataclasses.replace(self, left=left, right=right, cases=[case], strict=False, stress_case=case)
