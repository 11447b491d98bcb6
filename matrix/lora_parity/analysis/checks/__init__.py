"""The checks, one to a module. `LADDER` holds their code, and `core.checks.CHECKS` what other levels know of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lora_parity.analysis.causes.evidence import Evidence, other_settings
from lora_parity.analysis.checks import (
    adapter,
    base,
    batch,
    generation,
    greedy,
    image,
    sampling,
    swap,
    task,
    text,
    tokens,
)
from lora_parity.analysis.records.questions import Asking, in_turn
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.core.checks import CHECKS, records_for
from lora_parity.results.findings import Diagnosis, Finding, Risk


@dataclass(frozen=True)
class Check:
    """The functions that make up a check. Only the first two are required."""

    #: Asks a run for the check's own record, and for any others that help to explain it.
    questions: Callable[[Replay], Asking[None]]
    #: Returns its finding against the reference.
    check: Callable[[Comparison], Finding]
    #: Returns its finding between two runs, either of which may be wrong. Without it, `check` does that too.
    compare: Callable[[Comparison], Finding] | None = None
    #: Returns its finding on one stress case.
    under_stress: Callable[[Comparison], Finding] | None = None
    #: Returns why it differs, if the records in hand show that.
    cause: Callable[[Evidence], Diagnosis | None] | None = None
    #: Where they don't, returns a cause that further records prove.
    cause_by_trial: Callable[[Evidence], Asking[Diagnosis | None]] | None = None
    #: Returns why it is inconclusive, for a check where rounding or too few cases would not be the cause.
    cause_if_inconclusive: Callable[[Evidence], Diagnosis | None] | None = None
    #: Returns the latent risks that only this check can show.
    risks: Callable[[Evidence], list[Risk]] | None = None


LADDER = {
    "tokens": Check(tokens.questions, tokens.check, under_stress=tokens.check, cause=tokens.cause),
    "image": Check(
        image.questions,
        image.check,
        compare=image.compare,
        cause=image.cause,
        cause_if_inconclusive=image.cause_if_inconclusive,
    ),
    "base": Check(
        base.questions, base.check, under_stress=base.under_stress, cause=base.cause, cause_by_trial=base.cause_by_trial
    ),
    "adapter": Check(
        adapter.questions,
        adapter.check,
        compare=adapter.compare,
        under_stress=adapter.under_stress,
        cause=adapter.cause,
        cause_by_trial=adapter.cause_by_trial,
    ),
    "greedy": Check(greedy.questions, greedy.check, cause=greedy.cause),
    "generation": Check(generation.questions, generation.check, cause=generation.cause),
    "text": Check(text.questions, text.check, under_stress=text.check, cause=text.cause),
    "batch": Check(batch.questions, batch.check, compare=batch.compare, cause=batch.cause),
    "swap": Check(
        swap.questions,
        swap.check,
        compare=swap.compare,
        cause=swap.cause,
        cause_if_inconclusive=swap.cause_if_inconclusive,
        risks=swap.risks,
    ),
    "sampling": Check(sampling.questions, sampling.check, cause=sampling.cause),
    "task": Check(task.questions, task.check, cause=other_settings, cause_if_inconclusive=other_settings),
}


def ask_for_records(replay: Replay, checks: Iterable[str]) -> Asking[None]:
    """Asks for every record that these checks read. Each is asked for by the check whose own record it is."""
    needed = records_for(checks)
    owners = [LADDER[name] for name, row in CHECKS.items() if row.records[-1] in needed]
    yield from in_turn([owner.questions(replay) for owner in owners])
