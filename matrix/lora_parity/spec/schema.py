"""The shape of a spec file, as pydantic models. An editor shows each model's docstring to whoever writes a spec."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    model_validator,
)
from pydantic_core import PydanticCustomError

from lora_parity.core.checks import CHECKS
from lora_parity.core.engines import ENGINES, engine_type
from lora_parity.core.errors import unknown
from lora_parity.core.features import SYNTHETIC
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.spec.field_types import (
    Address,
    Autocast,
    Axis,
    CudaImageName,
    CudaVersion,
    Dtype,
    EngineName,
    FloatDtype,
    ImageName,
    PackageAxes,
    PackageName,
    PythonVersion,
    Regex,
    RopeScaling,
    SlidingWindow,
    Text,
    VariableName,
    WheelAddress,
    one_of,
    parse_size,
    short_for,
)

DEVICES = ("cpu", "cuda")
EXECUTORS = ("local", "ray")
CASE_FORMATS = ("jsonl", "json", "csv", "tsv", "text", "xlsx", "parquet")
#: The types of a GGUF file, by llama.cpp's names for them.
GGUF_TYPES = (
    *("f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_0", "q5_1", "q4_k_m", "q4_k_s", "q4_0", "q4_1"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k", "iq4_nl", "iq4_xs"),
)
#: These quantise nothing. Each stands for a dtype, or for the run's own.
UNQUANTISED_TYPES = {"none": None, "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
BITSANDBYTES_TYPES = ("nf4", "fp4", "int8")
QUANTIZATIONS = ("none", "awq", "gptq", "bitsandbytes", *BITSANDBYTES_TYPES, *GGUF_TYPES)
#: The case file's own images; those, or else the built-in drawn ones; or none from a column of the file.
IMAGE_CHOICES = ("file", "drawn", "none")
STRESS_SETS = ("auto", "all", "short", "none")
MATCHES = ("exact", "normalised", "regex", "last_number", "choice")

#: The type of the validation error for a key that a section doesn't have. Its context holds `key` and `cause`.
UNKNOWN_KEY = "key"


class Section(BaseModel):
    """A mapping in a spec. It refuses unknown keys, and takes a key without a value as one that was left out."""

    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _only_known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                cause = unknown("key", key, cls.model_fields)
                raise PydanticCustomError(UNKNOWN_KEY, "{cause}", {"cause": cause, "key": key})
        return {key: value for key, value in data.items() if value is not None}


class AdapterSection(Section):
    """An adapter is a folder or hub id, written as plain text, or is synthetic. An entry may name a merged one."""

    #: A folder, a hub id, or `id@revision`.
    path: Text | None = None
    #: The kind of random adapter to make, such as `plain` or `rslora`.
    synthetic: Annotated[str, one_of("synthetic adapter", SYNTHETIC)] | None = None
    #: The seed of a synthetic adapter's weights.
    seed: int = Field(0, ge=0, lt=2**32)
    #: A checkpoint or a GGUF file that has the adapter merged in. Only an entry can have it.
    merged: Text | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> AdapterSection:
        sources = [source for source in (self.path, self.synthetic, self.merged) if source is not None]
        if len(sources) != 1:
            raise ValueError(
                "an adapter is a folder, a hub id, or `{synthetic: KIND}`; in an entry also `{merged: DIR}`."
            )
        return self


Adapters = dict[Text, Annotated[AdapterSection, short_for("path")]]


class Generation(Section):
    """These settings for generating have transformers' names. Only those that are set are passed to an engine."""

    #: The most tokens of an answer. It is 32 if the spec doesn't set it.
    max_new_tokens: int | None = Field(None, ge=1, le=1_000_000)
    #: The fewest tokens of an answer.
    min_new_tokens: int | None = Field(None, ge=0)
    #: With more than 1, answers come from beam search.
    num_beams: int | None = Field(None, ge=1)
    #: How much beam search favours long answers.
    length_penalty: float | None = None
    #: When beam search ends: `true`, `false` or `never`.
    early_stopping: Annotated[bool | Literal["never"], Field(union_mode="left_to_right")] | None = None
    #: How much a token that has come already is held back.
    repetition_penalty: float | None = Field(None, gt=0)
    #: No run of so many tokens may come twice.
    no_repeat_ngram_size: int | None = Field(None, ge=0)
    #: Texts at which an answer ends.
    stop_strings: Axis[Text] | None = None
    #: Tokens at which an answer ends.
    eos_token_id: Axis[int] | None = None
    #: The token that starts a text.
    bos_token_id: int | None = None
    #: The token with which a batch is padded.
    pad_token_id: int | None = None
    #: Whether tokens are drawn at random. The check `sampling` then takes the place of `generation`.
    do_sample: bool | None = None
    #: What the logits are divided by before a draw.
    temperature: float | None = Field(None, ge=0)
    #: Only the likeliest tokens, up to this much probability, are drawn from.
    top_p: float | None = Field(None, gt=0, le=1)
    #: Only so many of the likeliest tokens are drawn from.
    top_k: int | None = Field(None, ge=0)
    #: Only tokens with at least this share of the likeliest one's probability are drawn from.
    min_p: float | None = Field(None, ge=0, le=1)

    def settings(self) -> dict[str, Any]:
        """Returns the settings that are set, by name."""
        return {name: value for name, value in self if value is not None}


class SettingsSection(Section):
    """Each of these settings has one name here, whatever each engine calls it."""

    #: `eager`, `sdpa`, `flash_attention`, `flashinfer`, `triton`, `xformers`, or the engine's own name for one.
    attention: Axis[Text] = []
    #: SGLang's name for its LoRA kernels.
    lora_backend: Axis[Text] = []
    #: `native`, or `triton` to run the engine's GPU kernels on the CPU, in Triton's interpreter.
    kernels: Axis[Annotated[str, one_of("kind of kernels", ("native", "triton"))]] = []
    #: The number of GPUs that share the model.
    tensor_parallel: Axis[Annotated[int, Field(ge=1)]] = []
    #: `none`; `bitsandbytes`, which is NF4 with double quantisation; for `hf` also `nf4`, `fp4` or `int8`; `awq` or
    #: `gptq`, with such a checkpoint as the entry's `model`; or a type of GGUF, such as `q8_0`.
    quantization: Axis[
        Annotated[str, one_of("quantization", QUANTIZATIONS, {"bnb": "bitsandbytes"}, any_case=True)]
    ] = []
    #: `model` for the model's own, `none`, or like `{rope_type: dynamic, factor: 2.0}`.
    rope_scaling: Axis[RopeScaling] = []
    #: `true` for the model's own, `false`, or a number of tokens.
    sliding_window: Axis[SlidingWindow] = []
    #: Whether the engine reuses what it has computed for the start of an earlier prompt.
    prefix_caching: Axis[bool] = []
    #: With `false`, the engine uses CUDA graphs.
    eager: Axis[bool] = []
    #: `fast` or `slow`.
    tokenizer_mode: Axis[Annotated[str, one_of("tokenizer mode", ("fast", "slow"))]] = []
    #: Whether `hf` merges the adapter into the model before it answers.
    merged: Axis[bool] = []
    #: `float16` or `bfloat16`, for `hf` to compute under `torch.autocast`; or `false`.
    autocast: Axis[Autocast] = []
    #: The side on which `hf` pads a batch: `left`, as it does by default, or `right`.
    padding_side: Axis[Annotated[str, one_of("padding side", ("left", "right"))]] = []
    #: How many prompts are answered at once, from 1 to 32.
    batch_size: Axis[Annotated[int, Field(ge=1, le=32)]] = []


class EnvironmentSection(Section):
    """An environment that exists already is named by its interpreter, its Docker image or its .sif file.

    For llama.cpp and Ollama, `programs` names the server, or its folder. The Python packages are still installed.
    """

    #: An interpreter, or the folder of a venv.
    python: Text | None = None
    #: A Docker image that has been pulled.
    image: ImageName | None = None
    #: A `.sif` file.
    apptainer: Text | None = None
    #: Your `llama-server` or `ollama`, or its folder. It runs beside a venv that the tool builds.
    programs: Text | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> EnvironmentSection:
        if len(self.model_fields_set) != 1:
            raise ValueError(
                "an environment is `{python: PATH}`, `{image: NAME}`, `{apptainer: FILE}` or `{programs: PATH}`."
            )
        return self

    @property
    def kind(self) -> str:
        """The one key that is set."""
        return next(key for key, value in self if value)

    @property
    def text(self) -> str:
        """The value of the one key that is set."""
        return str(getattr(self, self.kind))


class Axes(Section):
    """Runs can differ along these axes. They are also what an `exclude` rule can name."""

    #: `hf`, `vllm`, `sglang`, `vllm-server`, `sglang-server`, `llama.cpp`, `ollama`, `openai`, or a Python file of your
    #: own. Several engines in one entry share one environment.
    engine: Axis[EngineName] = []
    #: Such as `"3.11"`. Left open, it is one that has wheels for the pins; in a venv, the tool's own if that does.
    python: Axis[PythonVersion] = []
    #: Such as `"12.9"`. It picks the builds of torch and of the engine. Without a GPU, the entry is `skipped`.
    cuda: Axis[CudaVersion] = []
    #: `float32`, `float16`, `bfloat16`, or `auto` for the library's own default. Left out, it is float32 on the CPU,
    #: and float16 with interpreted kernels or on a GPU. There, an `hf` reference stays in float32 if it fits, and Gemma
    #: 2, Gemma 3 and GLM-4, which overflow in float16, take bfloat16.
    dtype: Axis[Dtype] = []
    #: Any packages, each at a release, in a range, or at `git+URL@commit`. A folder's URL is `file:///PATH`, and a
    #: commit's wheel is built on this machine. A range stands for the last patch of each minor release in it.
    #: `llama.cpp` takes a build number, and `llama-cpp-python` is its converter.
    packages: PackageAxes = {}
    #: What each engine has under a name of its own, such as the attention back end.
    settings: SettingsSection | None = None
    #: For each engine, keywords for `from_pretrained`, `vllm.LLM` or `sglang.Engine`. A value that starts with `./` is
    #: a file beside the spec. `hf: {call: config}` passes the generation settings as a `GenerationConfig`.
    options: dict[EngineName, dict[str, Axis[Any]]] = {}
    #: Environment variables for the engine.
    env: dict[VariableName, Axis[str]] = {}
    #: An environment that you have already. It rules out `python` and `cuda`; and `packages`, except for `hf`, whose
    #: packages are then laid over it.
    environment: Axis[EnvironmentSection] = []

    def named(self) -> dict[str, list[Any]]:
        """Returns the values of each axis that is given, but for the engine, under the name that results use."""
        axes: dict[str, list[Any]] = {
            "python": self.python,
            "cuda": self.cuda,
            "dtype": self.dtype,
            "environment": [environment.text for environment in self.environment],
        }
        for name, values in self.packages.items():
            axes[f"packages.{name}"] = values
        for name, values in self.settings or ():
            axes[f"settings.{name}"] = values
        for engine, options in self.options.items():
            for name, values in options.items():
                axes[f"options.{engine}.{name}"] = values
        for name, values in self.env.items():
            axes[f"env.{name}"] = values
        return {name: values for name, values in axes.items() if values}


class Entry(Axes):
    """An entry stands for one run for each combination of its axes' values.

    A list under any key from `engine` to `environment` is an axis; write a list that is one value as `[[a, b]]`.
    Only `engine` or `serve` is required, and nothing is inherited from the reference.
    """

    #: Your server's command, or `@` and the file that holds it. The engine, the model, the tokenizer and the adapters
    #: follow from it, and the tool arranges nothing for them.
    serve: Text | None = None
    #: For llama.cpp and Ollama: whether the tool only converts the files, and arranges nothing else.
    plain: bool = False
    #: Pinned packages that override what other packages require, as `pip install -U` would.
    force: Axis[PackageName] = []
    #: Another model for this entry alone, such as a quantised checkpoint.
    model: Text | None = None
    #: Another tokenizer for this entry alone.
    tokenizer: Text | None = None
    #: Other files for some of the spec's adapters, such as a retrained one or `{merged: FOLDER}`.
    adapters: Adapters = {}
    #: Other generation settings for this entry alone.
    generation: Generation | None = None
    #: Further package indexes for this entry.
    indexes: Axis[Address] = []
    #: The addresses of wheels to install.
    wheels: Axis[WheelAddress] = []
    #: The address of a server that is running, for the engine `openai`.
    url: Address | None = None
    #: The environment variable that holds that server's key.
    api_key_variable: VariableName | None = None
    #: With `serve` or `url`: the `model` that requests give for each adapter.
    served_as: dict[Text, Text] = {}
    #: With `serve` or `url`: whether requests carry the chat template's options.
    send_template_options: bool = False

    @model_validator(mode="after")
    def _has_an_engine_or_a_command(self) -> Entry:
        if not self.serve and not self.engine:
            raise ValueError("`engine` is missing.")
        for key in ("model", "tokenizer", "adapters", "url", "plain"):
            if self.serve and getattr(self, key):
                raise ValueError(f"`{key}` can't go with `serve`, whose command says what is served.")
        return self

    @model_validator(mode="after")
    def _leaves_an_environment_as_it_is(self) -> Entry:
        if all(environment.programs for environment in self.environment):
            return self
        keys = ["python", "cuda", "force", "indexes", "wheels", "url"]
        takes_overlay = all(engine_type(engine).training_library for engine in self.engine)
        if not (self.engine and takes_overlay):
            keys.insert(0, "packages")
        for key in keys:
            if getattr(self, key):
                raise ValueError(f"`{key}` can't go with `environment`, which is used as it is.")
        if "torch" in self.packages:
            raise ValueError("torch can't be pinned beside `environment`, which supplies it.")
        return self

    @model_validator(mode="after")
    def _has_a_url_only_for_a_server(self) -> Entry:
        all_remote = [name for name, engine in ENGINES.items() if engine.remote]
        remote_here = [name for name in self.engine if name in all_remote]
        if remote_here and not self.url:
            raise ValueError(f"`engine: {remote_here[0]}` needs the `url` of a running server.")
        is_remote = bool(remote_here) and remote_here == self.engine
        names = "` or `".join(all_remote)
        for key in ("url", "api_key_variable"):
            if getattr(self, key) and not is_remote:
                raise ValueError(f"`{key}` is for an entry whose only engine is `{names}`.")
        for key in ("served_as", "send_template_options"):
            if getattr(self, key) and not (is_remote or self.serve or self.plain):
                raise ValueError(f"`{key}` is for an entry whose only engine is `{names}`, or one with `serve`.")
        return self


class StressSection(Section):
    """This chooses among the built-in cases that cover what a user's own tend to miss."""

    #: `short`, `all` or `none`. `auto` is `short` on the CPU and `all` on a GPU. `stress: short` is short for this.
    cases: Annotated[str, one_of("set of stress cases", STRESS_SETS, {"off": "none", "false": "none"})] = "auto"
    #: Whether they can change a cell's status, as your own cases do.
    strict: bool = False


class TaskSection(Section):
    """This says how the `task` check matches an answer with the expected one."""

    #: `exact`, `normalised`, `regex`, `last_number` or `choice`. Left out, it follows from the cases.
    match: Annotated[str, one_of("match", MATCHES, {"normalized": "normalised"})] | None = None
    #: A regular expression whose first group is the answer.
    pattern: Regex | None = None
    #: The answers to choose from, for the cases that have none of their own.
    choices: list[Text] = []

    @model_validator(mode="after")
    def _keys_fit_the_match(self) -> TaskSection:
        if self.match == "regex" and self.pattern is None:
            raise ValueError("`match: regex` needs a `pattern`.")
        for key, match in (("pattern", "regex"), ("choices", "choice")):
            if getattr(self, key) and self.match not in (None, match):
                raise ValueError(f"`{key}` goes with `match: {match}`, not with `{self.match}`.")
        if self.pattern and self.choices:
            raise ValueError("give `pattern` or `choices`, not both.")
        return self


class ToleranceSection(Section):
    """These limits take the place of the tool's own, for one dtype."""

    #: The most by which logprobs may differ on average.
    mean_abs: float | None = Field(None, gt=0)
    #: The most by which any one logprob may differ.
    max_abs: float | None = Field(None, gt=0)
    #: How far the share of the adapter's effect that a run reproduces may be from 1.
    slope: float | None = Field(None, gt=0)


class Columns(Section):
    """This gives the case file's own name for each part of a case."""

    #: The column that names the case.
    id: Text | None = None
    #: The column with the prompt as plain text.
    prompt: Text | None = None
    #: The column with a chat.
    messages: Text | None = None
    #: The column with the right answer.
    expected: Text | None = None
    #: The column with the answers to choose from.
    choices: Text | None = None
    #: The column with the images.
    images: Text | None = None


class CasesSection(Section):
    """This names the case file and says how to read it. A path alone is written as plain text."""

    #: The case file.
    path: Text
    #: `jsonl`, `json`, `csv`, `tsv`, `text`, `xlsx` or `parquet`, where the file's name doesn't tell.
    format: Annotated[str, one_of("format", CASE_FORMATS, {"txt": "text"})] | None = None
    #: Such as `cp1252`, for a file that is neither UTF-8 nor UTF-16.
    encoding: Text | None = None
    #: A text that makes each prompt from a row's columns, such as `Ticket: {text}`.
    template: Text | None = None
    #: The file's own names for the parts of a case.
    columns: Columns = Field(default_factory=Columns)
    #: `file` takes the file's own images. `drawn` adds built-in ones if it has none. `none` leaves them unread.
    images: Annotated[str, one_of("choice of images", IMAGE_CHOICES, {"false": "none", "off": "none"})] = "file"

    @model_validator(mode="after")
    def _has_one_source_of_prompts(self) -> CasesSection:
        sources = [source for source in (self.template, self.columns.prompt, self.columns.messages) if source]
        if len(sources) > 1:
            raise ValueError("give only one of `template`, the column for `prompt` and the column for `messages`.")
        return self


class SpecFile(Section):
    """A spec names a model, its adapters and some cases, and the runs to compare with a reference."""

    #: A folder, a hub id, or `id@revision`. Set `HF_TOKEN` for a gated or private one.
    model: Text
    #: The same forms. Left out, it is the one that was saved with the adapters, or else the model's.
    tokenizer: Text | None = None
    #: A name for each adapter, with its folder, its hub id, or `{synthetic: KIND}`.
    adapters: Adapters = {}
    #: Whether to run a small random model of the same architecture, which needs no weights.
    miniature: bool = False
    #: The file with the prompts.
    cases: Annotated[CasesSection, short_for("path")]
    #: The `chat_template_kwargs` that the trainer used, for each chat that has none of that name.
    template_options: dict[Text, JsonValue] = {}
    #: From a file with more cases, so many are drawn, with a fixed seed.
    max_cases: int = Field(256, ge=1)
    #: How answers are generated.
    generation: Generation | None = None
    #: The checks to make. Left out, they are all that apply. With only `tokens` and `text`, `hf` needs no torch or
    #: weights. Cases with images always add `image`.
    checks: Axis[Annotated[str, one_of("check", CHECKS)]] = []
    #: Which of the built-in stress cases are added.
    stress: Annotated[StressSection, short_for("cases")] = Field(default_factory=StressSection)
    #: How the check `task` tells a right answer.
    task: TaskSection | None = None
    #: How many tokens the check `sampling` draws at each place, in the place of 512. It turns that check on.
    samples: int | None = Field(None, ge=1, le=1_000_000)
    #: Your own tolerances for each dtype, in the place of the measured ones.
    tolerances: dict[FloatDtype, ToleranceSection] = {}
    #: `cpu` or `cuda`. `auto` takes a GPU where there is one.
    device: Annotated[str, one_of("device", DEVICES, auto=True)] = "auto"
    #: `docker` or `venv`. `auto` takes Docker if it works here.
    runtime: Annotated[str, one_of("runtime", RUNTIMES, auto=True)] = "auto"
    #: `local`, or `ray` for a cluster.
    executor: Annotated[str, one_of("executor", EXECUTORS)] = "local"
    #: The most runs at once. Left out, it is as many as the machine allows.
    jobs: int | None = Field(None, ge=1, le=10_000)
    #: The disk that environments may take, such as `40GB`.
    cache_limit: Annotated[int | None, BeforeValidator(lambda size: parse_size(str(size)))] = None
    #: The image under the Docker environments.
    base_image: ImageName | None = None
    #: The image from which nvcc is taken.
    cuda_image: CudaImageName = "nvidia/cuda:{cuda}.0-devel-ubuntu22.04"
    #: Package indexes beside the default one.
    indexes: Axis[Address] = []
    #: The seconds that an engine may go without progress.
    timeout: float = Field(600, gt=0)
    #: Whether the model's own code may run.
    trust_remote_code: bool = False
    #: The entry whose answers count as right. It has no lists. `run` needs it, and a search doesn't.
    reference: Entry | None = None
    #: The entries to compare with the reference.
    matrix: list[Entry] = []
    #: Runs to leave out, each in the shape of an entry. One that matches no run is an error.
    exclude: list[Axes] = []
