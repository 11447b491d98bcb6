"""What the tool knows of the command lines of vLLM's and SGLang's servers. Flags are named without their dashes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(frozen=True)
class ServerType:
    """The facts about one server's command line."""

    #: The engine that runs it, and its package.
    engine: str
    package: str
    #: The words with which its docs start it.
    program: tuple[str, ...]
    #: The flag that names the model. With `model_comes_first`, the model may also be the first word, with no flag.
    model_flag: str
    model_comes_first: bool
    tokenizer_flag: str
    #: It takes NAME=PATH, or JSON with these two keys.
    adapters_flag: str
    adapter_keys: tuple[str, str]
    #: The name that a request must give to get an adapter.
    request_name: str
    #: The switches of its plain command for an adapter, each with the releases that it is for.
    plain_switches: Mapping[str, str]
    #: Other spellings of flags.
    aliases: Mapping[str, str]
    #: The flags whose value is a path. For a folder, the file in it that the server reads is given.
    path_flags: Mapping[str, str]
    #: The flags whose values multiply to the number of GPUs that it takes.
    parallel_flags: frozenset[str]
    #: A pattern for the flags that mean nothing without a GPU, or in whose place a run on the CPU has its own.
    gpu_flags: str
    #: The highest rank that it takes unless it is told another. None means that it goes by its adapters.
    default_rank_limit: int | None = None
    #: The values that its limit on the rank can have. If there are none, it can have any.
    rank_limits: tuple[int, ...] = ()
    #: The variable that must be set for adapters to be loaded while it runs, if `--enable-lora` is not enough.
    loading_variable: str = ""
    #: The switch that turns its prefix cache off.
    no_cache_switch: str = ""
    #: The switch without which it leaves out an adapter on the embeddings, and the releases that have it.
    embeddings_switch: tuple[str, str] | None = None
    #: The switch without which it takes no images for some types of model, and those types.
    image_switch: str = ""
    image_switch_for: tuple[str, ...] = ()
    #: The switch that makes it take no images, and the flag whose JSON limits their number.
    text_only_switch: str = ""
    media_limit_flag: str = ""
    #: The switch without which it leaves out an adapter on the tower and the projector, and the releases that have it.
    tower_switch: tuple[str, str] | None = None
    #: The flag that takes settings for the image processor as JSON, and their key in that unless they are at its top.
    processor_flag: tuple[str, str] = ("", "")
    #: Whether it loads its image processor from where it loads its tokenizer.
    processor_follows_tokenizer: bool = False
    #: The flag and its value that turn the model's generation_config.json off.
    own_sampling_defaults: tuple[str, str] = ("", "")
    #: The flag that takes a folder with another generation_config.json, and the one that takes single values as JSON.
    generation_config_flag: str = ""
    sampling_flag: str = ""
    #: The flag that takes JSON with keys of the model's config, if the server then stops at their `eos_token_id`.
    stop_ids_flag: str = ""
    #: Whether `--chat-template` uses a file just as it is. SGLang drops the line ends around its text.
    reads_template_exactly: bool = True
    #: The flag that names a tokenizer's revision on the hub, if it has one.
    tokenizer_revision_flag: str = ""
    #: The value of `--lora-target-modules` that stands for every module, if it has one.
    all_modules: str = ""
    #: Whether listing an adapter turns LoRA on, with no `--enable-lora`.
    adapters_enable_lora: bool = False
    #: The flags that take several values.
    list_flags: frozenset[str] = field(default_factory=frozenset)

    @property
    def known_flags(self) -> frozenset[str]:
        """The flags that the tool reads. The servers take any start of such a name for the whole of it."""
        named = (self.model_flag, self.tokenizer_flag, self.adapters_flag, self.sampling_flag, self.stop_ids_flag)
        return frozenset(filter(None, named)) | self.parallel_flags | self.path_flags.keys() | SHARED_FLAGS

    @property
    def settled_flags(self) -> frozenset[str]:
        """The flags that are not passed on as written, since a run or a script has found its own files and dtype."""
        for_files = (self.model_flag, self.tokenizer_flag, self.adapters_flag, "revision", "tokenizer-revision")
        return frozenset((*for_files, "dtype"))


#: Both servers have these flags, and mean the same by them.
SHARED_FLAGS = _names(
    "api-key default-chat-template-kwargs dtype enable-lora host lora-target-modules max-lora-rank port quantization "
    "revision served-model-name trust-remote-code"
)
#: A flag whose name matches this takes a key.
SECRET_FLAGS = r"(^|-)(api-key|hf-token|password|secret)$"
#: These say where the server listens, who may ask it, or where it keeps downloads. No answer depends on them.
ADDRESS_FLAGS = (
    rf"{SECRET_FLAGS}|^(host|port|uds|root-path|fastapi-root-path|download-dir|allow-credentials)$"
    r"|^(enable-)?ssl-|^allowed-(origins|methods|headers)$"
)
#: These would have the server reach other machines, write or delete files, run further code or load further models.
NEVER_RUN_FLAGS = (
    r"(^|-)(host|ports?|addr|address|endpoints?|urls?|ip|dirs?|directory|folder|path|file|plugin|middleware)$"
    r"|^(nnodes|node-rank|headless|api-server-count|worker-cls|worker-extension-cls|scheduler-cls|logits-processors"
    r"|tool-server|load-format|model-loader-extra-config|distributed-executor-backend|use-ray|enable-trace)$"
    r"|^(speculative|spec-|disaggregation|hicache|kv-transfer|kv-events|ec-transfer|profiler|otlp|data-parallel-)"
    r"|grpc|lmcache|hierarchical-cache|remote-instance|custom-weight-loader|forward-hooks"
    r"|^(delete|del|export|save|watermark)(-|$)|dump|log-requests-target|code-revision"
)
#: A server refuses these once it has only one GPU.
WITH_SEVERAL_GPUS_FLAGS = r"eplb|expert-parallel|context-parallel|dp-attention|dp-lm-head|^(ep|moe-dp|attn-cp)(-size)?$"
#: For each flag that loads a plugin, the flags that may name something in it.
PLUGIN_FLAGS = {
    "tool-parser-plugin": ("tool-call-parser", "enable-auto-tool-choice"),
    "reasoning-parser-plugin": ("reasoning-parser",),
}
_GPU_FLAGS = (
    r"^(quantization|kv-cache-dtype|device)$"
    r"|cuda-?graph|flashinfer|attention-backend|offload|all-reduce|expert-parallel|moe-(runner-|a2a-)?backend"
)

VLLM_SERVER = ServerType(
    engine="vllm-server",
    package="vllm",
    program=("vllm", "serve"),
    model_flag="model",
    model_comes_first=True,
    tokenizer_flag="tokenizer",
    adapters_flag="lora-modules",
    adapter_keys=("name", "path"),
    request_name="{adapter}",
    plain_switches={"enable-lora": ""},
    aliases={
        "tp": "tensor-parallel-size",
        "pp": "pipeline-parallel-size",
        "dp": "data-parallel-size",
        "q": "quantization",
        "cc": "compilation-config",
        "ac": "attention-config",
        "sc": "speculative-config",
        "ep": "enable-expert-parallel",
        "dcp": "decode-context-parallel-size",
        "pcp": "prefill-context-parallel-size",
        **{f"O{level}": "compilation-config" for level in ("", 0, 1, 2, 3)},
    },
    path_flags={
        "chat-template": "",
        "generation-config": "generation_config.json",
        "hf-config-path": "config.json",
    },
    parallel_flags=_names("tensor-parallel-size pipeline-parallel-size data-parallel-size"),
    gpu_flags=rf"{_GPU_FLAGS}|^(gpu-memory-utilization|max-model-len|max-num-seqs|max-num-batched-tokens|swap-space"
    r"|block-size|kv-cache-memory(-bytes)?|compilation-config|attention-config|optimization-level|lora-dtype"
    r"|fully-sharded-loras|calculate-kv-scales|async-scheduling|no-enforce-eager|\w+-context-parallel-size)$",
    default_rank_limit=16,
    rank_limits=(1, 8, 16, 32, 64, 128, 256, 320, 512),
    loading_variable="VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    no_cache_switch="no-enable-prefix-caching",
    embeddings_switch=("enable-lora-embedding-modules", ">=0.35"),
    text_only_switch="language-model-only",
    media_limit_flag="limit-mm-per-prompt",
    tower_switch=("enable-tower-connector-lora", ">=0.14"),
    processor_flag=("mm-processor-kwargs", ""),
    own_sampling_defaults=("generation-config", "vllm"),
    generation_config_flag="generation-config",
    sampling_flag="override-generation-config",
    tokenizer_revision_flag="tokenizer-revision",
    list_flags=_names("lora-modules lora-target-modules served-model-name api-key cudagraph-capture-sizes"),
)

SGLANG_SERVER = ServerType(
    engine="sglang-server",
    package="sglang",
    program=("python3", "-m", "sglang.launch_server"),
    model_flag="model-path",
    model_comes_first=False,
    tokenizer_flag="tokenizer-path",
    adapters_flag="lora-paths",
    adapter_keys=("lora_name", "lora_path"),
    request_name="{model}:{adapter}",
    plain_switches={
        "enable-lora": ">=0.4.9.post3",
        "disable-radix-cache": "<0.5",
        "disable-cuda-graph": "<0.4.6.post2",
    },
    aliases={
        "model": "model-path",
        **dict.fromkeys(("tp", "tensor-parallel-size"), "tp-size"),
        **dict.fromkeys(("pp", "pipeline-parallel-size"), "pp-size"),
        **dict.fromkeys(("dp", "data-parallel-size"), "dp-size"),
    },
    path_flags={"chat-template": "", "completion-template": ""},
    parallel_flags=_names("tp-size pp-size dp-size"),
    gpu_flags=rf"{_GPU_FLAGS}|^(mem-fraction-static|context-length|max-total-tokens|max-running-requests|page-size"
    r"|(lora|sampling|grammar)-backend|enable-torch-compile|enable-dp-attention|ep(-size)?|base-gpu-id|gpu-id-step"
    r"|enable-p2p-check|enable-deterministic-inference|enable-memory-saver|torchao-config)$",
    no_cache_switch="disable-radix-cache",
    image_switch="enable-multimodal",
    image_switch_for=("gemma3", "llama4", "step3_vl"),
    processor_flag=("mm-process-config", "image"),
    processor_follows_tokenizer=True,
    own_sampling_defaults=("sampling-defaults", "openai"),
    stop_ids_flag="json-model-override-args",
    reads_template_exactly=False,
    all_modules="all",
    adapters_enable_lora=True,
    list_flags=_names("lora-paths lora-target-modules"),
)

SERVERS = (VLLM_SERVER, SGLANG_SERVER)
