"""`greedy`: the same prompt ids must be continued alike. A flip between two near-tied tokens is no fault."""

from lora_parity.analysis.causes.evidence import (
    Evidence,
    not_a_number,
    one_sided_default,
    other_stop,
    repeated_token,
    varies,
)
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.results.model import Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.requests import GenerateRequest, text_prompts


def questions(replay: Replay) -> Asking[None]:
    prompts = text_prompts(replay.script.prompts)
    yield from replay.ask("greedy", GenerateRequest(prompts, replay.adapter, replay.greedy))


def check(comparison: Comparison) -> Finding:
    tolerance = comparison.tolerance()
    flips = comparison.flips(comparison.paired("greedy"))
    distance = flips.distance()
    finding = distance.finding(tolerance, "decoding", flips.figures())
    if not flips.faults:
        # With no shared logprob, the ids have said all that there is to say.
        return finding if distance.tokens or distance.broken else Finding("agree", figures=finding.figures)
    if flips.hidden and not comparison.in_float32 and finding.status != "differs":
        return coded_finding("inconclusive", "answers_unsure", finding.figures, **flips.fields())
    return coded_finding("differs", "answers", finding.figures, **flips.fields())


def cause(evidence: Evidence) -> Diagnosis | None:
    comparison = evidence.comparison
    flips = comparison.flips(comparison.paired("greedy"))
    found = (
        not_a_number(evidence, "greedy")
        or repeated_token(evidence)
        or other_stop(evidence, flips.faults)
        or one_sided_default(evidence, flips, ["max_new_tokens"])
        or varies(evidence, "greedy")
    )
    scored = evidence.agrees("adapter") or ("adapter" not in evidence.findings and evidence.agrees("base"))
    return (
        coded_cause("decoding") if not found and scored and flips.distance().exceeds(comparison.tolerance()) else found
    )
