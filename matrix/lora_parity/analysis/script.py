"""The token ids that the reference settles and every other run replays, and what checks ask to have measured."""

import enum
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lora_parity.core.checks import VARIED, stressed
from lora_parity.spec.cases import Case
from lora_parity.spec.load import Spec
from lora_parity_harness.protocol import Item, Measurement, Record

#: More than one block of any engine's prefix cache.
CACHED_TOKENS = 136
#: The places in the script at which the next token is sampled.
SAMPLED_PLACES = 3


@dataclass(frozen=True)
class Script:
    prompts: list[list[int]]
    #: The reference's greedy output for each prompt. There is none where no check needs weights.
    outputs: Sequence[Item] = field(default_factory=list)
    #: The built-in varied texts, where some run may be in half precision.
    varied: list[list[int]] = field(default_factory=list)
    #: The stress cases that the reference could tokenize, and that the model has room for.
    stress: dict[str, list[int]] = field(default_factory=dict)
    #: The reference's own scores of it, by their record's name, once it has them.
    scores: Mapping[str, Sequence[Item]] = field(default_factory=dict)

    def first(self, count: int) -> "Script":
        """With only so many of the cases and of the varied texts, and no stress case."""
        return Script(self.prompts[:count], self.outputs[:count], self.varied[:count], {}, self.scores)

    @cached_property
    def sequences(self) -> list[list[int]]:
        return [
            ids + (output or {}).get("ids", []) for ids, output in itertools.zip_longest(self.prompts, self.outputs)
        ]

    def of_all_lengths(self, count: int) -> list[list[int]]:
        """Prompts from the shortest to the longest, so that a batch of them needs padding."""
        ordered = sorted(self.prompts, key=len)
        places = {round(step * (len(ordered) - 1) / (count - 1)) for step in range(count)}
        return [ordered[at] for at in sorted(places)]

    def cacheable(self, limit: int) -> list[int]:
        """The prompts on end."""
        return list(itertools.islice(itertools.cycle(itertools.chain(*self.prompts)), min(CACHED_TOKENS, limit)))

    def least_sure(self) -> list[list[int]]:
        """The prefixes after which the reference was least sure, since there a sampler has the most to get wrong."""
        doubts = {
            tuple(ids + output["ids"][:at]): top[0][1] if top else 0
            for ids, output in zip(self.prompts, self.outputs, strict=True)
            for at, top in enumerate(output.get("top") or [None])
        }
        return [list(ids) for ids in sorted(doubts, key=doubts.__getitem__)[:SAMPLED_PLACES]]


class Turn(enum.IntEnum):
    """When a request is made.

    All that uses the adapter stays together, since changing adapters can mean loading the model again. What is
    likeliest to kill an engine comes late, since that ends the adapter's measurements.
    """

    TOKENIZER = enum.auto()
    ADAPTER = enum.auto()
    RISKY = enum.auto()
    STRESS = enum.auto()
    BASE_MODEL = enum.auto()


@dataclass(frozen=True)
class RecordRequest:
    name: str
    measurement: Measurement
    inputs: list[Any]
    turn: Turn = Turn.ADAPTER
    generation: dict[str, Any] = field(default_factory=dict)
    #: Where they are given, the inputs are the run's own ids of these cases.
    from_cases: Sequence[Case] = ()

    @property
    def with_adapter(self) -> bool:
        return self.turn != Turn.BASE_MODEL and self.measurement not in ("tokenize", "decode")


@dataclass(frozen=True)
class Replay:
    """What a check's `requests` goes by. It yields them in the order of their turns."""

    spec: Spec
    script: Script
    #: The run's records so far, which include those that the check has just asked for.
    records: Mapping[str, Record]
    #: The run's own settings, and those with which the script was written.
    generation: dict[str, Any]
    greedy: dict[str, Any]
    device: str
    #: Whether the run may be in half precision, and whether tolerances are measured on it.
    coarse: bool
    calibrates: bool

    def scores(self, name: str, turn: Turn, *, varied: bool) -> Iterator[RecordRequest]:
        yield RecordRequest(name, "score", self.script.sequences, turn)
        if varied and self.script.varied:
            yield RecordRequest(VARIED[name], "score", self.script.varied, turn)

    def on_stress_cases(self, name: str, measurement: Measurement, turn: Turn = Turn.STRESS) -> Iterator[RecordRequest]:
        for case, ids in self.script.stress.items():
            yield RecordRequest(stressed(case, name), measurement, [ids], turn)
