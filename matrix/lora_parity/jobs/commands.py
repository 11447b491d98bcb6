"""The command line that shows a search's finding again."""

from __future__ import annotations

import shlex

from lora_parity.jobs.lab import Lab
from lora_parity.jobs.symptoms import Difference
from lora_parity.results.searches import CRASH


def command(lab: Lab, job: str, difference: Difference, *arguments: str) -> str:
    plan = lab.plan
    words = ["lora-parity", job, str(plan.spec.document.path), *arguments]
    words += ["--on", CRASH] if difference.check == CRASH else ["--check", difference.check]
    if len(plan.adapters) > 1:
        words += ["--adapter", str(difference.adapter)]
    if plan.spec.file.device != "auto":
        words += ["--device", plan.device]
    return shlex.join(words)
