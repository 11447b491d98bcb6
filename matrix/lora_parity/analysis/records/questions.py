"""The one way in which analysis gets the records that it wants, without starting an engine itself.

A function that needs a record is a generator. It yields a `Question`, and is sent the `Record` that answers it:

    def base_logprobs(prompts) -> Asking[Sequence[Item]]:
        record = yield Question("base_scores", ScoreRequest(prompts))
        return record.items

One such function calls another with `yield from`. At the top, `answered` runs it with whatever can supply records.
"""

import heapq
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest

T = TypeVar("T")


@dataclass(frozen=True)
class ReferenceRun:
    """The reference once more, perhaps in another dtype."""

    dtype: str
    #: Whether an engine that is started anew must compute the answers, even if the first start has given them.
    new_start: bool = False
    eager_attention: bool = False
    #: The number of bits to round its weights to, as a quantisation would.
    bits: int | None = None


@dataclass(frozen=True)
class CellRun:
    """The run of one of the cells that are being judged."""

    #: The cell's place among them.
    number: int
    #: Whether its engine must run the model's blocks one by one, where it would otherwise compile them.
    uncompiled: bool = False


@dataclass(frozen=True)
class Question:
    """One record that analysis wants."""

    #: What the record is called among a cell's records, and in the display of progress.
    name: str
    request: AnyRequest
    #: Of several questions that wait, the one with the lowest turn is asked first.
    turn: int = 0
    #: The run that is to answer. None stands for the run that is being measured.
    run: ReferenceRun | CellRun | None = None
    #: Whether the record is only a means to another one. It is then not kept among the cell's records.
    aside: bool = False


#: A computation that asks questions, and ends with a T. A record that could not be had is not `ok`.
Asking = Generator[Question, Record, T]


def answered(asking: Asking[T], answer: Callable[[Question], Record]) -> T:
    """Answers each of a computation's questions, and returns its result."""
    try:
        question = next(asking)
        while True:
            question = asking.send(answer(question))
    except StopIteration as end:
        result: T = end.value
        return result


def in_turn(askings: Sequence[Asking[T]]) -> Asking[list[T]]:
    """Joins several computations into one that asks their questions by turn. It returns their results, in order.

    Questions for one engine then follow each other, so that the engine has to start only once.
    """
    results: dict[int, T] = {}
    waiting: list[tuple[int, int, Question]] = []

    def resume(number: int, record: Record | None) -> None:
        asking = askings[number]
        try:
            question = next(asking) if record is None else asking.send(record)
        except StopIteration as end:
            results[number] = end.value
        else:
            heapq.heappush(waiting, (question.turn, number, question))

    for number in range(len(askings)):
        resume(number, None)
    while waiting:
        _, number, question = heapq.heappop(waiting)
        record = yield question
        resume(number, record)
    return [results[number] for number in range(len(askings))]
