"""SGLang, through its offline `Engine` class."""

from __future__ import annotations

import inspect
import itertools
from typing import Any

import sglang

from lora_parity_harness.engines.base import (
    BEAM_SETTINGS,
    IDLE_SETTINGS,
    HasTokenizer,
    Lacking,
    Prompt,
    Refusal,
    chat_ids,
    description,
    portable,
    release,
    sampling_settings,
    scored,
    translate,
)
from lora_parity_harness.engines.settings import check_tokenizer
from lora_parity_harness.engines.sglang_arguments import GENERATION_NAMES, arguments, given_at_start, refusal, slots
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup

BEAM_NAMES = {"max_new_tokens": "max_new_tokens", "num_beams": "beam_width"}


class Sglang(HasTokenizer):
    def __init__(self, setup: Setup) -> None:
        chosen = arguments(setup)
        self.calls: dict[str, Any] = {"start": portable(chosen, setup)}
        self.engine = sglang.Engine(**chosen)
        self.manager = getattr(self.engine, "tokenizer_manager", None)
        self.tokenizer = self.manager.tokenizer if self.manager else self.engine.get_tokenizer()
        check_tokenizer(setup, self.tokenizer)
        self.fixed = given_at_start(setup)
        self.slots: int = 0 if self.fixed else slots(chosen)
        self.caches_prefixes = not chosen.get("disable_radix_cache") and release("sglang") >= (0, 4, 5, 3)
        self.numbers = itertools.count(1)
        self.names: dict[str | None, str | None] = {None: None}
        self.names.update(self.fixed.items())
        self.adapter: str | None = None

    def describe(self) -> dict[str, Any]:
        dtype = self.manager.model_config.dtype if self.manager else None
        return description(self.tokenizer, dtype, self.engine.get_server_info().get("attention_backend"))

    def use_adapter(self, folder: str | None) -> None:
        self._name(folder)
        self.adapter = folder

    def unload(self, folder: str) -> None:
        self.engine.unload_lora_adapter(self.names.pop(folder))

    def replace(self, old: str, new: str) -> None:
        name = str(self.names[old])
        self.unload(old)
        self._load(new, name)

    def forget(self) -> None:
        if self.caches_prefixes:
            self.engine.flush_cache()

    def _name(self, folder: str | None) -> str | None:
        if folder is not None and folder not in self.names:
            self._load(folder, f"adapter-{next(self.numbers)}")
        return self.names[folder]

    def _load(self, folder: str, name: str) -> None:
        if self.fixed:
            raise Lacking("this SGLang release can't load an adapter while it runs")
        result = self.engine.load_lora_adapter(name, folder)
        if not result.success:
            raise refusal(result.error_message)
        self.names[folder] = name

    def _run(self, prompts: list[Prompt], settings: dict[str, Any], **request: Any) -> Any:
        names = [self._name(folder) for _, folder in prompts]
        self.calls["generate"] = dict(settings)
        if any(names):
            request["lora_path"] = names
        return self.engine.generate(input_ids=[ids for ids, _ in prompts], sampling_params=settings, **request)

    def tokenize(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        if not isinstance(prompt, str):
            return chat_ids(self.tokenizer, prompt)
        # The logprobs are the one place where the engine says which ids it made of the text.
        settings = {"temperature": 0, "max_new_tokens": 1}
        output = self.engine.generate(prompt, settings, return_logprob=True, logprob_start_len=0)
        return [entry[1] for entry in output["meta_info"]["input_token_logprobs"]]

    def score(self, ids: list[int]) -> Item:
        request = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": TOP_TOKENS}
        meta = self._run([(ids, self.adapter)], {"temperature": 0, "max_new_tokens": 1}, **request)[0]["meta_info"]
        return _scored(meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) > 1:
            return self._beam_search(ids, settings)
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[Prompt], settings: dict[str, Any]) -> list[Item]:
        named = {"temperature": 0, **translate(settings, GENERATION_NAMES, IDLE_SETTINGS + BEAM_SETTINGS, "SGLang")}
        outputs = self._run(prompts, named, return_logprob=True, top_logprobs_num=TOP_TOKENS)
        steps = [
            (out["meta_info"]["output_token_logprobs"], out["meta_info"]["output_top_logprobs"]) for out in outputs
        ]
        return [{"ids": [entry[1] for entry in chosen], **_scored(chosen, tops)} for chosen, tops in steps]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        named = sampling_settings(settings, GENERATION_NAMES, "SGLang")
        outputs = self._run([(ids, self.adapter)] * draws, named, return_logprob=True)
        return [output["meta_info"]["output_token_logprobs"][0][1] for output in outputs]

    def _beam_search(self, ids: list[int], settings: dict[str, Any]) -> Item:
        from sglang.srt.sampling.sampling_params import SamplingParams

        if "beam_width" not in inspect.signature(SamplingParams).parameters:
            raise Refusal("this SGLang release has no beam search")
        named = translate(settings, BEAM_NAMES, IDLE_SETTINGS, "SGLang's beam search")
        try:
            (output,) = self._run([(ids, self.adapter)], {"temperature": 0, **named})
        except ValueError as error:
            raise Refusal(f"SGLang refuses beam search: {error}") from error
        return {"ids": list(output["output_ids"])}


def _scored(chosen: list[Any], tops: list[Any]) -> Item:
    """SGLang gives (logprob, id, text) for each token."""
    return scored((entry[0], [(other[1], other[0]) for other in top]) for entry, top in zip(chosen, tops))


start = Sglang
