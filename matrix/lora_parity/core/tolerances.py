"""How far rounding alone moves logprobs in each dtype, where that has not been measured on the model."""

from typing import NamedTuple


class Limits(NamedTuple):
    """The limits for the mean and for the largest absolute difference."""

    mean_abs: float
    max_abs: float


#: They are given from the finest dtype on.
DEFAULT_LIMITS = {
    "float32": Limits(mean_abs=0.0005, max_abs=0.005),
    "float16": Limits(mean_abs=0.02, max_abs=0.25),
    "bfloat16": Limits(mean_abs=0.15, max_abs=2.0),
}
