"""Where two sequences part. A finding and its explanation must name the same place."""

from __future__ import annotations

from collections.abc import Sequence


def first_difference(left: Sequence[object], right: Sequence[object]) -> int:
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))
