"""Writes the command line that shows a boundary again."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lora_parity.results.searches import CRASH
from lora_parity.runner.plan import Run
from lora_parity.workflows.search.session import SearchSession
from lora_parity.workflows.search.symptoms import Difference


@dataclass(frozen=True)
class BoundarySide:
    """One side of a boundary."""

    #: It is a release or a commit.
    point: str
    run: Run


#: It returns the command for a difference, given the side towards the good end and then that towards the bad end.
RerunCommand = Callable[[BoundarySide, BoundarySide, Difference], str]


def rerun_command(session: SearchSession, job: str, arguments: Sequence[str], difference: Difference) -> str:
    """Returns the command line of `job` that looks for just this difference. `arguments` give its two ends."""
    plan = session.plan
    words = ["lora-parity", job, str(plan.spec.document.path), *arguments]
    if difference.check == CRASH:
        words += ["--on", CRASH]
    else:
        words += ["--check", difference.check]
    if len(plan.adapters) > 1:
        words += ["--adapter", str(difference.adapter)]
    if plan.spec.file.device != "auto":
        words += ["--device", plan.device]
    words += session.reference.subject.command_options
    return shlex.join(words)
