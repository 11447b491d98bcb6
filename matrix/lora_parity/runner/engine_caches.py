"""Shares what a release of an engine works out about itself among all the environments that have that release."""

import contextlib
import shutil
from pathlib import Path

from lora_parity.core.files import atomically
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.ledger import environment_key, home_of
from lora_parity.runner.plan import Plan, Run


def share_engine_cache(plan: Plan, run: Run, lock: Lock) -> None:
    """Copies each file that only the run's home has into the shared folder, and the other way round.

    An environment of the user's takes no part, since its engine may have been edited.
    """
    folder_in_home = run.variant.engine_row.shared_cache
    if not folder_in_home or lock.existing:
        return
    package = run.variant.package
    in_home = home_of(plan.cache, environment_key(plan.runtime, lock)) / folder_in_home
    shared = plan.cache.root / "engine-caches" / f"{package}-{lock.pins[package]}-{run.device}"
    # The engine works out again whatever could not be copied.
    with contextlib.suppress(OSError):
        _copy_missing(in_home, shared)
        _copy_missing(shared, in_home)


def _copy_missing(source: Path, target: Path) -> None:
    for file in source.glob("[!.]*.json"):
        if not (target / file.name).exists():
            with atomically(target / file.name) as draft:
                shutil.copyfile(file, draft)
