"""SGLang's offline engine, the class `Engine`."""

from __future__ import annotations

import inspect
import itertools
import math
from typing import Any

from lora_parity_harness.engines.base import (
    EngineWithTokenizer,
    Lacking,
    LoadedEngine,
    Refusal,
    RoutedPrompt,
    ServingEngine,
    Swapper,
)
from lora_parity_harness.engines.chats import chat_ids
from lora_parity_harness.engines.generation import (
    IDLE_WHEN_GREEDY,
    IDLE_WITHOUT_SAMPLING,
    sampling_settings,
    translate,
    uses_beams,
)
from lora_parity_harness.engines.recording import ScoredPosition, description, portable, scored
from lora_parity_harness.engines.releases import at_least
from lora_parity_harness.engines.sglang_arguments import (
    adapter_slots,
    arguments,
    flags_for_settings,
    given_at_start,
    require_usual_cache,
)
from lora_parity_harness.engines.sglang_swaps import SglangSwapper
from lora_parity_harness.engines.spec_settings import check_tokenizer
from lora_parity_harness.model_files import model_config
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.requests import Prompt, TextOrChat

GENERATION_NAMES = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
BEAM_NAMES = {"max_new_tokens": "max_new_tokens", "num_beams": "beam_width"}
#: SGLang gives each token as an entry of its logprob, its id and its text. These are the places in that.
LOGPROB = 0
TOKEN_ID = 1


def start(setup: Setup) -> LoadedEngine:
    return Sglang(setup)


def adapter_error(message: str) -> Exception:
    """Returns the exception for an adapter that SGLang did not load. Its "memory pool" is only that of its slots."""
    if "memory" in message.lower() and "pool" not in message:
        return MemoryError(message)
    return Refusal(f"SGLang refuses the adapter: {message}")


class Sglang(EngineWithTokenizer, ServingEngine):
    """Runs `sglang.Engine`, and loads each adapter when it is first used, if the release can."""

    def __init__(self, setup: Setup) -> None:
        import sglang

        super().__init__()
        self.setup = setup
        keywords = arguments(setup)
        self.calls["start"] = portable(keywords, setup)
        self.calls["flags"] = flags_for_settings(setup)
        self.engine = sglang.Engine(**keywords)
        self.manager = getattr(self.engine, "tokenizer_manager", None)
        self.tokenizer = self.manager.tokenizer if self.manager else self.engine.get_tokenizer()
        check_tokenizer(setup, self.tokenizer)
        self.vocabulary_size = model_config(setup.model).get("vocab_size") or math.inf

        #: SGLang's name for each adapter's folder that is loaded.
        self.adapter_names = given_at_start(setup)
        self.loads_later = not self.adapter_names
        self.slots = adapter_slots(keywords) if self.loads_later else 0
        self.caches_prefixes = not keywords.get("disable_radix_cache") and at_least("sglang", "0.4.5.post3")
        self.adapter_numbers = itertools.count(1)
        self.adapter: str | None = None

    def describe(self) -> dict[str, Any]:
        dtype = self.manager.model_config.dtype if self.manager else None
        return description(self.tokenizer, dtype, self.engine.get_server_info().get("attention_backend"))

    def use_adapter(self, folder: str | None) -> None:
        self._adapter_name(folder)
        self.adapter = folder

    def unload(self, folder: str) -> None:
        self.engine.unload_lora_adapter(self.adapter_names.pop(folder))

    def replace(self, old: str, new: str) -> None:
        name = self.adapter_names[old]
        self.unload(old)
        self._load(new, name)

    def swapper(self) -> Swapper:
        if not self.loads_later:
            return super().swapper()
        require_usual_cache(self.setup)
        return SglangSwapper(self.engine, self.adapter_names)

    def forget_prefixes(self) -> None:
        if self.caches_prefixes:
            self.engine.flush_cache()

    def _adapter_name(self, folder: str | None) -> str | None:
        """Returns an adapter's name, and loads it if need be. The base model has None."""
        if folder is None:
            return None
        if folder not in self.adapter_names:
            self._load(folder, f"adapter-{next(self.adapter_numbers)}")
        return self.adapter_names[folder]

    def _load(self, folder: str, name: str) -> None:
        if not self.loads_later:
            raise Lacking("this SGLang release can't load an adapter while it runs")
        result = self.engine.load_lora_adapter(name, folder)
        if not result.success:
            raise adapter_error(result.error_message)
        self.adapter_names[folder] = name

    def _run(self, prompts: list[RoutedPrompt], parameters: dict[str, Any], **keywords: Any) -> Any:
        """Calls `Engine.generate` with these sampling parameters, and returns its output for each prompt."""
        names = [self._adapter_name(routed.adapter) for routed in prompts]
        self.calls["generate"] = dict(parameters)
        if any(names):
            keywords["lora_path"] = names
        sequences = [routed.prompt.ids for routed in prompts]
        return self.engine.generate(input_ids=sequences, sampling_params=parameters, **keywords)

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        if not isinstance(prompt, str):
            return chat_ids(self.tokenizer, prompt)
        # The logprobs are the one place where the engine says which ids it made of the text.
        parameters = {"temperature": 0, "max_new_tokens": 1}
        output = self.engine.generate(prompt, parameters, return_logprob=True, logprob_start_len=0)
        reported_ids = [entry[TOKEN_ID] for entry in output["meta_info"]["input_token_logprobs"]]

        # There it writes 0 for the vocabulary's last id, and for any above it.
        tokenizer_ids: list[int] = self.tokenizer.encode(prompt)
        last_id = self.vocabulary_size - 1
        as_it_would_report = [token if token < last_id else 0 for token in tokenizer_ids]
        return tokenizer_ids if reported_ids == as_it_would_report else reported_ids

    def score(self, prompt: Prompt) -> Item:
        outputs = self._run(
            [RoutedPrompt(prompt, self.adapter)],
            {"temperature": 0, "max_new_tokens": 1},
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=TOP_TOKENS,
        )
        meta_info = outputs[0]["meta_info"]
        return _scored(meta_info["input_token_logprobs"][1:], meta_info["input_top_logprobs"][1:])

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        if uses_beams(settings):
            return self._beam_search(prompt, settings)
        return self.generate_together([RoutedPrompt(prompt, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        translated = translate(settings, GENERATION_NAMES, IDLE_WHEN_GREEDY, "SGLang")
        outputs = self._run(prompts, {"temperature": 0, **translated}, return_logprob=True, top_logprobs_num=TOP_TOKENS)
        items: list[Item] = []
        for output in outputs:
            entries = output["meta_info"]["output_token_logprobs"]
            top_entries = output["meta_info"]["output_top_logprobs"]
            items.append({"ids": [entry[TOKEN_ID] for entry in entries], **_scored(entries, top_entries)})
        return items

    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        translated = sampling_settings(settings, GENERATION_NAMES, "SGLang")
        outputs = self._run([RoutedPrompt(prompt, self.adapter)] * draws, translated, return_logprob=True)
        return [output["meta_info"]["output_token_logprobs"][0][TOKEN_ID] for output in outputs]

    def _beam_search(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        from sglang.srt.sampling.sampling_params import SamplingParams

        if "beam_width" not in inspect.signature(SamplingParams).parameters:
            raise Refusal("this SGLang release has no beam search")
        translated = translate(settings, BEAM_NAMES, IDLE_WITHOUT_SAMPLING, "SGLang's beam search")
        try:
            (output,) = self._run([RoutedPrompt(prompt, self.adapter)], {"temperature": 0, **translated})
        except ValueError as error:
            raise Refusal(f"SGLang refuses beam search: {error}") from error
        return {"ids": list(output["output_ids"])}


def _scored(entries: list[Any], top_entries: list[Any]) -> Item:
    """Returns the item for some tokens, given the entry of each and those of its position's likeliest tokens."""
    positions: list[ScoredPosition] = []
    for entry, top in zip(entries, top_entries):
        candidates = [(candidate[TOKEN_ID], candidate[LOGPROB]) for candidate in top]
        positions.append((entry[LOGPROB], candidates))
    return scored(positions)
