"""What llama.cpp's server and Ollama's have in common. Both serve a GGUF file, and neither scores a prompt."""

from __future__ import annotations

import math
import os
import re
import tempfile
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType
from typing import Any

from lora_parity_harness.engines.base import Lacking, LoadedEngine, Refusal, RoutedPrompt
from lora_parity_harness.engines.generation import uses_beams
from lora_parity_harness.engines.gguf_contents import GgufModel, precision_of
from lora_parity_harness.engines.recording import ScoredPosition, scored
from lora_parity_harness.engines.spec_settings import checked_settings
from lora_parity_harness.protocol import Item, Setup, coarsest
from lora_parity_harness.requests import AnyRequest, Prompt, SampleRequest, TraceRequest
from lora_parity_harness.shimmed import SETUP_VARIABLE

#: The logprob of a token if the server tells it, and the likeliest tokens at its position.
Step = tuple["float | None", Sequence[tuple[int, float]]]
#: The number of requests that are sent at once. llama.cpp's server has as many slots by default.
MOST_AT_ONCE = 4
LACKS: Mapping[type[AnyRequest], str] = {
    SampleRequest: "this tool doesn't hold this server's sampling against the reference's",
    TraceRequest: "this server doesn't show its layers",
}


def scratch_folder() -> Path:
    """Returns a new folder on the cache's disk, which is deleted when the engine has ended."""
    return Path(tempfile.mkdtemp(dir=Path(os.environ[SETUP_VARIABLE]).parent))


def failed_assertion(log: str) -> str | None:
    """Returns the last assertion that failed in a server's log. The lines after it are only a backtrace."""
    assertions = re.findall(r"GGML_ASSERT\(.*\) failed", log)
    return assertions[-1] if assertions else None


def thread_count() -> str | None:
    """Returns the number of threads for a server on the CPU. On a GPU it is None, and the server chooses.

    Its threads spin while they wait for each other, which takes a hundred times as long on cores that are shared.
    """
    shares_cores = os.environ.get("OMP_WAIT_POLICY") == "PASSIVE"
    return "1" if shares_cores else os.environ.get("OMP_NUM_THREADS")


class GgufServer(LoadedEngine):
    """A server of one GGUF model. Its subclass sets `model` and `context` as it starts."""

    lacks = MappingProxyType(LACKS)
    model: GgufModel
    #: The number of tokens that a prompt and its answer may have.
    context: int

    def __init__(self, setup: Setup, name: str) -> None:
        super().__init__()
        checked_settings(setup, ["quantization"], name)
        self.setup = setup
        self.adapter: str | None = None

    @abstractmethod
    def server_facts(self) -> dict[str, Any]:
        """Returns its `cache_types`, whether it `adds_bos`, its `stop_ids`, and its `defaults` for generating."""

    @abstractmethod
    def steps(self, ids: list[int]) -> list[Step]:
        """Returns a step for each token but the first, as far as the server can be given the tokens before it."""

    @abstractmethod
    def answer(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        """Returns what `generate` does, for a prompt whose ids the model has."""

    def describe(self) -> dict[str, Any]:
        facts = {**self.model.facts(), **self.server_facts(), "context": self.context}
        cache_precisions = [precision_of({name.upper(): 1}) for name in facts["cache_types"]]
        return {
            "versions": {},
            "dtype": None,
            "attention": None,
            "tokenizer": None,
            "bos_token_id": self.model.bos_id,
            "precision": coarsest([self.model.precision, *cache_precisions]),
            "gguf": facts,
        }

    def spell(self, ids: list[int]) -> str:
        return self.model.spell(ids)

    def decode(self, ids: list[int]) -> str:
        return self.spell([token for token in ids if token not in self.model.special_ids and token < len(self.model)])

    def score(self, prompt: Prompt) -> Item:
        """Scores each token as the next one after those before it. The server's cache keeps what it has computed."""
        self._refuse_unknown_ids(prompt)
        # One place in the context is kept for the token that is generated.
        steps = self.steps(prompt.ids[: self.context - 1])
        steps += [(None, ())] * (len(prompt.ids) - 1 - len(steps))
        positions: list[ScoredPosition] = [(math.nan if logprob is None else logprob, top) for logprob, top in steps]
        item = scored(positions)
        unscored = [position for position, (logprob, _) in enumerate(steps) if logprob is None]
        if unscored:
            item["unscored"] = unscored
        return item

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        if uses_beams(settings):
            raise Refusal("this server has no beam search")
        self._refuse_unknown_ids(prompt)
        return self.answer(prompt, settings)

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
            return list(pool.map(lambda routed: self.generate(routed.prompt, settings), prompts))

    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        raise Lacking(LACKS[SampleRequest])

    def _refuse_unknown_ids(self, prompt: Prompt) -> None:
        highest_id = max(prompt.ids)
        if highest_id >= len(self.model):
            reason = (
                f"the prompt has the token id {highest_id}, and the GGUF's vocabulary ends at {len(self.model) - 1}"
            )
            raise Refusal(reason) if self.adapter else Lacking(reason)
