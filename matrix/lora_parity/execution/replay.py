"""Which measurements a cell needs. The reference writes the script, and every other run replays it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.execution.recorder import Measured, Recorder
from lora_parity.execution.script import CACHED_TOKENS, Script
from lora_parity.ladder import AGAIN, OWN_OUTPUT, VARIED, greedy_settings, needs_weights, records_for, stressed
from lora_parity.plan import Plan, Run
from lora_parity.spec.builtin import long_text, varied_texts
from lora_parity.spec.cases import Case
from lora_parity_harness.protocol import Measurement, Record, Request

#: A cell's measurements, under the names that the ladder gives them.
Records = dict[str, Measured]

DEFAULT_SAMPLES = 512
#: Draws to an input. The engine shows its progress after each.
DRAWS = 64
SCORED_AGAIN = 4


@dataclass(frozen=True)
class BatchSize:
    prompts: int
    new_tokens: int
    #: Other requests at the same time: more than the engines run at once on that device.
    crowd: int


BATCH_SIZES = {"cpu": BatchSize(3, 3, 20), "cuda": BatchSize(16, 16, 1100)}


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
        scores = self.records.get("adapter_scores")
        if adapted and scores and not (scores.record.ok or scores.record.lacking):
            # Scoring asks nothing but the adapter of an engine, so all else would fail alike.
            self.records.setdefault(name, scores)
        if name not in self.records:
            request = Request(measurement, inputs, self._adapter if adapted else None, generation)
            about = f" ({self._adapter})" if self._adapter and adapted else ""
            self.records[name] = self._recorder.measure(request, name.replace("_", " ").replace("/", ", ") + about)
        return self.records[name].record

    def _aside(self, what: str, texts: list[Any]) -> Record:
        """Token ids that are only a means to another measurement."""
        return self._recorder.measure(Request("tokenize", texts), what).record

    def _tokenize(self) -> Record:
        return self._take("prompt_ids", "tokenize", [case.prompt for case in self._plan.spec.cases])

    def write_script(self) -> Script | Record:
        """The script; or the record that says why there can be none."""
        tokens = self._tokenize()
        if not tokens.ok:
            return tokens
        prompts = _ids(tokens)
        stress_ids = self._stress_script(tokens.loaded.get("positions"))
        if not needs_weights(self._plan.spec.checks):
            return Script(prompts, stress=stress_ids)
        self._check_lengths(self._plan.spec.cases, tokens)
        greedy = self._take("greedy", "generate", prompts, adapted=True, **self._greedy)
        if not greedy.ok:
            return greedy
        varied = _ids(self._aside("ids of the varied texts", varied_texts())) if self._plan.coarse else []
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
            for ids in _ids(self._take(stressed(case.id, "prompt_ids"), "tokenize", [case.prompt]))
        }
        fitting = {name: length for name, length in stress.long.items() if positions is None or length < positions}
        for ids in _ids(self._aside("ids of the long text", [long_text()])) if fitting else []:
            found |= {name: ids[:length] for name, length in fitting.items()}
        return found

    def replay(self, script: Script, checks: Sequence[str]) -> None:
        needed = records_for(checks)
        own = self._tokenize() if "prompt_ids" in needed else None
        if "text" in needed:
            self._take("text", "decode", script.sequences)
        # All that uses the adapter stays together, since changing adapters can mean loading the model again.
        if "adapter_scores" in needed:
            self._score("adapter_scores", script)
        if "greedy" in needed:
            self._take("greedy", "generate", script.prompts, adapted=True, **self._greedy)
        if "generation" in needed:
            self._take("generation", "generate", script.prompts, adapted=True, **self._run.generation)
        if own and own.ok and needs_weights(self._plan.spec.checks):
            other = [ids for ids, prompt in zip(_ids(own), script.prompts, strict=True) if ids != prompt]
            if other:
                self._take(OWN_OUTPUT, "generate", other, adapted=True, **self._greedy)
        if "answers" in needed:
            self._answer()
        if "samples" in needed:
            self._sample(script)
        # What is likeliest to kill an engine comes last, since that ends the adapter's measurements.
        if "batch" in needed:
            self._batch(script)
        self._stress(script, needed - {"base_scores"})
        if "base_scores" in needed:
            self._score("base_scores", script)
            self._stress(script, {"base_scores"})

    def _score(self, name: str, script: Script) -> None:
        run, adapted = self._run, name == "adapter_scores"
        calibrates = run.twin or run is self._plan.runs[0]
        self._take(name, "score", script.sequences, adapted=adapted)
        if script.varied and (calibrates or (adapted and run.coarse)):
            self._take(VARIED[name], "score", script.varied, adapted=adapted)
        if calibrates and not adapted:
            shorter = [ids[: max(2, len(ids) - 3)] for ids in script.sequences[:SCORED_AGAIN]]
            self._take(AGAIN, "score", shorter)

    def _stress(self, script: Script, needed: set[str]) -> None:
        prompts = {case.id: case.prompt for case in self._plan.spec.stress.cases}
        for case, ids in script.stress.items():
            if "prompt_ids" in needed and case in prompts:
                self._take(stressed(case, "prompt_ids"), "tokenize", [prompts[case]])
            if "text" in needed:
                self._take(stressed(case, "text"), "decode", [ids])
            for name in needed & VARIED.keys():
                self._take(stressed(case, name), "score", [ids], adapted=name == "adapter_scores")

    def _batch(self, script: Script) -> None:
        size = BATCH_SIZES[self._run.device]
        # A trained adapter is so sure of its own answers that they hide variation, which shows on the prompt.
        self._take("scored_twice", "score", 2 * [max(script.sequences, key=len)], adapted=True)
        new_tokens = min(size.new_tokens, self._greedy["max_new_tokens"])
        positions = next((found.record.loaded.get("positions") for found in self.records.values()), None)
        long = script.cacheable((positions or CACHED_TOKENS + new_tokens) - new_tokens)
        ways = {"prompts": script.of_all_lengths(size.prompts), "long": long, "crowd": size.crowd}
        self._take("batch", "batch", [ways], adapted=True, max_new_tokens=new_tokens)

    def _sample(self, script: Script) -> None:
        spec, settings = self._plan.spec, self._run.generation
        sides = filter(None, [spec.reference, *spec.matrix])
        if not settings.get("do_sample") and any(side.subject.generation.get("do_sample") for side in sides):
            # Only the other side samples.
            settings = settings | {"top_k": 1}
        if settings.get("temperature") == 0:
            settings = settings | {"top_k": 1, "temperature": 1.0}
        if settings.get("min_new_tokens"):
            settings = settings | {"min_new_tokens": 1}
        total = spec.file.samples or DEFAULT_SAMPLES
        draws = [min(DRAWS, total - done) for done in range(0, total, DRAWS)]
        inputs = [{"ids": ids, "draws": n, "part": at} for ids in script.least_sure() for at, n in enumerate(draws)]
        self._take("samples", "sample", inputs, adapted=True, **settings)

    def _answer(self) -> None:
        """From end to end, and so from this run's own ids."""
        task = self._plan.spec.task
        assert task
        if task.match == "choice":
            questions = [{"prompt": case.prompt, "choices": case.choices} for case in task.cases]
            self._take("answers", "choose", questions, adapted=True)
            return
        tokens = self._recorder.measure(Request("tokenize", [case.prompt for case in task.cases]), "ids of the task")
        if not tokens.record.ok:
            self.records["answers"] = tokens
            return
        self._check_lengths(task.cases, tokens.record)
        settings = self._run.generation
        settings = settings | {"do_sample": False} if settings.get("do_sample") else settings
        self._take("answers", "generate", _ids(tokens.record), adapted=True, **settings)
