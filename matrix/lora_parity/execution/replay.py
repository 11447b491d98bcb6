"""Which measurements a cell needs. The reference writes the script, and every other run replays it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.execution.recorder import Measured, Recorder
from lora_parity.ladder import OWN_OUTPUT, greedy_settings, needs_weights, records_for
from lora_parity.plan import Plan, Run
from lora_parity_harness.protocol import Measurement, Record, Request

#: A cell's measurements, under the names that the ladder gives them.
Records = dict[str, Measured]


@dataclass(frozen=True)
class Script:
    prompts: list[list[int]]
    continuations: list[list[int]]

    @property
    def sequences(self) -> list[list[int]]:
        return [prompt + more for prompt, more in zip(self.prompts, self.continuations, strict=True)]


def _ids(record: Record) -> list[list[int]]:
    return [item["ids"] for item in record.items]


class CellRecorder:
    def __init__(self, plan: Plan, run: Run, recorder: Recorder, adapter: str | None) -> None:
        self._plan = plan
        self._run = run
        self._recorder = recorder
        self._adapter = adapter
        self._greedy = greedy_settings(plan.runs[0].generation)
        self.records: Records = {}

    def _take(
        self, name: str, measurement: Measurement, inputs: list[Any], *, adapted: bool = False, **generation: Any
    ) -> Record:
        if name not in self.records:
            request = Request(measurement, inputs, self._adapter if adapted else None, generation)
            about = f" ({self._adapter})" if self._adapter and measurement != "tokenize" else ""
            self.records[name] = self._recorder.measure(request, name.replace("_", " ") + about)
        return self.records[name].record

    def _tokenize(self) -> Record:
        return self._take("prompt_ids", "tokenize", [case.prompt for case in self._plan.spec.cases])

    def write_script(self) -> Script | Record:
        """The script; or the record that says why there can be none."""
        tokens = self._tokenize()
        if not tokens.ok:
            return tokens
        prompts = _ids(tokens)
        if not needs_weights(self._plan.spec.checks):
            return Script(prompts, [[] for _ in prompts])
        greedy = self._take("greedy", "generate", prompts, adapted=True, **self._greedy)
        return Script(prompts, _ids(greedy)) if greedy.ok else greedy

    def replay(self, script: Script, checks: Sequence[str]) -> None:
        needed = records_for(checks)
        own = self._tokenize() if "prompt_ids" in needed else None
        if "text" in needed:
            self._take("text", "decode", script.sequences)
        # All that uses the adapter stays together, since changing adapters can mean loading the model again.
        if "adapter_scores" in needed:
            self._take("adapter_scores", "score", script.sequences, adapted=True)
        if "greedy" in needed:
            self._take("greedy", "generate", script.prompts, adapted=True, **self._greedy)
        if "generation" in needed:
            self._take("generation", "generate", script.prompts, adapted=True, **self._run.generation)
        if own and own.ok and needs_weights(self._plan.spec.checks):
            other = [ids for ids, prompt in zip(_ids(own), script.prompts, strict=True) if ids != prompt]
            if other:
                self._take(OWN_OUTPUT, "generate", other, adapted=True, **self._greedy)
        if "base_scores" in needed:
            self._take("base_scores", "score", script.sequences)
