"""vLLM's offline engine, the class `LLM`."""

from __future__ import annotations

import itertools
import os
import re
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
from lora_parity_harness.engines.chats import chat_ids, chat_parts, openai_messages, require_template
from lora_parity_harness.engines.generation import (
    IDLE_WHEN_GREEDY,
    IDLE_WITHOUT_SAMPLING,
    sampling_settings,
    translate,
    uses_beams,
)
from lora_parity_harness.engines.recording import ScoredPosition, description, portable, scored
from lora_parity_harness.engines.releases import at_least, require
from lora_parity_harness.engines.spec_settings import check_tokenizer
from lora_parity_harness.engines.vllm_arguments import ATTENTION_VARIABLE, arguments, expert_layout, flags_for_settings
from lora_parity_harness.engines.vllm_swaps import VllmSwapper, cache_config
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.requests import Prompt, TextOrChat

BEAM_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "beam_width", "length_penalty": "length_penalty"}
#: Until 0.6.2, beam search was a way of sampling.
OLD_BEAM_NAMES = {"num_beams": "best_of", "length_penalty": "length_penalty", "early_stopping": "early_stopping"}


def start(setup: Setup) -> LoadedEngine:
    return Vllm(setup)


class Vllm(EngineWithTokenizer, ServingEngine):
    """Runs `vllm.LLM`, and loads each adapter when it is first used."""

    def __init__(self, setup: Setup) -> None:
        import vllm

        super().__init__()
        self.vllm = vllm
        self.setup = setup
        keywords = arguments(setup)
        self.calls["start"] = portable(keywords, setup)
        self.calls["flags"] = flags_for_settings(setup)
        self.calls["variables"] = {}
        if ATTENTION_VARIABLE in os.environ:
            self.calls["variables"][ATTENTION_VARIABLE] = os.environ[ATTENTION_VARIABLE]
        try:
            self.llm = vllm.LLM(**keywords)
        except ValueError as error:
            complaint = re.search(r"LoRA is not supported for \w+|\w+ does not support LoRA", str(error))
            if complaint:
                raise Refusal(f"vLLM refuses adapters for this architecture: {complaint[0]}") from error
            raise
        self.has_default_length = "max_model_len" not in keywords
        self.tokenizer = self.llm.get_tokenizer()
        check_tokenizer(setup, self.tokenizer)

        # One call takes an adapter for each prompt from 0.5.0, and the cache can be emptied from 0.7.0.
        self.slots = keywords.get("max_loras", 0) if at_least("vllm", "0.5") else 0
        self.prefix_caching_is_on = bool(getattr(cache_config(self.llm), "enable_prefix_caching", False))
        self.caches_prefixes = self.prefix_caching_is_on and at_least("vllm", "0.7")

        self.adapter_numbers = itertools.count(1)
        #: The `LoRARequest` of each adapter's folder that is loaded.
        self.lora_requests: dict[str, Any] = {}
        self.adapter: str | None = None

    def describe(self) -> dict[str, Any]:
        engine = self.llm.llm_engine
        vllm_config = getattr(engine, "vllm_config", None)
        attention_config = getattr(vllm_config, "attention_config", None)
        return description(self.tokenizer, engine.model_config.dtype, getattr(attention_config, "backend", None))

    def use_adapter(self, folder: str | None) -> None:
        self.calls["request"] = expert_layout(self.setup, folder) if folder else {}
        self._lora_request(folder)
        self.adapter = folder

    def unload(self, folder: str) -> None:
        request = self.lora_requests.pop(folder)
        self.llm.llm_engine.remove_lora(request.lora_int_id)

    def replace(self, old: str, new: str) -> None:
        number = self.lora_requests[old].lora_int_id
        self.unload(old)
        self._load(new, number)

    def swapper(self) -> Swapper:
        return VllmSwapper(self.setup, self.llm, self.lora_requests, self.adapter_numbers)

    def forget_prefixes(self) -> None:
        if self.caches_prefixes:
            self.llm.reset_prefix_cache()

    def _lora_request(self, folder: str | None) -> Any:
        """Returns an adapter's `LoRARequest`, and loads it if need be. The base model has None."""
        if folder is None:
            return None
        if folder not in self.lora_requests:
            self._load(folder, next(self.adapter_numbers))
        return self.lora_requests[folder]

    def _load(self, folder: str, number: int) -> None:
        from vllm.lora.request import LoRARequest

        request = LoRARequest(f"adapter-{number}", number, folder, **expert_layout(self.setup, folder))
        # Loaded on its own, a bad adapter is refused; loaded by a prompt, it takes the engine down.
        try:
            self.llm.llm_engine.add_lora(request)
        except Exception as error:
            if _blames_adapter(error):
                raise Refusal(f"vLLM refuses the adapter: {error}") from error
            raise
        self.lora_requests[folder] = request

    def _run(self, prompts: list[RoutedPrompt], **parameters: Any) -> Any:
        """Calls `LLM.generate` with these sampling parameters, and returns its `RequestOutput` for each prompt."""
        sequences = [routed.prompt.ids for routed in prompts]
        if self.has_default_length and max(map(len, sequences)) >= self.llm.llm_engine.model_config.max_model_len:
            raise Lacking("the prompt is longer than the max_model_len that vLLM gives this model by default")
        folders = [routed.adapter for routed in prompts]
        lora_requests = [self._lora_request(folder) for folder in folders]
        self.calls["generate"] = parameters
        keywords = {
            "sampling_params": self.vllm.SamplingParams(**parameters),
            "lora_request": lora_requests if len(set(folders)) > 1 else lora_requests[0],
            "use_tqdm": False,
        }
        if not at_least("vllm", "0.4.3"):
            return self.llm.generate(prompt_token_ids=sequences, **keywords)
        return self.llm.generate([{"prompt_token_ids": ids} for ids in sequences], **keywords)

    def tokenize(self, prompt: TextOrChat) -> list[int]:
        parameters = self.vllm.SamplingParams(temperature=0, max_tokens=1)
        if isinstance(prompt, str):
            outputs = self.llm.generate(prompt, parameters, use_tqdm=False)
            return list(outputs[0].prompt_token_ids)
        require_template(self.tokenizer)
        messages, extras = chat_parts(prompt)
        first_release_for_chat = "0.5.5"
        if extras:
            first_release_for_chat = "0.9.0" if "chat_template_kwargs" in extras else "0.6.2"
        if not at_least("vllm", first_release_for_chat):
            return chat_ids(self.tokenizer, prompt)
        outputs = self.llm.chat(openai_messages(messages), parameters, use_tqdm=False, **extras)
        return list(outputs[0].prompt_token_ids)

    def score(self, prompt: Prompt) -> Item:
        if self.prefix_caching_is_on and not at_least("vllm", "0.8"):
            raise Refusal("before 0.8.0, vLLM crashes if it is asked for prompt logprobs with prefix caching on")
        # There is one prompt to a call: with LoRA and prompt logprobs, a batch crashes on the CPU.
        routed = RoutedPrompt(prompt, self.adapter)
        (output,) = self._run([routed], temperature=0, max_tokens=1, prompt_logprobs=TOP_TOKENS)
        return _scored(prompt.ids[1:], output.prompt_logprobs[1:])

    def generate(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        if not uses_beams(settings):
            return self.generate_together([RoutedPrompt(prompt, self.adapter)], settings)[0]
        if at_least("vllm", "0.6.3"):
            return self._beam_search(prompt, settings)
        return self._old_beam_search(prompt, settings)

    def generate_together(self, prompts: list[RoutedPrompt], settings: dict[str, Any]) -> list[Item]:
        translated = translate(settings, _generation_names(), IDLE_WHEN_GREEDY, "vLLM")
        items: list[Item] = []
        for output in self._run(prompts, temperature=0, logprobs=TOP_TOKENS, **translated):
            completion = output.outputs[0]
            items.append({"ids": list(completion.token_ids), **_scored(completion.token_ids, completion.logprobs)})
        return items

    def sample(self, prompt: Prompt, settings: dict[str, Any], draws: int) -> list[int]:
        translated = sampling_settings(settings, _generation_names(), "vLLM")
        outputs = self._run([RoutedPrompt(prompt, self.adapter)] * draws, **translated)
        return [output.outputs[0].token_ids[0] for output in outputs]

    def _old_beam_search(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        names = {**_generation_names(), **OLD_BEAM_NAMES}
        translated = translate(settings, names, IDLE_WITHOUT_SAMPLING, "vLLM's beam search")
        (output,) = self._run([RoutedPrompt(prompt, self.adapter)], temperature=0, use_beam_search=True, **translated)
        return {"ids": list(output.outputs[0].token_ids)}

    def _beam_search(self, prompt: Prompt, settings: dict[str, Any]) -> Item:
        keywords = {}
        if self.adapter:
            require("vllm", "0.9.1", "from 0.6.3 on, beam search with an adapter")
            keywords["lora_request"] = self._lora_request(self.adapter)
        translated = translate(settings, BEAM_NAMES, IDLE_WITHOUT_SAMPLING, "vLLM's beam search")
        self.calls["generate"] = translated
        parameters = self.vllm.sampling_params.BeamSearchParams(**translated)
        vllm_prompt = {"prompt_token_ids": prompt.ids} if at_least("vllm", "0.7") else prompt.ids
        outputs = self.llm.beam_search([vllm_prompt], parameters, **keywords)
        best_beam = outputs[0].sequences[0]
        return {"ids": list(best_beam.tokens[len(prompt.ids) :])}


def _generation_names() -> dict[str, str]:
    """Returns this release's name for each generation setting that it has."""
    names = {
        "max_new_tokens": "max_tokens",
        "repetition_penalty": "repetition_penalty",
        "eos_token_id": "stop_token_ids",
        "stop_strings": "stop",
    }
    if at_least("vllm", "0.4"):
        names["min_new_tokens"] = "min_tokens"
    return names


def _blames_adapter(error: Exception) -> bool:
    """Returns whether an error from loading an adapter means that vLLM doesn't take it."""
    message = str(error)
    if "memory" in message.lower():
        return False
    # From a worker process, the ValueError arrives as a plain or a runtime error that quotes it.
    is_relayed = "Worker failed" in message or "add_lora method failed" in message
    return is_relayed or isinstance(error, (ValueError, NotImplementedError))


def _scored(ids: list[int], candidates_by_position: list[dict[int, Any]]) -> Item:
    """Returns the item for some tokens. vLLM gives each position's candidates, among which is the token itself."""
    positions: list[ScoredPosition] = []
    for token, candidates in zip(ids, candidates_by_position):
        # Until 0.3.3 a logprob was a plain number.
        logprobs = {candidate: getattr(entry, "logprob", entry) for candidate, entry in candidates.items()}
        positions.append((logprobs[token], logprobs.items()))
    return scored(positions)
