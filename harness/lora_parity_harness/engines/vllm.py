"""vLLM, through its offline `LLM` class."""

from __future__ import annotations

import itertools
from typing import Any

import vllm
from vllm.lora.request import LoRARequest

from lora_parity_harness.cpu.vllm_kernels import MISSING_KERNEL
from lora_parity_harness.engines.base import (
    BEAM_SETTINGS,
    IDLE_SETTINGS,
    SLOTS,
    HasTokenizer,
    Prompt,
    Refusal,
    context_limit,
    description,
    highest_rank,
    require_template,
    sampling_settings,
    scored,
    translate,
)
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
GREEDY_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
BEAM_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "beam_width", "length_penalty": "length_penalty"}


def arguments(setup: Setup) -> dict[str, Any]:
    chosen: dict[str, Any] = {
        "model": setup.model,
        "tokenizer": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "max_model_len": context_limit(setup),
    }
    if setup.dtype != "auto":
        chosen["dtype"] = setup.dtype
    if setup.adapters:
        if setup.device == "cuda" and setup.dtype == "float32":
            raise Refusal("vLLM's LoRA kernels for the GPU take float16 or bfloat16, not float32")
        rank = highest_rank(setup.adapters)
        rank = next((allowed for allowed in LORA_RANKS if allowed >= rank), LORA_RANKS[-1])
        chosen.update(enable_lora=True, max_lora_rank=rank, max_loras=SLOTS)
    if setup.device == "cpu":
        # The start-up trial runs a full batch, which takes minutes at the default size.
        chosen.update(enforce_eager=True, max_num_seqs=16, max_num_batched_tokens=max(16, chosen["max_model_len"]))
    return {**chosen, **setup.options}


class Vllm(HasTokenizer):
    def __init__(self, setup: Setup) -> None:
        try:
            self.llm = vllm.LLM(**arguments(setup))
        except RuntimeError as error:
            if MISSING_KERNEL in str(error):
                raise Refusal(MISSING_KERNEL) from error
            raise
        self.tokenizer = self.llm.get_tokenizer()
        self.slots: int = setup.options.get("max_loras", SLOTS)
        cache = getattr(self.llm.llm_engine, "cache_config", None) or self.llm.llm_engine.vllm_config.cache_config
        self.caches_prefixes = bool(cache.enable_prefix_caching)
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
        return self.llm.generate(
            [{"prompt_token_ids": ids} for ids, _ in prompts],
            vllm.SamplingParams(**settings),
            lora_request=loras if len({folder for _, folder in prompts}) > 1 else loras[0],
            use_tqdm=False,
        )

    def tokenize(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        if not isinstance(prompt, str):
            require_template(self.tokenizer)
        call = self.llm.generate if isinstance(prompt, str) else self.llm.chat
        return list(call(prompt, vllm.SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)[0].prompt_token_ids)

    def score(self, ids: list[int]) -> Item:
        # One prompt a call: with LoRA and prompt logprobs, a batch crashes on the CPU.
        (output,) = self._run([(ids, self.adapter)], temperature=0, max_tokens=1, prompt_logprobs=TOP_TOKENS)
        return _scored(ids[1:], output.prompt_logprobs[1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) > 1:
            return self._beam_search(ids, settings)
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[Prompt], settings: dict[str, Any]) -> list[Item]:
        named = translate(settings, GREEDY_NAMES, IDLE_SETTINGS + BEAM_SETTINGS, "vLLM")
        outputs = [request.outputs[0] for request in self._run(prompts, temperature=0, logprobs=TOP_TOKENS, **named)]
        return [{"ids": list(new.token_ids), **_scored(new.token_ids, new.logprobs)} for new in outputs]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        requests = self._run([(ids, self.adapter)] * draws, **sampling_settings(settings, GREEDY_NAMES, "vLLM"))
        return [request.outputs[0].token_ids[0] for request in requests]

    def _beam_search(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if not hasattr(self.llm, "beam_search"):
            raise Refusal("this vLLM release has no LLM.beam_search")
        named = translate(settings, BEAM_NAMES, IDLE_SETTINGS, "vLLM's beam search")
        parameters = vllm.sampling_params.BeamSearchParams(**named)
        lora = {"lora_request": self._lora(self.adapter)} if self.adapter else {}
        best = self.llm.beam_search([{"prompt_token_ids": ids}], parameters, **lora)[0].sequences[0]
        return {"ids": list(best.tokens[len(ids) :])}


def _scored(ids: list[int], positions: list[dict[int, Any]]) -> Item:
    return scored(
        (position[token].logprob, [(other, entry.logprob) for other, entry in position.items()])
        for token, position in zip(ids, positions)
    )


start = Vllm
