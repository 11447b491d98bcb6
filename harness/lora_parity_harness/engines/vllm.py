"""vLLM, through its offline `LLM` class."""

from __future__ import annotations

import itertools
import os
from typing import Any

import vllm
from vllm.lora.request import LoRARequest

from lora_parity_harness.cpu.vllm_kernels import MISSING_KERNEL
from lora_parity_harness.engines.base import (
    BEAM_SETTINGS,
    IDLE_SETTINGS,
    HasTokenizer,
    Prompt,
    Refusal,
    chat_ids,
    description,
    portable,
    release,
    require,
    require_template,
    sampling_settings,
    scored,
    translate,
)
from lora_parity_harness.engines.settings import check_tokenizer
from lora_parity_harness.engines.vllm_arguments import arguments, generation_names
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup

BEAM_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "beam_width", "length_penalty": "length_penalty"}
#: Until 0.6.2, beam search was a way of sampling.
OLD_BEAM_NAMES = {"num_beams": "best_of", "length_penalty": "length_penalty", "early_stopping": "early_stopping"}


class Vllm(HasTokenizer):
    def __init__(self, setup: Setup) -> None:
        self.version = release("vllm")
        chosen = arguments(setup)
        variables = {name: os.environ[name] for name in ["VLLM_ATTENTION_BACKEND"] if name in os.environ}
        self.calls: dict[str, Any] = {"start": portable(chosen, setup), "variables": variables}
        try:
            self.llm = vllm.LLM(**chosen)
        except RuntimeError as error:
            if MISSING_KERNEL in str(error):
                raise Refusal(MISSING_KERNEL) from error
            raise
        self.tokenizer = self.llm.get_tokenizer()
        check_tokenizer(setup, self.tokenizer)
        # One call takes an adapter for each prompt from 0.5.0, and the cache can be emptied from 0.7.0.
        self.slots: int = chosen.get("max_loras", 0) if self.version >= (0, 5) else 0
        cache = getattr(self.llm.llm_engine, "cache_config", None) or self.llm.llm_engine.vllm_config.cache_config
        self.caching = bool(getattr(cache, "enable_prefix_caching", False))
        self.caches_prefixes = self.caching and self.version >= (0, 7)
        self.numbers = itertools.count(1)
        self.loras: dict[str | None, Any] = {None: None}
        self.adapter: str | None = None

    def describe(self) -> dict[str, Any]:
        engine = self.llm.llm_engine
        attention = getattr(getattr(engine, "vllm_config", None), "attention_config", None)
        return description(self.tokenizer, engine.model_config.dtype, getattr(attention, "backend", None))

    def use_adapter(self, folder: str | None) -> None:
        self._lora(folder)
        self.adapter = folder

    def unload(self, folder: str) -> None:
        self.llm.llm_engine.remove_lora(self.loras.pop(folder).lora_int_id)

    def replace(self, old: str, new: str) -> None:
        number = self.loras[old].lora_int_id
        self.unload(old)
        self._load(new, number)

    def forget(self) -> None:
        if self.caches_prefixes:
            self.llm.reset_prefix_cache()

    def _lora(self, folder: str | None) -> Any:
        if folder is not None and folder not in self.loras:
            self._load(folder, next(self.numbers))
        return self.loras[folder]

    def _load(self, folder: str, number: int) -> None:
        request = LoRARequest(f"adapter-{number}", number, folder)
        # Loaded on its own, a bad adapter is refused; loaded by a prompt, it takes the engine down.
        try:
            self.llm.llm_engine.add_lora(request)
        except Exception as error:
            # From a worker process, the ValueError arrives as a plain or a runtime error that quotes it.
            relayed = any(words in str(error) for words in ("Worker failed", "add_lora method failed"))
            if "memory" not in str(error).lower() and (relayed or isinstance(error, (ValueError, NotImplementedError))):
                raise Refusal(f"vLLM refuses the adapter: {error}") from error
            raise
        self.loras[folder] = request

    def _run(self, prompts: list[Prompt], **settings: Any) -> Any:
        loras = [self._lora(folder) for _, folder in prompts]
        self.calls["generate"] = settings
        call = {
            "sampling_params": vllm.SamplingParams(**settings),
            "lora_request": loras if len({folder for _, folder in prompts}) > 1 else loras[0],
            "use_tqdm": False,
        }
        if self.version < (0, 4, 3):
            return self.llm.generate(prompt_token_ids=[ids for ids, _ in prompts], **call)
        return self.llm.generate([{"prompt_token_ids": ids} for ids, _ in prompts], **call)

    def tokenize(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        if not isinstance(prompt, str):
            require_template(self.tokenizer)
            if self.version < (0, 5, 5):
                return chat_ids(self.tokenizer, prompt)
        call = self.llm.generate if isinstance(prompt, str) else self.llm.chat
        return list(call(prompt, vllm.SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)[0].prompt_token_ids)

    def score(self, ids: list[int]) -> Item:
        if self.caching and self.version < (0, 8):
            raise Refusal("before 0.8.0, vLLM crashes if it is asked for prompt logprobs with prefix caching on")
        # One prompt a call: with LoRA and prompt logprobs, a batch crashes on the CPU.
        (output,) = self._run([(ids, self.adapter)], temperature=0, max_tokens=1, prompt_logprobs=TOP_TOKENS)
        return _scored(ids[1:], output.prompt_logprobs[1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) > 1:
            return self._beam_search(ids, settings)
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[Prompt], settings: dict[str, Any]) -> list[Item]:
        named = translate(settings, generation_names(), IDLE_SETTINGS + BEAM_SETTINGS, "vLLM")
        outputs = [request.outputs[0] for request in self._run(prompts, temperature=0, logprobs=TOP_TOKENS, **named)]
        return [{"ids": list(new.token_ids), **_scored(new.token_ids, new.logprobs)} for new in outputs]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        requests = self._run([(ids, self.adapter)] * draws, **sampling_settings(settings, generation_names(), "vLLM"))
        return [request.outputs[0].token_ids[0] for request in requests]

    def _beam_search(self, ids: list[int], settings: dict[str, Any]) -> Item:
        where = "vLLM's beam search"
        if self.version < (0, 6, 3):
            named = translate(settings, {**generation_names(), **OLD_BEAM_NAMES}, IDLE_SETTINGS, where)
            (output,) = self._run([(ids, self.adapter)], temperature=0, use_beam_search=True, **named)
            return {"ids": list(output.outputs[0].token_ids)}
        lora = {}
        if self.adapter:
            require("vllm", (0, 9, 1), "from 0.6.3 on, beam search with an adapter")
            lora["lora_request"] = self._lora(self.adapter)
        self.calls["generate"] = translate(settings, BEAM_NAMES, IDLE_SETTINGS, where)
        parameters = vllm.sampling_params.BeamSearchParams(**self.calls["generate"])
        prompt = {"prompt_token_ids": ids} if self.version >= (0, 7) else ids
        best = self.llm.beam_search([prompt], parameters, **lora)[0].sequences[0]
        return {"ids": list(best.tokens[len(ids) :])}


def _scored(ids: list[int], positions: list[dict[int, Any]]) -> Item:
    # Until 0.3.3 a logprob was a plain number.
    values = [{token: getattr(entry, "logprob", entry) for token, entry in found.items()} for found in positions]
    return scored((position[token], position.items()) for token, position in zip(ids, values))


start = Vllm
