"""An engine's GPU kernels, run on the CPU in Triton's interpreter: how much they measure, and how long that takes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.records.sides import SideRule
from lora_parity.analysis.verdicts.kernels import InterpreterRule
from lora_parity.core.checks import CHECKS
from lora_parity.reports.kernels import INTERPRETED
from lora_parity.runner.kernels.base import Kernels
from lora_parity.runner.subject import Subject
from lora_parity.spec.cases import varied_texts
from lora_parity.spec.load import Spec
from lora_parity_harness.protocol import Setup

#: A model with at least FULL_SIZE parameters is given only FEW_CASES cases.
FULL_SIZE = 50_000_000
FEW_CASES = 4
TOO_SLOW = "in Triton's interpreter it takes long; name it in `checks` to have it anyway"

#: The seconds that an engine takes to start.
START_SECONDS = 40
#: The seconds for one pass with an adapter through one layer, and what each unit of the layer's width adds to them.
LAYER_SECONDS = 0.14
WIDTH_SECONDS = 0.00045
#: About how many passes each of these checks takes, beside those through the cases.
PASSES = {"adapter": 4, "batch": 70, "swap": 80, "sampling": 100}


@dataclass(frozen=True)
class InterpretedKernels(Kernels):
    """The kernels that an engine has for a GPU, which are slow on the CPU and so may measure less."""

    name: str | None = "triton"
    default_dtype: str | None = "float16"
    slow: bool = True
    caveat: str = "with its GPU kernels interpreted"
    description: str = INTERPRETED
    #: Whether the spec itself asks for them.
    asked_for: bool = False

    def checks_left_out(self, spec: Spec, checks: Sequence[str]) -> dict[str, str]:
        if not self.most_cases or spec.file.checks:
            return {}
        return {check: TOO_SLOW for check in checks if CHECKS[check].many_requests}

    def estimate(self, spec: Spec, subject: Subject, generation: dict[str, Any]) -> dict[str, Any]:
        """Returns the seconds that the run takes once its environment is built, and the most cases that it takes.

        Passes without an adapter run no LoRA kernel, and are quick.
        """
        config = subject.model.config()
        layer_seconds = LAYER_SECONDS + WIDTH_SECONDS * config.get("hidden_size", 0)
        passes = len(subject.adapters) * self._passes(spec, generation["max_new_tokens"])
        seconds = START_SECONDS + int(passes * config.get("num_hidden_layers", 1) * layer_seconds)
        return {"seconds": seconds, "most_cases": self.most_cases}

    def _passes(self, spec: Spec, new_tokens: int) -> int:
        """Returns about how many passes through the model each adapter takes."""
        checks = set(spec.checks).difference(self.checks_left_out(spec, spec.checks))
        cases = len(spec.cases[: self.most_cases])
        passes = sum(PASSES.get(check, 0) for check in checks)
        if "adapter" in checks:
            passes += cases + 2 * len(varied_texts()[: self.most_cases])
            if not self.most_cases:
                passes += len(spec.stress.cases)
        passes += cases * new_tokens * len(checks & {"greedy", "generation"})
        if "task" in checks and spec.task:
            passes += len(spec.task.cases) * new_tokens
        return passes

    def applied_to(self, setup: Setup) -> Setup:
        return dataclasses.replace(setup, interpreted=True)

    def side_rules(self) -> list[SideRule]:
        return [InterpreterRule(self.asked_for)]


def most_cases(spec: Spec, subject: Subject) -> int | None:
    """Returns how many of the first cases are enough, or None for all. A spec's own `max_cases` always holds."""
    if "max_cases" in spec.file.model_fields_set:
        return None
    if subject.model.parameters >= FULL_SIZE or not subject.has_trained_weights:
        return FEW_CASES
    return None
