"""SGLang: its arguments in each release, which its server takes too, and its offline `Engine` class."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import itertools
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

from lora_parity_harness.engines import base
from lora_parity_harness.model_files import model_config
from lora_parity_harness.protocol import TOP_TOKENS, Item, Setup
from lora_parity_harness.variations import config_of, tensor_shapes

#: The modules that every release which is told its targets can put an adapter on.
TARGETS = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj qkv_proj gate_up_proj embed_tokens lm_head"

#: From this release on, adapters can be loaded one by one. A bad one that is given at the start ends the process.
LOADS_LATER = "0.4.9.post3"
SLOT_NAMES = ("max_loras_per_batch", "max_device_loras")
ATTENTIONS = {"flash_attention": "fa3", "flashinfer": "flashinfer", "sdpa": "torch_native", "triton": "triton"}
SETTINGS = (
    "attention",
    "lora_backend",
    "tensor_parallel",
    "quantization",
    "rope_scaling",
    "sliding_window",
    "prefix_caching",
    "eager",
    "tokenizer_mode",
)
GENERATION_NAMES = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "repetition_penalty": "repetition_penalty",
    "eos_token_id": "stop_token_ids",
    "stop_strings": "stop",
}
CPU_ARGUMENTS = {
    "device": "cpu",
    "attention_backend": "torch_native",
    "lora_backend": "torch_native",
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "disable_cuda_graph": True,
    "disable_radix_cache": True,
    "disable_overlap_schedule": True,
    # Otherwise sliding-window layers get only a share of the small cache, which may be less than one window.
    "disable_hybrid_swa_memory": True,
    "mem_fraction_static": 0.8,
}


def given_at_start(setup: Setup) -> dict[str, str]:
    """Each adapter's folder with its name, in the releases that can't load one later."""
    early = [] if base.at_least("sglang", LOADS_LATER) else setup.adapters
    return {folder: f"adapter-{number}" for number, folder in enumerate(early, 1)}


def arguments(setup: Setup) -> dict[str, Any]:
    """Also sets the variables that its processes need."""
    # torch's TCP store would listen on every interface.
    os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{tempfile.mkdtemp()}/store")
    chosen: dict[str, Any] = {
        "model_path": setup.model,
        "tokenizer_path": setup.tokenizer,
        "trust_remote_code": setup.trust_remote_code,
        "context_length": base.context_limit(setup),
        "host": "127.0.0.1",
    }
    if setup.dtype != "auto":
        chosen["dtype"] = setup.dtype
    if setup.adapters:
        chosen.update(_lora(setup))
    if setup.device == "cpu":
        base.require("sglang", "0.5.0", "running on the CPU")
        chosen.update(CPU_ARGUMENTS, max_total_tokens=4 * setup.context)
        if setup.interpreted:
            del chosen["lora_backend"]
        if "model_impl" not in setup.options:
            os.environ.setdefault("SGLANG_DISABLED_MODEL_ARCHS", ",".join(other_architectures(setup.model)))
    return {**chosen, **_settings(setup), **setup.options}


def _lora(setup: Setup) -> dict[str, Any]:
    # The base model takes a slot too.
    chosen: dict[str, Any] = {SLOT_NAMES[base.at_least("sglang", "1")]: base.SLOTS + 1}
    if early := given_at_start(setup):
        chosen["lora_paths"] = [f"{name}={folder}" for folder, name in early.items()]
    else:
        chosen.update(
            enable_lora=True,
            max_lora_rank=base.highest_rank(setup.adapters),
            lora_target_modules=_targets(setup.adapters),
        )
    if setup.settings.get("prefix_caching"):
        base.require("sglang", "0.5.0", "prefix caching with adapters")
    if setup.settings.get("eager") is False:
        base.require("sglang", "0.4.6.post2", "CUDA graphs with adapters")
    if not base.at_least("sglang", "0.5"):
        chosen["disable_radix_cache"] = True
    if not base.at_least("sglang", "0.4.6.post2"):
        chosen["disable_cuda_graph"] = True
    return chosen


def _targets(adapters: list[str]) -> list[str]:
    """Those that the adapters have, as a user would give them. `all` crashes some models, so it is the last resort."""
    names: set[str] = set()
    for folder in adapters:
        listed = config_of(folder).get("target_modules")
        names |= {str(name).rpartition(".")[2] for name in listed} if isinstance(listed, list) else set()
        with contextlib.suppress(Exception):  # SGLang will say what is wrong with a file that can't be read.
            names |= {key.split(".lora_")[0].rpartition(".")[2] for key in tensor_shapes(folder) if ".lora_" in key}
    return sorted(names) if names and names <= set(TARGETS.split()) else ["all"]


def _settings(setup: Setup) -> dict[str, Any]:
    given = base.checked_settings(setup, SETTINGS, "SGLang")
    names = {"tensor_parallel": "tp_size", "eager": "disable_cuda_graph", "lora_backend": "lora_backend"}
    chosen = {own: given[name] for name, own in names.items() if name in given}
    if "lora_backend" in given:
        base.require("sglang", "0.4.2.post2", "choosing a LoRA backend")
    if "attention" in given:
        chosen["attention_backend"] = base.attention_name(given["attention"], ATTENTIONS, "SGLang")
    if chosen.get("attention_backend") == "fa3":
        base.require("sglang", "0.4.4.post2", "FlashAttention")
    if "prefix_caching" in given:
        chosen["disable_radix_cache"] = not given["prefix_caching"]
    if given.get("tokenizer_mode") == "slow":
        chosen["tokenizer_mode"] = "slow"
    if quantization := base.quantization_method(setup):
        chosen["quantization"] = quantization
    if quantization == "bitsandbytes":
        chosen["load_format"] = "bitsandbytes"
    key = "rope_parameters" if base.at_least("transformers", "5") else "rope_scaling"
    if changes := base.config_changes(setup, key, ["rope_type"]):
        chosen["json_model_override_args"] = json.dumps(changes)
    return chosen


def slots(chosen: dict[str, Any]) -> int:
    return max(int(chosen.get(name, 0)) for name in SLOT_NAMES)


def refusal(message: str) -> Exception:
    """For an adapter that was not loaded."""
    if "memory" in message.lower() and "pool" not in message:
        return MemoryError(message)
    return base.Refusal(f"SGLang refuses the adapter: {message}")


def other_architectures(model: str) -> list[str]:
    """SGLang's model files that don't define this model's architecture. Importing them all doubles the start."""
    wanted = json.loads(Path(model, "config.json").read_bytes()).get("architectures") or []
    package = importlib.util.find_spec("sglang")
    folder = Path(package.origin if package and package.origin else "").parent
    files = {path.stem: path.read_text("utf-8") for path in folder.glob("srt/models/*.py")}
    own = {name for name, source in files.items() if any(f"class {kind}(" in source for kind in wanted)}
    return sorted(set(files) - own) if own else []


BEAM_NAMES = {"max_new_tokens": "max_new_tokens", "num_beams": "beam_width"}


class Sglang(base.HasTokenizer):
    def __init__(self, setup: Setup) -> None:
        import sglang

        chosen = arguments(setup)
        self.calls: dict[str, Any] = {"start": base.portable(chosen, setup)}
        self.engine = sglang.Engine(**chosen)
        self.manager = getattr(self.engine, "tokenizer_manager", None)
        self.tokenizer = self.manager.tokenizer if self.manager else self.engine.get_tokenizer()
        base.check_tokenizer(setup, self.tokenizer)
        self.vocabulary = model_config(setup.model).get("vocab_size") or math.inf
        self.fixed = given_at_start(setup)
        self.slots: int = 0 if self.fixed else slots(chosen)
        self.caches_prefixes = not chosen.get("disable_radix_cache") and base.at_least("sglang", "0.4.5.post3")
        self.numbers = itertools.count(1)
        self.names: dict[str | None, str | None] = {None: None}
        self.names.update(self.fixed.items())
        self.adapter: str | None = None

    def describe(self) -> dict[str, Any]:
        dtype = self.manager.model_config.dtype if self.manager else None
        return base.description(self.tokenizer, dtype, self.engine.get_server_info().get("attention_backend"))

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
            raise base.Lacking("this SGLang release can't load an adapter while it runs")
        result = self.engine.load_lora_adapter(name, folder)
        if not result.success:
            raise refusal(result.error_message)
        self.names[folder] = name

    def _run(self, prompts: list[base.Prompt], settings: dict[str, Any], **request: Any) -> Any:
        names = [self._name(folder) for _, folder in prompts]
        self.calls["generate"] = dict(settings)
        if any(names):
            request["lora_path"] = names
        return self.engine.generate(input_ids=[ids for ids, _ in prompts], sampling_params=settings, **request)

    def tokenize(self, prompt: str | base.Chat) -> list[int]:
        if not isinstance(prompt, str):
            return base.chat_ids(self.tokenizer, prompt)
        # The logprobs are the one place where the engine says which ids it made of the text.
        settings = {"temperature": 0, "max_new_tokens": 1}
        output = self.engine.generate(prompt, settings, return_logprob=True, logprob_start_len=0)
        reported = [entry[1] for entry in output["meta_info"]["input_token_logprobs"]]
        # There it writes 0 for the vocabulary's last id, and for any above it.
        own, last = self.tokenizer.encode(prompt), self.vocabulary - 1
        return own if reported == [token if token < last else 0 for token in own] else reported

    def score(self, ids: list[int]) -> Item:
        request = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": TOP_TOKENS}
        meta = self._run([(ids, self.adapter)], {"temperature": 0, "max_new_tokens": 1}, **request)[0]["meta_info"]
        return _scored(meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:])

    def generate(self, ids: list[int], settings: dict[str, Any]) -> Item:
        if settings.get("num_beams", 1) > 1:
            return self._beam_search(ids, settings)
        return self.generate_together([(ids, self.adapter)], settings)[0]

    def generate_together(self, prompts: list[base.Prompt], settings: dict[str, Any]) -> list[Item]:
        named = {
            "temperature": 0,
            **base.translate(settings, GENERATION_NAMES, base.IDLE_SETTINGS + base.BEAM_SETTINGS, "SGLang"),
        }
        outputs = self._run(prompts, named, return_logprob=True, top_logprobs_num=TOP_TOKENS)
        steps = [
            (out["meta_info"]["output_token_logprobs"], out["meta_info"]["output_top_logprobs"]) for out in outputs
        ]
        return [{"ids": [entry[1] for entry in chosen], **_scored(chosen, tops)} for chosen, tops in steps]

    def sample(self, ids: list[int], settings: dict[str, Any], draws: int) -> list[int]:
        named = base.sampling_settings(settings, GENERATION_NAMES, "SGLang")
        outputs = self._run([(ids, self.adapter)] * draws, named, return_logprob=True)
        return [output["meta_info"]["output_token_logprobs"][0][1] for output in outputs]

    def _beam_search(self, ids: list[int], settings: dict[str, Any]) -> Item:
        from sglang.srt.sampling.sampling_params import SamplingParams

        if "beam_width" not in inspect.signature(SamplingParams).parameters:
            raise base.Refusal("this SGLang release has no beam search")
        named = base.translate(settings, BEAM_NAMES, base.IDLE_SETTINGS, "SGLang's beam search")
        try:
            (output,) = self._run([(ids, self.adapter)], {"temperature": 0, **named})
        except ValueError as error:
            raise base.Refusal(f"SGLang refuses beam search: {error}") from error
        return {"ids": list(output["output_ids"])}


def _scored(chosen: list[Any], tops: list[Any]) -> Item:
    """SGLang gives (logprob, id, text) for each token."""
    return base.scored((entry[0], [(other[1], other[0]) for other in top]) for entry, top in zip(chosen, tops))


start = Sglang
