"""Small records for the tests of checks and searches."""

from lora_parity.checks.sides import Comparison, Side
from lora_parity_harness.protocol import Record

CASES = ["one", "two"]


def scores(shift=0.0):
    return [{"logprobs": [-1.0 - shift, -2.0 - shift, -3.0 - shift]} for _ in CASES]


def output(ids, logprob=-0.1, rivals=()):
    """A generated item. `rivals` are (id, logprob) alternatives at each position."""
    top = [[[token, logprob], *map(list, rivals)] for token in ids]
    return {"ids": ids, "text": str(ids), "logprobs": [logprob] * len(ids), "top": top}


def side(dtype="float32", loaded=None, settings=None, **changes):
    """A healthy side. Each change is a record, or its items."""
    items = {
        "prompt_ids": [{"ids": [1, 2], "file_ids": [1, 2]} for _ in CASES],
        "base_scores": scores(),
        "adapter_scores": scores(1.0),
        "greedy": [output([5, 6]) for _ in CASES],
        "generation": [{"ids": [5, 6], "text": "a"} for _ in CASES],
        "text": [{"text": "hello"} for _ in CASES],
    } | changes
    records = {
        name: value if isinstance(value, Record) else Record("ok", value, loaded={"dtype": loaded or dtype})
        for name, value in items.items()
    }
    return Side(records, dtype, settings or {"max_new_tokens": 2})


def against_healthy(candidate):
    return Comparison(side(), candidate, CASES)
