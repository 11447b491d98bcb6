"""The work that every contender does, and what is measured of it."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import yaml

from lora_parity.core.cache import Cache
from lora_parity.core.events import LogListener
from lora_parity.core.resources import HARNESS, SPECS
from lora_parity.models.fetch import Sources
from lora_parity.spec.load import load_spec

STACK = {"torch": "2.13.0", "peft": "0.22.0"}
#: The first is the reference.
RELEASES = ["5.19.0", "5.12.1", "5.13.1", "5.14.1", "5.15.1", "5.16.1", "5.17.0", "5.18.0"]
ONE_MORE = "5.20.2"
SCENARIOS = FIRST, RERUN, ADAPTER, RELEASE = "first run", "rerun", "one more adapter", "one more release"
ADAPTERS = ("first", "second")
NEW_TOKENS = 4


@dataclass
class Figures:
    """Seconds, and the bytes that the scenario added."""

    wall: float = 0
    building: float = 0
    engines: float = 0
    disk: int = 0
    images: int = 0


def disk_of(folder):
    """Hard links count once."""
    return int(subprocess.check_output(["du", "--summarize", "--bytes", folder]).split()[0])


class Work:
    """Plain copies of the model, two adapters, four cases and the harness, all under `inputs`."""

    def __init__(self, folder, releases):
        self.folder, self.inputs, self.releases = folder, folder / "inputs", RELEASES[:releases]
        default = load_spec(SPECS / "default.yaml").subject
        sources = Sources(Cache(folder / "sources"), LogListener())
        shutil.copytree(sources.get(default.model, "model").folder(), self.inputs / "model")
        for name, given in zip(ADAPTERS, default.adapters.values(), strict=True):
            shutil.copytree(sources.adapter(given, default.model).folder(), self.inputs / name)
        shutil.copy(SPECS / "ticket-router/four-cases.jsonl", self.inputs / "cases.jsonl")
        shutil.copytree(HARNESS, self.inputs / HARNESS.name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(Path(__file__).with_name("drive.py"), self.inputs)

    def spec(self, scenario):
        reference, *others = self.releases + [ONE_MORE] * (scenario == RELEASE)
        content = {
            "model": "./model",
            "adapters": {name: f"./{name}" for name in ADAPTERS[: 1 + (scenario in (ADAPTER, RELEASE))]},
            "cases": "cases.jsonl",
            "generation": {"max_new_tokens": NEW_TOKENS},
            "checks": ["tokens", "base", "adapter", "greedy"],
            "stress": "none",
            "device": "cpu",
            "reference": {"engine": "hf", "packages": STACK | {"transformers": reference}},
            "matrix": [{"engine": "hf", "packages": STACK | {"transformers": others}}],
        }
        (self.inputs / "matrix.yaml").write_text(yaml.safe_dump(content))
        return self.inputs / "matrix.yaml"

    def cells(self):
        """For a baseline: each release, with its scenarios and their adapters. It is spared all that is not new."""
        for release in self.releases:
            yield release, {FIRST: ADAPTERS[:1], RERUN: ADAPTERS[:1], ADAPTER: ADAPTERS[1:]}
        yield ONE_MORE, {RELEASE: ADAPTERS}

    def drive(self, out, adapters):
        """The arguments for a baseline's Python."""
        return [os.fspath(self.inputs / "drive.py"), os.fspath(out), str(NEW_TOKENS), *adapters]


def requirements(release):
    return [f"{name}=={version}" for name, version in (STACK | {"transformers": release}).items()]
