"""How a commit stands in a lock: as a version whose local part names it, such as 0.4.0+git.1690000000.g1a2b3c4d5e6f.

Such a pin sorts by time, meets the quirks of its release, and makes keys like any other.
"""

from __future__ import annotations

import re
from datetime import datetime, timezone
from pathlib import Path

from packaging.version import Version

from lora_parity.cache import Cache


def commit_pin(version: str, time: int, commit: str, source: str = "") -> str:
    """`source` sets a published wheel apart from one built here."""
    return f"{Version(version).public}+git.{time}.g{commit[:12]}" + (f".w{source[:6]}" if source else "")


def commit_time(pin: str) -> datetime | None:
    """None for a release."""
    found = re.search(r"\+git\.(\d+)\.g", pin)
    return datetime.fromtimestamp(int(found[1]), timezone.utc) if found else None


def wheel_of(cache: Cache, package: str, pin: str) -> Path | None:
    return next((cache.root / "wheels" / f"{package}-{pin}").glob("*.whl"), None)
