"""What a quantisation costs: how much of the adapter's effect is left, and how many answers change."""

from typing import Any

import numpy as np

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import SATURATED, aligned, share
from lora_parity.analysis.scores.comparison import Comparison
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


def noise_share(comparison: Comparison) -> float:
    """Returns the gap between the two base models over the adapter's effect, each as its root mean square.

    Quantising is one fixed change to the weights, so its errors are alike in all cases, and no interval over the cases
    shows them. But errors of this size can't move the share that is retained by more than this.
    """
    trained = comparison.left
    served = comparison.right
    if served.records["base_scores"].loaded.get("precision") != comparison.quantisation:
        # Its base model is stored more finely than its merged file, so the reference's rounded run has to show the gap.
        served = comparison.calibration.reruns.get(str(comparison.quantisation), served)
    if not served.has("base_scores"):
        return 0.0
    with_adapter, base, served_base = aligned(
        (trained, "adapter_scores"), (trained, "base_scores"), (served, "base_scores")
    )
    gaps = served_base.logprobs - base.logprobs
    effects = with_adapter.logprobs - base.logprobs
    counted = base.is_new & ~np.isnan(gaps + effects) & (with_adapter.logprobs < SATURATED)
    effect_size = np.linalg.norm(effects[counted])
    return float(np.linalg.norm(gaps[counted]) / effect_size) if effect_size else 0.0


def changed_answers(flips: Flips) -> dict[str, Any]:
    """Returns the figures for the share of the cases whose answers differ, for whatever reason."""
    return proportion(len(flips.faults) + len(flips.ties), len(flips.paired)).figures("changed")
