"""SGLang, through its offline `Engine` class."""

from __future__ import annotations

import inspect
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import sglang

from lora_parity_harness.engines.base import (
    BEAM_SETTINGS,
    IDLE_SETTINGS,
    SLOTS,
    HasTokenizer,
    Prompt,
    Refusal,
    chat_ids,
    context_limit,
    description,
    highest_rank,
    sampling_settings,
    scored,
    translate,
)
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup

GREEDY_NAMES = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
BEAM_NAMES = {"max_new_tokens": "max_new_tokens", "num_beams": "beam_width"}
CPU_ARGUMENTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
    "mem_fraction_static": 0.8,
}


def arguments(setup: Setup) -> dict[str, Any]:
    chosen: dict[str, Any] = {
        "model_path": setup.model,
        "tokenizer_path": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "context_length": context_limit(setup),
        "host": "127.0.0.1",
    }
    if setup.dtype != "auto":
        chosen["dtype"] = setup.dtype
    if setup.adapters:
        # Adapters are loaded later, one by one: a bad one that is given at the start ends this process.
        chosen.update(enable_lora=True, max_lora_rank=highest_rank(setup.adapters), lora_target_modules=["all"])
        # The base model takes a slot too.
        chosen.update(max_loras_per_batch=SLOTS + 1)
    if setup.device == "cpu":
        chosen.update(CPU_ARGUMENTS, max_total_tokens=4 * setup.context)
    return {**chosen, **setup.options}


def other_architectures(model: str) -> list[str]:
    """SGLang's model files that don't define this model's architecture. Importing them all doubles the start."""
    wanted = json.loads(Path(model, "config.json").read_text("utf-8")).get("architectures") or []
    files = {path.stem: path.read_text("utf-8") for path in Path(sglang.__file__).parent.glob("srt/models/*.py")}
    own = {name for name, source in files.items() if any(f"class {kind}(" in source for kind in wanted)}
    return sorted(set(files) - own) if own else []


class Sglang(HasTokenizer):
    def __init__(self, setup: Setup) -> None:
        # torch's TCP store would listen on every interface.
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tempfile.mkdtemp()}/store")
        if setup.device == "cpu" and "model_impl" not in setup.options:
            os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(other_architectures(setup.model)))
        chosen = arguments(setup)
        self.engine = sglang.Engine(**chosen)
        self.tokenizer = self.engine.tokenizer_manager.tokenizer
        self.slots: int = chosen.get("max_loras_per_batch", 0)
        self.caches_prefixes = not chosen.get("disable_radix_cache")
        self.numbers = itertools.count(1)
        self.names: dict[str | None, str | None] = {None: None}
        self.adapter: str | None = None

    def describe(self) -> dict[str, Any]:
        dtype = self.engine.tokenizer_manager.model_config.dtype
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
        result = self.engine.load_lora_adapter(name, folder)
        if not result.success:
            if "memory" in result.error_message.lower() and "pool" not in result.error_message:
                raise MemoryError(result.error_message)
            raise Refusal(f"SGLang refuses the adapter: {result.error_message}")
        self.names[folder] = name

    def _run(self, prompts: list[Prompt], settings: dict[str, Any], **request: Any) -> Any:
        names = [self._name(folder) for _, folder in prompts]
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
        named = {"temperature": 0, **translate(settings, GREEDY_NAMES, IDLE_SETTINGS + BEAM_SETTINGS, "SGLang")}
        outputs = self._run(prompts, named, return_logprob=True, top_logprobs_num=TOP_TOKENS)
        steps = [
            (out["meta_info"]["output_token_logprobs"], out["meta_info"]["output_top_logprobs"]) for out in outputs
        ]
        return [{"ids": [entry[1] for entry in chosen], **_scored(chosen, tops)} for chosen, tops in steps]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        named = sampling_settings(settings, GREEDY_NAMES, "SGLang")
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
