"""The table of engines. All else asks it what an engine is like, and never goes by an engine's name."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from lora_parity.core.packages import CONDA_PACKAGES, GGUF_CONVERTER, LLAMA_CPP, OLLAMA, Packages
from lora_parity.core.servers import SGLANG_SERVER, VLLM_SERVER, ServerType
from lora_parity_harness.engines import (
    gguf_conversion,
    hf,
    llama_cpp,
    ollama,
    ollama_program,
    openai,
    script,
    sglang,
    sglang_server,
    vllm,
    vllm_server,
)
from lora_parity_harness.engines.base import LoadedEngine
from lora_parity_harness.images import hf as hf_with_images
from lora_parity_harness.images import openai as openai_with_images
from lora_parity_harness.images import sglang as sglang_with_images
from lora_parity_harness.images import sglang_server as sglang_server_with_images
from lora_parity_harness.images import vllm as vllm_with_images
from lora_parity_harness.images import vllm_server as vllm_server_with_images
from lora_parity_harness.protocol import Conversion, Setup

_GIB = 2**30


class EngineModule(Protocol):
    """An engine's module in the harness. It imports its libraries only in functions, which run in its environment."""

    @property
    def __name__(self) -> str: ...

    def start(self, setup: Setup) -> LoadedEngine:
        """Loads the model, and returns the object that answers requests."""


@dataclass(frozen=True)
class Engine:
    """All that the orchestrator knows of one engine."""

    harness: EngineModule
    #: What it is installed as; or the name of the engine whose packages it shares.
    packages: Packages | str
    #: The module that takes the place of `harness` where cases have images. Without one, it is given no such cases.
    image_harness: EngineModule | None = None
    #: If it reads only a format of its own: the function of its module that writes a model or an adapter in that.
    convert: Callable[[Conversion], None] | None = None
    #: If it has a program of its own for `settings.quantization`: the function that runs it on the converted model.
    quantize: Callable[[Conversion], None] | None = None
    #: How its users tell it what to serve, if it serves GGUF files.
    gguf_served_by: Literal["command", "Modelfile"] | None = None
    #: If it rounds a part of its work to half precision whatever its weights are, this is the dtype of that part.
    rounds_to: str = ""
    #: Whether it takes a request for each token that it scores.
    scores_by_token: bool = False
    #: With more parameters than this, it needs all the cores of its host. It has only one thread while it shares them.
    most_parameters_beside_others: float = math.inf
    #: Other names for it in a spec.
    aliases: tuple[str, ...] = ()
    #: What tables call it, if that is not its name.
    label: str = ""
    #: The bytes that it takes beside its model.
    memory: int = 5 * _GIB
    #: Whether it is a serving engine, which has a package of its own, with wheels only for Linux.
    serving: bool = False
    #: Whether its GPU kernels can run on the CPU, in Triton's interpreter. It then takes the setting `kernels`.
    interpretable: bool = False
    #: Whether its code for the CPU, unlike that for a GPU, is known to give a request with no adapter its neighbour's.
    lends_adapters_on_cpu: bool = False
    #: Whether the harness starts it as a program, which then gets the CPU shims in the harness's place.
    own_process: bool = False
    #: Whether it is a server that already runs. Then it needs a `url`, and no GPU or weights here.
    remote: bool = False
    #: Whether it is the library that adapters are trained with. That has every LoRA feature, applies them in float32
    #: on a GPU too, spreads a model over as many GPUs as it takes, and can load a tokenizer without torch.
    training_library: bool = False
    #: Whether it may give tokens without their logprobs.
    may_lack_logprobs: bool = False
    #: The further packages that it needs for images.
    image_packages: tuple[str, ...] = ()
    #: Whether it samples by the model's generation_config.json.
    reads_sampling_defaults: bool = True
    #: The top-k that it samples with where nothing sets one.
    default_top_k: int | None = None
    #: The values that some of its `options` can take.
    option_choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Those of its `options` that multiply the number of GPUs that it takes.
    parallel_options: tuple[str, ...] = ()
    #: Patterns for its errors that say too little, each with its cause's code. Named groups are the fields.
    known_errors: Mapping[str, str] = field(default_factory=dict)
    #: Patterns for its errors about a LoRA feature that don't name it, each with the keys of the features it can be.
    feature_errors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: If it has no LoRA for a tower or a projector, this is a pattern for its errors about an adapter there.
    tower_errors: str = ""
    #: A pattern for its error about names in `target_modules` that it has made no room for.
    target_errors: str = ""
    #: The modules that it knows by other names, each with that name, and those that it has no LoRA layer for.
    renamed_modules: Mapping[str, str] = field(default_factory=dict)
    modules_without_lora: tuple[str, ...] = ()
    #: Patterns for its warnings that it leaves out a module, each with its cause's code. The group `key` is the module.
    known_warnings: Mapping[str, str] = field(default_factory=dict)
    #: A pattern for the line of its log that names the attention backend which it really takes.
    attention_line: str = ""
    #: Whether it loads Mistral's consolidated weights where a model has those too.
    prefers_consolidated: bool = False
    #: For a model type and a flag in its config that the engine's own code ignores, the options that make it count.
    options_for_flags: Mapping[tuple[str, str], Mapping[str, str]] = field(default_factory=dict)
    #: A folder in its home whose JSON files follow from its release alone, so that environments can share them.
    shared_cache: str = ""
    #: The server that its users start, whose command a cell gives.
    server: ServerType | None = None
    #: The template of its script in a `repro` folder.
    repro_template: str | None = None

    @property
    def module(self) -> str:
        """The name by which the harness imports the engine's module."""
        return self.harness.__name__

    @property
    def module_for_images(self) -> str:
        """The same where cases have images. The module of an engine that takes none refuses them."""
        return (self.image_harness or self.harness).__name__

    @property
    def converter(self) -> str | None:
        """The name by which the harness finds the engine's `convert`."""
        return function_name(self.convert) if self.convert else None


def function_name(function: Callable[[Conversion], None]) -> str:
    """Returns the name by which the harness finds one of its functions."""
    return f"{function.__module__}:{function.__qualname__}"


# Slow Llama tokenizers need sentencepiece and protobuf, and chat templates need jinja2.
_TOKENIZER = Packages("transformers", ("transformers>=4.31.0", "sentencepiece", "protobuf", "jinja2"))
_TRANSFORMERS = Engine(
    hf,
    replace(_TOKENIZER, with_weights=("torch", "peft>=0.4.0", "accelerate")),
    image_harness=hf_with_images,
    image_packages=("pillow", "torchvision"),
    aliases=("transformers", "peft"),
    label="transformers",
    memory=2 * _GIB,
    training_library=True,
    default_top_k=50,
    option_choices={"call": ("keywords", "config")},
    repro_template="hf.py",
)

_VLLM = Engine(
    vllm,
    Packages("vllm", ("vllm>=0.3.2",), cuda_wheels=("vllm",)),
    image_harness=vllm_with_images,
    serving=True,
    interpretable=True,
    lends_adapters_on_cpu=True,
    reads_sampling_defaults=False,
    parallel_options=("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    known_errors={
        "contains fused 3D MoE weights": "fused_experts",
        r"LoRA is not supported for (?P<key>\w+)": "architecture_refused",
        r"architecture: (?P<key>\w+) does not support LoRA": "architecture_refused",
    },
    known_warnings={
        r"module \S+\.(?P<key>\w+) .* could not be wrapped by any LoRA layer": "module_unsupported",
        r"Ignoring weights for disabled embedding modules .*\b(?P<key>lm_head)": "module_disabled",
    },
    attention_line=r"(?:cuda|selector)\.py:\d+\] Using (?!backend)(?:\w+Enum\.)?(.+?)(?: attention)? backend",
    prefers_consolidated=True,
    shared_cache=".cache/vllm/modelinfos",
    server=VLLM_SERVER,
    repro_template="vllm.py",
)

_SGLANG = Engine(
    sglang,
    Packages("sglang", ("sglang>=0.4.0",), cuda_wheels=("sgl-kernel", "sglang-kernel")),
    image_harness=sglang_with_images,
    serving=True,
    interpretable=True,
    reads_sampling_defaults=False,
    # Its server takes vLLM's names as well as its own.
    parallel_options=(*_VLLM.parallel_options, "tp_size", "pp_size", "dp_size"),
    known_errors={
        # This is a bare KeyError, from joining q_proj, k_proj and v_proj into one module.
        r": '[\w.]+\.(?P<key>[kv]_proj)\.lora_[AB]\.weight'": "missing_partner",
        "can be used as the string for target module": "targets_pattern",
    },
    feature_errors={
        r"index \d+ is out of range|list index out of range": ("layer_replication",),
        "Sizes of tensors must match|does not match weight shape": ("rank_pattern", "use_bdlora"),
        r"too many indices for tensor of dimension 1|Cannot find target module name for [\w.]+norm": (
            "kasa_config",
            "modules_to_save",
            "base_bias",
        ),
    },
    tower_errors="string for target module|LoRA memory pool configuration|LoRA buffer shape",
    target_errors="LoRA memory pool configuration",
    renamed_modules={"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
    modules_without_lora=("c_attn", "c_fc", "c_proj"),
    options_for_flags={("llama", "mlp_bias"): {"model_impl": "transformers"}},
    server=SGLANG_SERVER,
    repro_template="sglang.py",
)

_GGUF_FEATURE_ERRORS = {
    "lora_magnitude_vector": ("dora",),
    r"lora_B\.bias": ("bias",),
    r"base_layer\.bias|_proj\.bias": ("base_bias",),
    # Where lm_head shares the embeddings' weights, the server applies their update to it as well, and dies.
    r"GGML_ASSERT\(ggml_can_mul_mat": ("embeddings",),
    "trainable_tokens": ("trainable_token_indices",),
    r"(lm_head|embed_tokens)\.weight': Not a lora_A": ("modules_to_save",),
}

_LLAMA_CPP = Engine(
    llama_cpp,
    LLAMA_CPP,
    convert=gguf_conversion.convert,
    quantize=llama_cpp.quantize,
    gguf_served_by="command",
    # It keeps its KV cache in this by default, on any device.
    rounds_to="float16",
    scores_by_token=True,
    most_parameters_beside_others=500_000_000,
    aliases=("llama-server", "llama-cpp", "llama_cpp", "llamacpp"),
    memory=_GIB,
    may_lack_logprobs=True,
    feature_errors=_GGUF_FEATURE_ERRORS,
)


def _server_of(library: Engine, packages: str, harness: EngineModule, image_harness: EngineModule) -> Engine:
    """Returns the engine that runs a library as a server. Its warnings stay in that server's process."""
    return replace(
        library,
        harness=harness,
        image_harness=image_harness,
        packages=packages,
        own_process=True,
        reads_sampling_defaults=True,
        known_warnings={},
        repro_template=None,
    )


ENGINES = {
    "hf": _TRANSFORMERS,
    "vllm": _VLLM,
    "sglang": _SGLANG,
    "vllm-server": _server_of(_VLLM, "vllm", vllm_server, vllm_server_with_images),
    "sglang-server": _server_of(_SGLANG, "sglang", sglang_server, sglang_server_with_images),
    "llama.cpp": _LLAMA_CPP,
    "ollama": replace(
        _LLAMA_CPP,
        harness=ollama,
        packages=OLLAMA,
        quantize=ollama_program.quantize,
        gguf_served_by="Modelfile",
        aliases=(),
        known_errors={r"(?i)lora(s| adapters) are (not|no longer)|ADAPTER.* not supported": "takes_no_adapter"},
    ),
    # It needs a tokenizer to spell the ids that a server gives.
    "openai": Engine(
        openai, _TOKENIZER, image_harness=openai_with_images, memory=_GIB // 2, remote=True, may_lack_logprobs=True
    ),
}
#: This stands for every engine that is a file of the user's. Such a file may run either serving engine.
OWN_CODE = Engine(script, "hf", may_lack_logprobs=True, parallel_options=_SGLANG.parallel_options)


def is_script(engine: str) -> bool:
    """Returns whether the engine that a spec names is a Python file of the user's."""
    return engine.endswith(".py")


def engine_type(engine: str) -> Engine:
    """Returns the row of an engine that a spec names."""
    return OWN_CODE if is_script(engine) else ENGINES[engine]


def families() -> dict[str, Packages]:
    """Returns the packages of each engine that has its own. It stands for the family of engines that share them."""
    return {name: row.packages for name, row in ENGINES.items() if isinstance(row.packages, Packages)}


def serving_packages() -> dict[str, str]:
    """Returns the name of each serving engine's family, by the name of its package."""
    return {packages.package: name for name, packages in families().items() if ENGINES[name].serving}


def family(engine: str, pinned: Collection[str]) -> str:
    """Returns the name of the engine whose packages this one needs, in an entry that pins those packages.

    The user's own code belongs to the serving engine that its entry pins, if there is one.
    """
    if is_script(engine):
        for package, serving_family in serving_packages().items():
            if package in pinned:
                return serving_family
    packages = engine_type(engine).packages
    return packages if isinstance(packages, str) else engine


def main_packages() -> tuple[str, ...]:
    """Returns the packages whose versions are shown for every cell. The likeliest culprit is first."""
    return (
        *serving_packages(),
        *CONDA_PACKAGES,
        GGUF_CONVERTER,
        "transformers",
        "peft",
        "tokenizers",
        "torch",
        "accelerate",
    )
