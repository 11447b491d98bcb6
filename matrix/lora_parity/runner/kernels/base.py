"""What the rest of the runner knows of a run's kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.records.sides import SideRule
from lora_parity.analysis.verdicts.kernels import CpuCodeRule
from lora_parity.core.errors import RunFailure
from lora_parity.core.text import listed
from lora_parity.envs.quirks import Rule
from lora_parity.runner.subject import Subject
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant
from lora_parity_harness.protocol import Setup


@dataclass(frozen=True)
class Kernels:
    """The engine's own kernels for the run's device. Another kind overrides what it does differently."""

    #: The value of the setting `kernels`. It is None for an engine that has no such choice.
    name: str | None = None
    #: The quirks of the engine's release with these kernels.
    rules: Sequence[Rule] = ()
    #: The dtype that they take unless the spec names one, if that is not the device's usual one.
    default_dtype: str | None = None
    #: Whether they are so slow that a run should say how far it is, also where no terminal shows its steps.
    slow: bool = False
    #: Where all the cases would take too long, how many of the first ones the run takes.
    most_cases: int | None = None
    #: If no user has ever started the engine with them, this ends the sentence "It doesn't start ...".
    caveat: str = ""
    #: What `doctor` calls them, unless they are the usual ones.
    description: str = ""
    #: Why they can't do this run at all, if they can't.
    obstacle: str = ""
    #: Whether they are known to give a request with no adapter its neighbour's, where the engine's for a GPU don't.
    lend_adapters: bool = False

    def check(self, variant: Variant, dtype: str) -> None:
        """Raises RunFailure if they can't do this run."""
        if self.obstacle:
            raise RunFailure("skipped", self.obstacle)
        for rule in self.rules:
            if rule.too_old:
                raise RunFailure("skipped", rule.reason)
            if rule.skip and "settings.attention" not in variant.axes:
                raise RunFailure("skipped", f"this tool can't run it without a GPU. {rule.reason}")
            if rule.dtypes and dtype not in rule.dtypes:
                able = f"with `kernels: {self.name}` it runs in {listed(rule.dtypes)}, not {dtype}"
                raise RunFailure("skipped", f"{able}. {rule.reason}")

    def checks_left_out(self, spec: Spec, checks: Sequence[str]) -> dict[str, str]:
        """Returns those of the checks that the run doesn't make, each with the reason."""
        return {}

    def estimate(self, spec: Spec, subject: Subject, generation: dict[str, Any]) -> dict[str, Any] | None:
        """Returns what `plan` says of how long the run will take, if that is worth saying."""
        return None

    def applied_to(self, setup: Setup) -> Setup:
        """Returns the setup that makes the harness start the engine with them."""
        return setup

    def side_rules(self) -> list[SideRule]:
        """Returns how they bear on a verdict."""
        return [CpuCodeRule()] if self.lend_adapters else []
