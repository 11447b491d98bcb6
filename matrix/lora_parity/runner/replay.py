"""Which measurements a cell needs. The reference writes the script, and every other run replays it."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import Any

from lora_parity.analysis.script import RecordRequest, Replay, Script
from lora_parity.core.checks import (
    CHECKS,
    greedy_settings,
    needs_weights,
    records_for,
    stressed,
)
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.store import Measured, Recorder
from lora_parity.spec.cases import Case, long_text, varied_texts
from lora_parity_harness.protocol import Record, Request

#: A cell's measurements, under the names that the ladder gives them.
Records = dict[str, Measured]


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
        #: The same, without their keys.
        self._plain: dict[str, Record] = {}

    def _take(self, wanted: RecordRequest) -> Record:
        if wanted.name not in self.records:
            self.records[wanted.name] = self._measure(wanted)
            self._plain[wanted.name] = self.records[wanted.name].record
        return self._plain[wanted.name]

    def _measure(self, wanted: RecordRequest) -> Measured:
        inputs, scores = wanted.inputs, self.records.get("adapter_scores")
        if wanted.from_cases:
            tokens = self._aside("ids of the task", [case.prompt for case in wanted.from_cases])
            if not tokens.record.ok:
                return tokens
            self._check_lengths(wanted.from_cases, tokens.record)
            inputs = _ids(tokens.record)
        if wanted.with_adapter and scores and not (scores.record.ok or scores.record.lacking):
            # Scoring asks nothing but the adapter of an engine, so all else would fail alike.
            return scores
        adapter = self._adapter if wanted.with_adapter else None
        what = wanted.name.replace("_", " ").replace("/", ", ") + (f" ({adapter})" if adapter else "")
        return self._recorder.measure(Request(wanted.measurement, inputs, adapter, wanted.generation), what)

    def _aside(self, what: str, texts: list[Any]) -> Measured:
        """Token ids that are only a means to another measurement."""
        return self._recorder.measure(Request("tokenize", texts), what)

    def _tokenize(self, name: str, cases: Sequence[Case]) -> Record:
        return self._take(RecordRequest(name, "tokenize", [case.prompt for case in cases]))

    def write_script(self) -> Script | Record:
        """The script; or the record that says why there can be none."""
        tokens = self._tokenize("prompt_ids", self._plan.spec.cases)
        if not tokens.ok:
            return tokens
        prompts = _ids(tokens)
        stress_ids = self._stress_script(tokens.loaded.get("positions"))
        if not needs_weights(self._plan.spec.checks):
            return Script(prompts, stress=stress_ids)
        self._check_lengths(self._plan.spec.cases, tokens)
        greedy = self._take(RecordRequest("greedy", "generate", prompts, generation=self._greedy))
        if not greedy.ok:
            return greedy
        varied = _ids(self._aside("ids of the varied texts", varied_texts()).record) if self._plan.coarse else []
        return Script(prompts, greedy.items, varied, stress_ids)

    def _check_lengths(self, cases: Sequence[Case], tokens: Record) -> None:
        """An engine would cut such a case, refuse it or answer nonsense. Scaled RoPE moves the limit."""
        limit, new = tokens.loaded.get("positions"), self._greedy["max_new_tokens"]
        if not limit or self._run is not self._plan.runs[0] or "rope_scaling" in self._run.settings | self._run.options:
            return
        lengths = ((case.id, len(ids)) for case, ids in zip(cases, _ids(tokens), strict=True))
        if long := [f"{name} ({length:,} tokens)" for name, length in lengths if length + new > limit]:
            named = ", ".join(long[:5]) + (f" and {len(long) - 5} more" if long[5:] else "")
            cause = f"too long for the model's {limit:,} positions, with {new} new tokens: {named}."
            raise self._plan.spec.document.error(("cases",), f"{cause} Shorten or remove them: no case is cut.")

    def _stress_script(self, positions: int | None) -> dict[str, list[int]]:
        stress = self._plan.spec.stress
        found = {
            case.id: ids
            for case in stress.cases
            for ids in _ids(self._tokenize(stressed(case.id, "prompt_ids"), [case]))
        }
        fitting = {name: length for name, length in stress.long.items() if positions is None or length < positions}
        for ids in _ids(self._aside("ids of the long text", [long_text()]).record) if fitting else []:
            found |= {name: ids[:length] for name, length in fitting.items()}
        return found

    def replay(self, script: Script, checks: Sequence[str]) -> None:
        """Each check whose own record is needed says what to measure, and each request has its turn."""
        run, needed = self._run, records_for(checks)
        calibrates = run.rerun or run is self._plan.runs[0]
        replay = Replay(
            self._plan.spec, script, self._plain, run.generation, self._greedy, run.device, run.coarse, calibrates
        )
        modules = (row.load() for row in CHECKS.values() if row.records[-1] in needed)
        requests = [module.requests(replay) for module in modules if hasattr(module, "requests")]
        for wanted in heapq.merge(*requests, key=lambda request: request.turn):
            self._take(wanted)
