"""Amounts of disk, as people write them."""

from __future__ import annotations

import re


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"


def parse_size(text: str) -> int:
    """Raises ValueError. A number needs its unit, since bytes are never what is meant."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?) ?([kmgt])(i?)b?", text.strip().lower())
    if not found and text.strip() != "0":
        raise ValueError(f"`{text}` is not a size. Give one like 40GB or 500MiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (1 + "kmgt".index(found[2]))) if found else 0
