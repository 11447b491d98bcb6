"""vLLM: its arguments in each release, which its server takes too, and its offline `LLM` class."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

from lora_parity_harness.engines import base
from lora_parity_harness.model_files import longrope_length, model_config
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.variations import config_of, tensor_shapes

#: The ranks that LoRA can be set up for, each with the first release that takes it.
RANKS = {8: "0", 16: "0", 32: "0", 64: "0", 128: "0.5.5", 256: "0.5.5", 320: "0.8", 512: "0.8"}
#: For each backend, its name from each release on. None where it is gone.
ATTENTIONS: dict[str, dict[str, str | None]] = {
    "flash_attention": {"0": "FLASH_ATTN"},
    "flashinfer": {"0": "FLASHINFER"},
    "sdpa": {"0": "TORCH_SDPA", "0.12": None},
    "triton": {"0.8.2": "TRITON_ATTN_VLLM_V1", "0.11": "TRITON_ATTN"},
    "xformers": {"0": "XFORMERS", "0.12": None},
}
#: Of a GPU's memory, what its own context and other programs' growth may take.
SPARE_SHARE = 0.08
SETTINGS = (
    "attention",
    "tensor_parallel",
    "quantization",
    "rope_scaling",
    "sliding_window",
    "prefix_caching",
    "eager",
    "tokenizer_mode",
)


def arguments(setup: Setup) -> dict[str, Any]:
    """Also sets the variables through which older releases take some of them."""
    chosen: dict[str, Any] = {
        "model": setup.model,
        "tokenizer": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "max_model_len": base.context_limit(setup),
    }
    if setup.device == "cuda" and longrope_length(model_config(setup.model)):
        # vLLM chooses between LongRoPE's factors by this length, so it stays what a user gets.
        del chosen["max_model_len"]
    if setup.free_share:
        chosen["gpu_memory_utilization"] = round(setup.free_share - SPARE_SHARE, 2)
    if setup.dtype != "auto":
        chosen["dtype"] = setup.dtype
    if setup.adapters:
        chosen.update(_lora(setup))
    if setup.device == "cpu":
        # The start-up trial runs a full batch, which takes minutes at the default size.
        chosen.update(enforce_eager=True, max_num_seqs=16, max_num_batched_tokens=max(16, chosen["max_model_len"]))
    if setup.interpreted and not setup.adapters and base.at_least("vllm", "0.27"):
        # With adapters it takes this one by itself.
        chosen["moe_backend"] = "triton"
    return {**chosen, **_settings(setup), **_config(setup), **setup.options}


def _lora(setup: Setup) -> dict[str, Any]:
    if setup.device == "cuda" and setup.dtype == "float32":
        raise base.Refusal("vLLM's LoRA kernels for the GPU take float16 or bfloat16, not float32")
    # An adapter with a higher rank than the release takes is refused alone, when it is loaded.
    ranks = [rank for rank, since in RANKS.items() if base.at_least("vllm", since)]
    rank = next((rank for rank in ranks if rank >= base.highest_rank(setup.adapters)), ranks[-1])
    chosen = {"enable_lora": True, "max_lora_rank": rank, "max_loras": base.SLOTS}
    # LoRA on lm_head would forbid prompt logprobs with this on, so it is only for the input embeddings.
    targets = [str(config_of(folder).get("target_modules")) for folder in setup.adapters]
    if base.at_least("vllm", "0.35") and any("embed_tokens" in found for found in targets):
        chosen["enable_lora_embedding_modules"] = True
    return chosen


def expert_layout(setup: Setup, folder: str) -> dict[str, bool]:
    """With this option on, a request must say that its adapter has the experts' weights in one tensor."""
    fused = setup.options.get("enable_mixed_moe_lora_format") and any(
        ".experts.lora_" in key or ".experts.base_layer." in key for key in tensor_shapes(folder)
    )
    return {"is_3d_lora_weight": True} if fused else {}


def _attentions(device: str) -> dict[str, str]:
    """Those that this release has. TORCH_SDPA was never for a GPU."""
    latest = {
        name: next((own for since, own in reversed(names.items()) if base.at_least("vllm", since)), None)
        for name, names in ATTENTIONS.items()
    }
    return {name: own for name, own in latest.items() if own and (name != "sdpa" or device == "cpu")}


def _settings(setup: Setup) -> dict[str, Any]:
    given = base.checked_settings(setup, SETTINGS, "vLLM")
    names = {"tensor_parallel": "tensor_parallel_size", "eager": "enforce_eager"}
    chosen = {own: given[name] for name, own in names.items() if name in given}
    if "attention" in given:
        base.require("vllm", "0.4.1", "choosing an attention backend")
        backend = base.attention_name(given["attention"], _attentions(setup.device), "vLLM")
        if base.at_least("vllm", "0.13"):
            chosen["attention_backend"] = backend
        else:
            os.environ["VLLM_ATTENTION_BACKEND"] = backend
    if given.get("prefix_caching"):
        base.require("vllm", "0.4.0", "prefix caching")
    if "prefix_caching" in given and base.at_least("vllm", "0.4"):
        chosen["enable_prefix_caching"] = given["prefix_caching"]
    if given.get("tokenizer_mode") == "slow":
        chosen["tokenizer_mode"] = "slow"
    if quantization := base.quantization_method(setup):
        chosen["quantization"] = quantization
    if quantization == "bitsandbytes":
        base.require("vllm", "0.5.0", "bitsandbytes")
        chosen["load_format"] = "bitsandbytes"
    return chosen


def _config(setup: Setup) -> dict[str, Any]:
    key = "rope_parameters" if base.at_least("vllm", "0.11.1") else "rope_scaling"
    changes = base.config_changes(
        setup, key, ["rope_type"] if base.at_least("vllm", "0.6.4") else ["rope_type", "type"]
    )
    chosen: dict[str, Any] = {}
    if changes.get("sliding_window", 1) is None:
        base.require("vllm", "0.4.3", "turning the sliding window off")
        chosen["disable_sliding_window"] = True
        del changes["sliding_window"]
    if not base.at_least("vllm", "0.6.4") and changes.get(key):
        base.require("vllm", "0.4.3", "RoPE scaling")
        chosen[key] = changes.pop(key)
    if changes:
        base.require("vllm", "0.6.4", f"changing the model's {' and '.join(changes)}")
        chosen["hf_overrides"] = changes
    return chosen


def generation_names() -> dict[str, str]:
    names = {
        "max_new_tokens": "max_tokens",
        "repetition_penalty": "repetition_penalty",
        "eos_token_id": "stop_token_ids",
        "stop_strings": "stop",
    }
    return {**names, "min_new_tokens": "min_tokens"} if base.at_least("vllm", "0.4") else names


BEAM_NAMES = {"max_new_tokens": "max_tokens", "num_beams": "beam_width", "length_penalty": "length_penalty"}
#: Until 0.6.2, beam search was a way of sampling.
OLD_BEAM_NAMES = {"num_beams": "best_of", "length_penalty": "length_penalty", "early_stopping": "early_stopping"}


class Vllm(base.HasTokenizer):
    def __init__(self, setup: Setup) -> None:
        import vllm

        self.vllm = vllm
        chosen = arguments(setup)
        variables = {name: os.environ[name] for name in ["VLLM_ATTENTION_BACKEND"] if name in os.environ}
        self.calls: dict[str, Any] = {"start": base.portable(chosen, setup), "variables": variables}
        try:
            self.llm = vllm.LLM(**chosen)
        except ValueError as error:
            if said := re.search(r"LoRA is not supported for \w+|\w+ does not support LoRA", str(error)):
                raise base.Refusal(f"vLLM refuses adapters for this architecture: {said[0]}") from error
            raise
        self.setup, self.own_length = setup, "max_model_len" not in chosen
        self.tokenizer = self.llm.get_tokenizer()
        base.check_tokenizer(setup, self.tokenizer)
        # One call takes an adapter for each prompt from 0.5.0, and the cache can be emptied from 0.7.0.
        self.slots: int = chosen.get("max_loras", 0) if base.at_least("vllm", "0.5") else 0
        cache = getattr(self.llm.llm_engine, "cache_config", None) or self.llm.llm_engine.vllm_config.cache_config
        self.caching = bool(getattr(cache, "enable_prefix_caching", False))
        self.caches_prefixes = self.caching and base.at_least("vllm", "0.7")
        self.numbers = itertools.count(1)
        self.loras: dict[str | None, Any] = {None: None}
        self.adapter: str | None = None

    def describe(self) -> dict[str, Any]:
        engine = self.llm.llm_engine
        attention = getattr(getattr(engine, "vllm_config", None), "attention_config", None)
        return base.description(self.tokenizer, engine.model_config.dtype, getattr(attention, "backend", None))

    def use_adapter(self, folder: str | None) -> None:
        self.calls["request"] = expert_layout(self.setup, folder) if folder else {}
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
        from vllm.lora.request import LoRARequest

        request = LoRARequest(f"adapter-{number}", number, folder, **expert_layout(self.setup, folder))
        # Loaded on its own, a bad adapter is refused; loaded by a prompt, it takes the engine down.
        try:
            self.llm.llm_engine.add_lora(request)
        except Exception as error:
            # From a worker process, the ValueError arrives as a plain or a runtime error that quotes it.
            relayed = any(words in str(error) for words in ("Worker failed", "add_lora method failed"))
            if "memory" not in str(error).lower() and (relayed or isinstance(error, (ValueError, NotImplementedError))):
                raise base.Refusal(f"vLLM refuses the adapter: {error}") from error
            raise
        self.loras[folder] = request

    def _run(self, prompts: list[base.Prompt], **settings: Any) -> Any:
        if self.own_length and max(len(ids) for ids, _ in prompts) >= self.llm.llm_engine.model_config.max_model_len:
            raise base.Lacking("the prompt is longer than the max_model_len that vLLM gives this model by default")
        loras = [self._lora(folder) for _, folder in prompts]
        self.calls["generate"] = settings
        call = {
            "sampling_params": self.vllm.SamplingParams(**settings),
            "lora_request": loras if len({folder for _, folder in prompts}) > 1 else loras[0],
            "use_tqdm": False,
        }
        if not base.at_least("vllm", "0.4.3"):
            return self.llm.generate(prompt_token_ids=[ids for ids, _ in prompts], **call)
        return self.llm.generate([{"prompt_token_ids": ids} for ids, _ in prompts], **call)

    def tokenize(self, prompt: str | base.Chat) -> list[int]:
        settings = self.vllm.SamplingParams(temperature=0, max_tokens=1)
        if isinstance(prompt, str):
            return list(self.llm.generate(prompt, settings, use_tqdm=False)[0].prompt_token_ids)
        base.require_template(self.tokenizer)
        messages, tools = base.chat_parts(prompt)
        if not base.at_least("vllm", "0.6.2" if tools else "0.5.5"):
            return base.chat_ids(self.tokenizer, prompt)
        return list(
            self.llm.chat(base.openai_messages(messages), settings, use_tqdm=False, **tools)[0].prompt_token_ids
        )

    def score(self, ids: list[int]) -> Item:
        if self.caching and not base.at_least("vllm", "0.8"):
            raise base.Refusal("before 0.8.0, vLLM crashes if it is asked for prompt logprobs with prefix caching on")
        # One prompt a call: with LoRA and prompt logprobs, a batch crashes on the CPU.
        (output,) = self._run([(ids, self.adapter)], temperature=0, max_tokens=1, prompt_logprobs=TOP_TOKENS)
        return _scored(ids[1:], output.prompt_logprobs[1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) > 1:
            return self._beam_search(ids, settings)
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[base.Prompt], settings: dict[str, Any]) -> list[Item]:
        named = base.translate(settings, generation_names(), base.IDLE_SETTINGS + base.BEAM_SETTINGS, "vLLM")
        outputs = [request.outputs[0] for request in self._run(prompts, temperature=0, logprobs=TOP_TOKENS, **named)]
        return [{"ids": list(new.token_ids), **_scored(new.token_ids, new.logprobs)} for new in outputs]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        requests = self._run(
            [(ids, self.adapter)] * draws, **base.sampling_settings(settings, generation_names(), "vLLM")
        )
        return [request.outputs[0].token_ids[0] for request in requests]

    def _beam_search(self, ids: list[int], settings: dict[str, Any]) -> Item:
        where = "vLLM's beam search"
        if not base.at_least("vllm", "0.6.3"):
            named = base.translate(settings, {**generation_names(), **OLD_BEAM_NAMES}, base.IDLE_SETTINGS, where)
            (output,) = self._run([(ids, self.adapter)], temperature=0, use_beam_search=True, **named)
            return {"ids": list(output.outputs[0].token_ids)}
        lora = {}
        if self.adapter:
            base.require("vllm", "0.9.1", "from 0.6.3 on, beam search with an adapter")
            lora["lora_request"] = self._lora(self.adapter)
        self.calls["generate"] = base.translate(settings, BEAM_NAMES, base.IDLE_SETTINGS, where)
        parameters = self.vllm.sampling_params.BeamSearchParams(**self.calls["generate"])
        prompt = {"prompt_token_ids": ids} if base.at_least("vllm", "0.7") else ids
        best = self.llm.beam_search([prompt], parameters, **lora)[0].sequences[0]
        return {"ids": list(best.tokens[len(ids) :])}


def _scored(ids: list[int], positions: list[dict[int, Any]]) -> Item:
    # Until 0.3.3 a logprob was a plain number.
    values = [{token: getattr(entry, "logprob", entry) for token, entry in found.items()} for found in positions]
    return base.scored((position[token], position.items()) for token, position in zip(ids, values))


start = Vllm
