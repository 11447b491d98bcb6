"""Scores of an imagined model, with rounding noise of the size that real ones have, to test the statistics."""

import numpy as np

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.core.engines import ENGINES
from lora_parity_harness.protocol import Record

NOISE = {"float32": 1e-5, "float16": 0.006, "bfloat16": 0.05}
PLAIN = {"r": 8, "lora_alpha": 16}
VARIED = 16


class Model:
    """The cases share a template, whose rounding errors repeat. A strong adapter's effect saturates with its scale."""

    def __init__(self, seed=0, effect=0.12, cases=8, tokens=40, config=PLAIN, noise=1.0, engine="hf"):
        self.engine = ENGINES[engine]
        self.random = np.random.RandomState(seed)
        self.shape = cases + VARIED, tokens
        self.cases, self.config, self.noise = [f"case-{at}" for at in range(cases)], config, noise
        self.ids = self._shared(self.random.randint(10**6, size=(cases + VARIED, tokens + 1)))
        self.base = self._shared(-8 - self.random.exponential(2, self.shape))
        self.effect, self.other = (self._shared(self.random.normal(0, effect, self.shape)) for _ in range(2))
        self.power = 0.7 if effect > 1 else 1

    def _shared(self, values):
        cut = values.shape[1] - 2 * self.shape[1] // 3
        values[: len(self.cases), :cut] = values[0, :cut]
        return values

    def run(self, dtype="float32", scale=1.0, other=0.0, drift=0.0):
        """`other` adds an effect that is not the adapter's, and `drift` an error that grows with position."""
        base = self.base + drift * np.arange(self.shape[1])
        adapted = base + self.effect * scale**self.power + other * self.other
        noise = NOISE[dtype] * self.noise
        base, adapted = (values + self._shared(self.random.normal(0, noise, self.shape)) for values in (base, adapted))
        adapted = adapted if scale else base
        own, varied = slice(len(self.cases)), slice(len(self.cases), None)
        parts = {"again": (base, slice(2))}
        for name, values in {"base_scores": base, "adapter_scores": adapted}.items():
            parts |= {name: (values, own), f"varied_{name}": (values, varied)}
        records = {
            name: Record(
                "ok",
                [{"ids": i.tolist(), "logprobs": v.tolist()} for i, v in zip(self.ids[at], values[at], strict=True)],
                loaded={"dtype": dtype},
            )
            for name, (values, at) in parts.items()
        }
        return Side(records, dtype, {}, self.engine, adapter_config=self.config)

    def against_reference(self, side, **overrides):
        reference = self.run()
        reruns = {side.dtype: self.run(side.dtype)} if side.dtype != "float32" else {}
        return Comparison(reference, side, self.cases, Calibration(reference, reruns, overrides))
