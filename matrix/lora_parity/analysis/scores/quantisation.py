"""What a quantisation costs: how much of the adapter's effect is left, and how many answers change."""

from typing import Any

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import share
from lora_parity.analysis.scores.flips import Flips
from lora_parity.analysis.statistics import Estimate, proportion


def retained(trained: Side, served: Side) -> Estimate | None:
    """Returns the share of the adapter's effect on one side that the other has.

    Each side's effect is taken against its own base model, so what quantising does to that model alone doesn't count.
    """
    if not (trained.measured("adapter") and served.measured("adapter")):
        return None
    as_trained = (trained, "adapter_scores"), (trained, "base_scores")
    as_served = (served, "adapter_scores"), (served, "base_scores")
    return share(of=as_trained, within=as_served)


def changed_answers(flips: Flips) -> dict[str, Any]:
    """Returns the figures for the share of the cases whose answers differ, for whatever reason."""
    return proportion(len(flips.faults) + len(flips.ties), len(flips.paired)).figures("changed")
