"""Adds an engine's module to a copy of the harness, as a contributor would add it to the real one."""

import contextlib
import importlib
import shutil
import sys

from lora_parity.core import resources
from lora_parity_harness import engines


@contextlib.contextmanager
def added_to_harness(module, folder, monkeypatch):
    """Yields the module as the harness's `engines.mine`."""
    harness = shutil.copytree(resources.HARNESS, folder / "source" / resources.HARNESS.name)
    shutil.copy(module.__file__, harness / "engines/mine.py")
    monkeypatch.setattr(resources, "HARNESS", harness)
    monkeypatch.setattr(engines, "__path__", [*engines.__path__, str(harness / "engines")])
    resources.harness_digest.cache_clear()
    mine = importlib.import_module("lora_parity_harness.engines.mine")
    yield mine
    del sys.modules[mine.__name__]
    resources.harness_digest.cache_clear()
