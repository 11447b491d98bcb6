"""Small records for the tests of checks and searches."""

import pytest

from lora_parity.analysis.causes.evidence import Evidence
from lora_parity.analysis.records.questions import answered
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.diagnosis import diagnose
from lora_parity_harness.protocol import Record

CASES = ["one", "two"]
CHECKS = ["tokens", "base", "adapter", "greedy", "generation", "text"]


def scores(shift=0.0):
    return [{"logprobs": [-1.0 - shift, -2.0 - shift, -3.0 - shift]} for _ in CASES]


def output(ids, logprob=-0.1, rivals=()):
    """A generated item. `rivals` are (id, logprob) alternatives at each position."""
    top = [[[token, logprob], *map(list, rivals)] for token in ids]
    return {"ids": ids, "text": str(ids), "logprobs": [logprob] * len(ids), "top": top}


def batch(**changed):
    """Each keyword is a way of sending a prompt, with the output that it ends in."""
    ways = dict.fromkeys(("repeated", "together", "crowded", "mixed", "cached", "reloaded"), output([5, 6])) | changed
    return [{way: [[output([5, 6]), sent]] for way, sent in ways.items()}]


def side(dtype="float32", loaded=None, settings=None, facts=None, **changes):
    """A healthy side. Each change is a record, or its items. `facts` are more of what was loaded."""
    items = {
        "prompt_ids": [{"ids": [1, 2], "file_ids": [1, 2]} for _ in CASES],
        "base_scores": scores(),
        "adapter_scores": scores(1.0),
        "greedy": [output([5, 6]) for _ in CASES],
        "generation": [{"ids": [5, 6], "text": "a"} for _ in CASES],
        "text": [{"text": "hello"} for _ in CASES],
        "scored_twice": scores(1.0),
        "batch": batch(),
    } | changes
    facts = {"dtype": loaded or dtype, "bos_token_id": 1} | (facts or {})
    records = {
        name: value if isinstance(value, Record) else Record("ok", value, loaded=facts) for name, value in items.items()
    }
    return Side(records, dtype, settings or {"max_new_tokens": 2})


def without_questions(asking):
    """The result of a piece of analysis that must need no further record."""
    return answered(asking, lambda question: pytest.fail(f"it asks for {question.name}"))


def diagnosed(comparison, findings, trial=None):
    """`trial` is a plain function from changes of the adapter's config to the reference's side with them."""

    def asking_trial(changes):
        yield from ()
        return trial(changes)

    return without_questions(diagnose(Evidence(comparison, findings, trial and asking_trial)))


def against_healthy(candidate):
    return Comparison(side(), candidate, CASES)
