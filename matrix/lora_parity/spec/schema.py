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

    path: Text | None = None
    synthetic: Annotated[str, one_of("synthetic adapter", SYNTHETIC)] | None = None
    seed: int = Field(0, ge=0, lt=2**32)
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

    max_new_tokens: int | None = Field(None, ge=1, le=1_000_000)
    min_new_tokens: int | None = Field(None, ge=0)
    num_beams: int | None = Field(None, ge=1)
    length_penalty: float | None = None
    early_stopping: Annotated[bool | Literal["never"], Field(union_mode="left_to_right")] | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    no_repeat_ngram_size: int | None = Field(None, ge=0)
    stop_strings: Axis[Text] | None = None
    eos_token_id: Axis[int] | None = None
    bos_token_id: int | None = None
    pad_token_id: int | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0)
    min_p: float | None = Field(None, ge=0, le=1)

    def settings(self) -> dict[str, Any]:
        """Returns the settings that are set, by name."""
        return {name: value for name, value in self if value is not None}


class SettingsSection(Section):
    """Each of these settings has one name here, whatever each engine calls it."""

    attention: Axis[Text] = []
    lora_backend: Axis[Text] = []
    kernels: Axis[Annotated[str, one_of("kind of kernels", ("native", "triton"))]] = []
    tensor_parallel: Axis[Annotated[int, Field(ge=1)]] = []
    quantization: Axis[
        Annotated[str, one_of("quantization", QUANTIZATIONS, {"bnb": "bitsandbytes"}, any_case=True)]
    ] = []
    rope_scaling: Axis[RopeScaling] = []
    sliding_window: Axis[SlidingWindow] = []
    prefix_caching: Axis[bool] = []
    eager: Axis[bool] = []
    tokenizer_mode: Axis[Annotated[str, one_of("tokenizer mode", ("fast", "slow"))]] = []
    merged: Axis[bool] = []
    autocast: Axis[Autocast] = []
    padding_side: Axis[Annotated[str, one_of("padding side", ("left", "right"))]] = []
    batch_size: Axis[Annotated[int, Field(ge=1, le=32)]] = []


class EnvironmentSection(Section):
    """An environment that exists already is named by its interpreter, its Docker image or its .sif file.

    For llama.cpp and Ollama, `programs` names the server, or its folder. The Python packages are still installed.
    """

    python: Text | None = None
    image: ImageName | None = None
    apptainer: Text | None = None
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

    engine: Axis[EngineName] = []
    python: Axis[PythonVersion] = []
    cuda: Axis[CudaVersion] = []
    dtype: Axis[Dtype] = []
    packages: PackageAxes = {}
    settings: SettingsSection | None = None
    options: dict[EngineName, dict[str, Axis[Any]]] = {}
    env: dict[VariableName, Axis[str]] = {}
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
    """An entry stands for one run for each combination of its axes' values. It may override the spec's model too."""

    serve: Text | None = None
    plain: bool = False
    force: Axis[PackageName] = []
    model: Text | None = None
    tokenizer: Text | None = None
    adapters: Adapters = {}
    generation: Generation | None = None
    indexes: Axis[Address] = []
    wheels: Axis[WheelAddress] = []
    url: Address | None = None
    api_key_variable: VariableName | None = None
    served_as: dict[Text, Text] = {}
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

    cases: Annotated[str, one_of("set of stress cases", STRESS_SETS, {"off": "none", "false": "none"})] = "auto"
    strict: bool = False


class TaskSection(Section):
    """This says how the `task` check matches an answer with the expected one."""

    match: Annotated[str, one_of("match", MATCHES, {"normalized": "normalised"})] | None = None
    pattern: Regex | None = None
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

    mean_abs: float | None = Field(None, gt=0)
    max_abs: float | None = Field(None, gt=0)
    slope: float | None = Field(None, gt=0)


class Columns(Section):
    """This gives the case file's own name for each part of a case."""

    id: Text | None = None
    prompt: Text | None = None
    messages: Text | None = None
    expected: Text | None = None
    choices: Text | None = None
    images: Text | None = None


class CasesSection(Section):
    """This names the case file and says how to read it. A path alone is written as plain text."""

    path: Text
    format: Annotated[str, one_of("format", CASE_FORMATS, {"txt": "text"})] | None = None
    encoding: Text | None = None
    template: Text | None = None
    columns: Columns = Field(default_factory=Columns)
    images: Annotated[str, one_of("choice of images", IMAGE_CHOICES, {"false": "none", "off": "none"})] = "file"

    @model_validator(mode="after")
    def _has_one_source_of_prompts(self) -> CasesSection:
        sources = [source for source in (self.template, self.columns.prompt, self.columns.messages) if source]
        if len(sources) > 1:
            raise ValueError("give only one of `template`, the column for `prompt` and the column for `messages`.")
        return self


class SpecFile(Section):
    """A spec names a model, its adapters and some cases, and the runs to compare with a reference."""

    model: Text
    tokenizer: Text | None = None
    adapters: Adapters = {}
    miniature: bool = False
    cases: Annotated[CasesSection, short_for("path")]
    template_options: dict[Text, JsonValue] = {}
    max_cases: int = Field(256, ge=1)
    generation: Generation | None = None
    checks: Axis[Annotated[str, one_of("check", CHECKS)]] = []
    stress: Annotated[StressSection, short_for("cases")] = Field(default_factory=StressSection)
    task: TaskSection | None = None
    samples: int | None = Field(None, ge=1, le=1_000_000)
    tolerances: dict[FloatDtype, ToleranceSection] = {}
    device: Annotated[str, one_of("device", DEVICES, auto=True)] = "auto"
    runtime: Annotated[str, one_of("runtime", RUNTIMES, auto=True)] = "auto"
    executor: Annotated[str, one_of("executor", EXECUTORS)] = "local"
    jobs: int | None = Field(None, ge=1, le=10_000)
    cache_limit: Annotated[int | None, BeforeValidator(lambda size: parse_size(str(size)))] = None
    base_image: ImageName | None = None
    cuda_image: CudaImageName = "nvidia/cuda:{cuda}.0-devel-ubuntu22.04"
    indexes: Axis[Address] = []
    timeout: float = Field(600, gt=0)
    trust_remote_code: bool = False
    reference: Entry | None = None
    matrix: list[Entry] = []
    exclude: list[Axes] = []
