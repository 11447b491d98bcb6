"""The runs that are judged: each is one entry of a spec, with what is true of it."""

from dataclasses import dataclass, field

F32, F16, BF16 = "float32", "float16", "bfloat16"
CURRENT = {"torch": "2.13.0", "transformers": "5.19.0", "peft": "0.22.0"}
OLD = {"torch": "2.1.2", "transformers": "4.40.1", "peft": "0.4.0", "accelerate": "0.20.3"}
RECENT = {"torch": "2.13.0", "transformers": "4.57.6", "peft": "0.17.1"}
EAGER = {"options": {"hf": {"attn_implementation": "eager"}}}
RIGHT = {"settings": {"padding_side": "right"}}
VLLM = {"engine": "vllm", "packages": {"vllm": "0.31.0"}}
SGLANG = {"engine": "sglang", "packages": {"sglang": "0.5.20"}}


@dataclass(frozen=True)
class Trial:
    name: str
    #: templated, varied, or beams: the templated cases under beam search.
    cases: str
    dtype: str
    #: The kind of cause that it must be given. None for a healthy run.
    cause: str | None
    inject: str = ""
    entry: dict = field(default_factory=dict)
    #: The weak adapter never ends an answer, so a fault in ending one is none for it.
    adapters: tuple = ("weak", "trained")


def fault(name, cause, places, inject="", **more):
    return [Trial(name, cases, dtype, cause, inject, **more) for cases, dtype in places]


def healthy(name, places, inject="", **more):
    return fault(name, None, places, inject, **more)


T, V, B = "templated", "varied", "beams"
TRAINED = ("trained",)
FAULTS = [
    *fault("adapter × 0.8", "adapter_scaled", [(T, BF16), (V, BF16), (T, F32), (V, F16)], "scale 0.8"),
    *fault("adapter × 1.25", "adapter_scaled", [(V, BF16), (T, F16)], "scale 1.25"),
    *fault("adapter × 0.5", "adapter_scaled", [(T, BF16)], "scale 0.5"),
    *fault("adapter × 2", "adapter_scaled", [(V, F32), (T, BF16)], "scale 2"),
    *fault("adapter dropped", "adapter_ignored", [(T, BF16), (V, F32)], "scale 0"),
    *fault("rope_theta ignored", "position", [(T, BF16), (V, F32)], "rope 10000"),
    *fault("loaded in bfloat16", "dtype", [(T, F32)], "dtype bfloat16"),
    *fault("loaded in float16", "dtype", [(T, BF16)], "dtype float16"),
    *fault("overflow", "nan", [(T, BF16)], "nan"),
    *fault("decoding stuck", "repeated_token", [(T, F32)], "stuck"),
    *fault("dropout left on", "varies", [(T, BF16), (V, F32)], "dropout 0.3"),
    *fault("right padding", "right_padding", [(V, BF16), (T, F32)], entry=RIGHT),
    *fault("padding not masked", "batch", [(T, BF16), (V, F32)], "unmasked"),
    *fault("BOS missing", "bos_missing", [(V, F32)], "bos_missing"),
    *fault("BOS doubled", "bos_doubled", [(V, BF16)], "bos_doubled"),
    *fault("another BOS", "bos_different", [(V, F32)], "bos_different"),
    *fault("another template", "template", [(V, BF16)], "template"),
    *fault("another tokenizer", "tokenizer", [(T, F32)], "tokenizer"),
    *fault("stop token missed", "stop_token", [(T, F32), (T, BF16)], "stop", adapters=TRAINED),
    *fault("penalty in generation_config", "generation_default", [(V, F32), (V, BF16)], entry={"model": "penalised"}),
    *fault("penalty on one side", "settings", [(V, BF16)], entry={"generation": {"repetition_penalty": 1.3}}),
    *fault("beams weigh length wrongly", "beam_scoring", [(B, F32), (B, BF16)], "beams 3", adapters=TRAINED),
]
HEALTHY = [
    *healthy("eager attention", [(T, F32), (T, BF16), (V, BF16), (V, F16)], entry=EAGER),
    *healthy("scored with padding", [(V, F32), (T, BF16)], "padded"),
    *healthy("transformers 4.40.1", [(V, F32), (T, BF16)], entry={"packages": OLD}),
    *healthy("transformers 4.57.6, eager", [(V, BF16), (T, F16), (T, F32)], entry={"packages": RECENT, **EAGER}),
    *healthy("vLLM", [(T, F32), (V, BF16)], entry=VLLM),
    *healthy("SGLang", [(V, F32), (T, BF16)], entry=SGLANG),
    *healthy("beams, eager attention", [(B, F32), (B, BF16)], entry=EAGER, adapters=TRAINED),
]
#: The reference's own stack in half precision, which the other rules compare with in their own setups. It is what
#: the tolerances are measured on, so it is not counted among the healthy runs.
BASELINES = healthy("baseline", [(T, BF16), (V, BF16), (T, F16), (V, F16), (B, BF16)])
