"""Names the part of what `plan` returns that estimates the time of runs with slow kernels."""

from typing import Any

from typing_extensions import TypedDict


class EstimateKeys(TypedDict):
    """The part of the document of `plan` that holds the estimates."""

    #: Each has a run's label, and the keys that `Kernels.estimate` returns for that run.
    interpreted: list[dict[str, Any]]


def estimate_keys(estimates: list[dict[str, Any]]) -> EstimateKeys:
    """Returns the estimates under the key by which scripts know them."""
    return EstimateKeys(interpreted=estimates)
