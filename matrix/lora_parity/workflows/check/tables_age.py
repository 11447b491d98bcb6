"""Says how far the published tables reach, and which of the user's releases lie beyond them."""

from collections.abc import Iterable
from datetime import date, datetime, timezone
from typing import TypedDict

from packaging.version import Version

from lora_parity.core.versions import comparable
from lora_parity.results.known import known_since, newest_releases


class EngineRelease(TypedDict):
    engine: str
    version: str


class TablesAge(TypedDict):
    """What `check --quick --json` prints under `tables`."""

    #: The day of their newest measurement, and how many days ago that was.
    date: str
    days: int
    #: The newest release of each engine that they have.
    newest: dict[str, str]
    #: The user's releases that are newer than that.
    unseen: list[EngineRelease]


def tables_age(releases: Iterable[tuple[str, str]]) -> TablesAge:
    """Returns the tables' age, as of today. `releases` are the user's engines, each with its version."""
    newest = newest_releases()
    unseen = []
    for engine, version in releases:
        if engine in newest and comparable(version) > Version(newest[engine]):
            unseen.append(EngineRelease(engine=engine, version=version))
    age = datetime.now(timezone.utc).date() - date.fromisoformat(known_since())
    return TablesAge(date=known_since(), days=max(0, age.days), newest=newest, unseen=unseen)
