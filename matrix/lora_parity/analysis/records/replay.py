"""How the checks ask one run for its records of the script."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lora_parity.analysis.records.questions import Asking, Question, ReferenceRun
from lora_parity.analysis.records.script import Script
from lora_parity.core.checks import VARIED, stressed
from lora_parity.spec.cases import Case
from lora_parity.spec.load import Spec
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest, Prompt, ScoreRequest, TokenizeRequest, text_prompts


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
class Replay:
    """One run going through the script with one adapter. Each check's `questions` asks through it, turn by turn."""

    spec: Spec
    script: Script
    #: The adapter's name. It is None where the spec has no adapter.
    adapter: str | None
    #: The run's own generation settings, and those with which the script was written.
    generation: dict[str, Any]
    greedy: dict[str, Any]
    device: str
    #: Whether the run may be in half precision, and so is to score the varied texts too.
    coarse: bool = False
    #: Whether tolerances are measured on this run.
    calibrates: bool = False
    #: Raises InputError if any of these cases, whose ids are in the record, is too long for the model.
    check_lengths: Callable[[Sequence[Case], Record], None] | None = None
    #: Whether a chat is given as such beside its ids, so that a server can answer through its chat route.
    with_chats: bool = False
    #: The run that answers, unless it is the one that is being measured.
    run: ReferenceRun | None = None
    #: The answers so far, by name.
    records: dict[str, Record] = field(default_factory=dict)

    def ask(self, name: str, request: AnyRequest, turn: Turn = Turn.ADAPTER) -> Asking[Record]:
        """Returns the record of that name, and asks for it unless it is there already."""
        if name not in self.records:
            self.records[name] = yield Question(name, request, turn, self.run)
        return self.records[name]

    @property
    def prompts(self) -> list[Prompt]:
        """The prompt of each case, to be continued."""
        prompts = []
        for case, ids in zip(self.spec.cases, self.script.prompts, strict=True):
            chat = case.prompt if self.with_chats and not isinstance(case.prompt, str) else None
            prompts.append(self.script.chats.prompt(ids) if case.images else Prompt(ids, chat=chat))
        return prompts

    def ask_for_ids(self) -> Asking[Record]:
        """Returns the record of the ids that the run makes of each case."""
        request = TokenizeRequest([case.sent for case in self.spec.cases])
        return (yield from self.ask("prompt_ids", request, Turn.TOKENIZER))

    def ask_scores(self, name: str, adapter: str | None, turn: Turn, *, varied: bool) -> Asking[None]:
        """Asks for the scores of the script and, with `varied`, for those of the varied texts."""
        yield from self.ask(name, ScoreRequest(self.script.chats.prompts(self.script.sequences), adapter), turn)
        if varied and self.script.varied:
            yield from self.ask(VARIED[name], ScoreRequest(text_prompts(self.script.varied), adapter), turn)

    def ask_stress_scores(self, name: str, adapter: str | None, turn: Turn) -> Asking[None]:
        """Asks for the scores of each stress case. Each has a record of its own, since it may kill the engine."""
        for case, ids in self.script.stress.items():
            yield from self.ask(stressed(case, name), ScoreRequest(text_prompts([ids]), adapter), turn)
