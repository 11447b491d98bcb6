"""`lora_parity.live` without torch. tests/integration has it in a real trainer, against real servers."""

import math
import random
import subprocess
import sys
from pathlib import Path

import pytest

from lora_parity.core.tolerances import DEFAULT_LIMITS
from lora_parity.live import compare
from lora_parity.live.explaining import ScoredRollouts
from lora_parity.live.server import Rollout
from lora_parity.live.verdict import LIVE_CAUSES

ROOT = Path(__file__).resolve().parents[2]
POSITIONS, VOCABULARY, TOP = 48, 20, 5


def test_it_imports_nothing_beyond_the_standard_library():
    code = f"import sys; sys.path += {[str(ROOT / 'matrix'), str(ROOT / 'harness')]}; import lora_parity.live"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], check=True)


def test_every_cause_is_in_the_docs():
    page = (ROOT / "docs/swaps.md").read_text("utf-8")
    assert [kind for kind in LIVE_CAUSES if f"`{kind}`" not in page] == []


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"url": "localhost:8000"}, "`url`"),
        ({"prompts": "one text"}, "`prompts`"),
        ({"prompts": []}, "`prompts`"),
        ({"temperature": -1}, "`temperature`"),
        ({"new_tokens": 0}, "`new_tokens`"),
    ],
)
def test_a_wrong_argument_is_named(wrong, named):
    with pytest.raises(ValueError, match=named):
        compare(None, None, **{"url": "http://127.0.0.1:1/v1", "served_as": "a", "prompts": ["a"], **wrong})


class Logits:
    """Stands in for a model. Its weights are a scale and a step back in training, and each pass is rounded anew."""

    def __init__(self, seed, noise, update):
        self.random, self.noise = random.Random(seed), noise
        self.base, self.effect, self.step = self.drawn(2), self.drawn(1), self.drawn(update)

    def drawn(self, size):
        return [[self.random.gauss(0, size) for _ in range(VOCABULARY)] for _ in range(POSITIONS)]

    def rows(self, temperature=1.0, scale=1.0, back=0, kept=VOCABULARY):
        rows = []
        for values in zip(self.base, self.effect, self.step, self.drawn(self.noise), strict=True):
            row = [(a + math.tanh(scale * b) + back * c + d) / temperature for a, b, c, d in zip(*values, strict=True)]
            total = math.log(sum(map(math.exp, sorted(row)[-kept:])))
            rows.append([logit - total for logit in row])
        return rows

    def scaled(self, factor):
        return {"scale": factor}

    def logprobs(self, rollouts, temperature, weights=None):
        rows = self.rows(temperature, **weights or {})
        return [[row[token] for token in tokens] for row, tokens in zip(rows, rollouts[0].candidates, strict=True)]


def explained(seed, dtype, update=0.1, **served):
    model = Logits(seed, noise={"float32": 1e-6, "bfloat16": 0.015}[dtype], update=update)
    candidates = [dict(sorted(enumerate(row), key=lambda pair: pair[1])[-TOP:]) for row in model.rows(**served)]
    scored = ScoredRollouts(model, [Rollout([1], [2] * POSITIONS, candidates)], 1.0)
    limits = DEFAULT_LIMITS[dtype]
    explanation = scored.best_explanation({"earlier weights": [{"back": 1}]}, limits, limits)
    return explanation and explanation.cause


@pytest.mark.parametrize("update", [0, 0.001, 0.01, 0.1])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_is_never_given_a_cause(dtype, update):
    assert [seed for seed in range(15) if explained(seed, dtype, update)] == []


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("served", "kind", "fields"),
    [
        ({"back": 1}, "stale_adapter", {}),
        ({"scale": 0}, "adapter_ignored", {}),
        ({"scale": 0.35}, "adapter_scaled", {"factor": 0.35}),
        ({"scale": 2}, "adapter_scaled", {"factor": 2}),
        ({"temperature": 0.7}, "logprobs_temperature", {"served": 0.7, "trained": 1}),
        ({"temperature": 0.7, "kept": TOP}, "logprobs_temperature", {"served": 0.7, "trained": 1}),
    ],
)
def test_each_fault_is_told_from_the_others(dtype, served, kind, fields):
    for seed in range(3):
        cause = explained(seed, dtype, **served)
        assert (cause.kind, {name: cause.fields[name] for name in fields}) == (kind, pytest.approx(fields, rel=0.03))


def test_logprobs_after_top_k_are_named():
    assert explained(0, "float32", kept=TOP).kind == "logprobs_truncated"
