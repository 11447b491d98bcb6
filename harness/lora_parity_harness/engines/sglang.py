"""SGLang, through its offline `Engine` class."""

from __future__ import annotations

import inspect
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import sglang

from lora_parity_harness.engines.base import (
    BEAM_SETTINGS,
    IDLE_SETTINGS,
    Refusal,
    chat_ids,
    context_limit,
    description,
    highest_rank,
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
    if setup.device == "cpu":
        chosen.update(CPU_ARGUMENTS, max_total_tokens=4 * setup.context)
    return {**chosen, **setup.options}


def other_architectures(model: str) -> list[str]:
    """SGLang's model files that don't define this model's architecture. Importing them all doubles the start."""
    wanted = json.loads(Path(model, "config.json").read_text("utf-8")).get("architectures") or []
    files = {path.stem: path.read_text("utf-8") for path in Path(sglang.__file__).parent.glob("srt/models/*.py")}
    own = {name for name, source in files.items() if any(f"class {kind}(" in source for kind in wanted)}
    return sorted(set(files) - own) if own else []


class Sglang:
    def __init__(self, setup: Setup) -> None:
        # torch's TCP store would listen on every interface.
        os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tempfile.mkdtemp()}/store")
        if setup.device == "cpu" and "model_impl" not in setup.options:
            os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(other_architectures(setup.model)))
        self.engine = sglang.Engine(**arguments(setup))
        self.tokenizer = self.engine.tokenizer_manager.tokenizer
        self.names: dict[str, str] = {}
        self.lora: str | None = None

    def describe(self) -> dict[str, Any]:
        dtype = self.engine.tokenizer_manager.model_config.dtype
        return description(self.tokenizer, dtype, self.engine.get_server_info().get("attention_backend"))

    def use_adapter(self, folder: str | None) -> None:
        if folder is not None and folder not in self.names:
            name = f"adapter-{len(self.names) + 1}"
            result = self.engine.load_lora_adapter(name, folder)
            if not result.success:
                if "memory" in result.error_message.lower() and "pool" not in result.error_message:
                    raise MemoryError(result.error_message)
                raise Refusal(f"SGLang refuses the adapter: {result.error_message}")
            self.names[folder] = name
        self.lora = None if folder is None else self.names[folder]

    def _run(self, ids: list[int], settings: dict[str, Any], **request: Any) -> Any:
        if self.lora:
            request["lora_path"] = [self.lora]
        return self.engine.generate(input_ids=[ids], sampling_params={"temperature": 0, **settings}, **request)[0]

    def tokenize(self, prompt: str | list[dict[str, Any]]) -> list[int]:
        if not isinstance(prompt, str):
            return chat_ids(self.tokenizer, prompt)
        # The logprobs are the one place where the engine says which ids it made of the text.
        settings = {"temperature": 0, "max_new_tokens": 1}
        output = self.engine.generate(prompt, settings, return_logprob=True, logprob_start_len=0)
        return [entry[1] for entry in output["meta_info"]["input_token_logprobs"]]

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def score(self, ids: list[int]) -> Item:
        request = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": TOP_TOKENS}
        meta = self._run(ids, {"max_new_tokens": 1}, **request)["meta_info"]
        return _scored(meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) > 1:
            return self._beam_search(ids, settings)
        named = translate(settings, GREEDY_NAMES, IDLE_SETTINGS + BEAM_SETTINGS, "SGLang")
        meta = self._run(ids, named, return_logprob=True, top_logprobs_num=TOP_TOKENS)["meta_info"]
        chosen = meta["output_token_logprobs"]
        return {"ids": [entry[1] for entry in chosen], **_scored(chosen, meta["output_top_logprobs"])}

    def _beam_search(self, ids: list[int], settings: dict[str, Any]) -> Item:
        from sglang.srt.sampling.sampling_params import SamplingParams

        if "beam_width" not in inspect.signature(SamplingParams).parameters:
            raise Refusal("this SGLang release has no beam search")
        named = translate(settings, BEAM_NAMES, IDLE_SETTINGS, "SGLang's beam search")
        try:
            output = self._run(ids, named)
        except ValueError as error:
            raise Refusal(f"SGLang refuses beam search: {error}") from error
        return {"ids": list(output["output_ids"])}


def _scored(chosen: list[Any], tops: list[Any]) -> Item:
    """SGLang gives (logprob, id, text) for each token."""
    return scored((entry[0], [(other[1], other[0]) for other in top]) for entry, top in zip(chosen, tops))


start = Sglang
