"""The shape of a spec file."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from packaging.utils import canonicalize_name
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from lora_parity.core.checks import CHECKS
from lora_parity.core.engines import ENGINES, is_script
from lora_parity.core.errors import unknown
from lora_parity.core.features import SYNTHETIC
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.spec.versions import cuda_version, python_version, release_or_range, web_address, wheel_address

DTYPES = ("float32", "float16", "bfloat16", "auto")
DEVICES = ("cpu", "cuda")
EXECUTORS = ("local", "ray")
CASE_FORMATS = ("jsonl", "json", "csv", "tsv", "text", "xlsx", "parquet")
QUANTIZATIONS = ("none", "awq", "gptq", "bitsandbytes")
STRESS = ("auto", "all", "short", "none")
MATCHES = ("exact", "normalised", "regex", "last_number", "choice")
DTYPE_SPELLINGS = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}

T = TypeVar("T")


@dataclass(frozen=True)
class _Choice(AfterValidator):
    names: tuple[str, ...] = ()

    def __get_pydantic_json_schema__(self, _schema: Any, _handler: Any) -> dict[str, Any]:
        return {"enum": list(self.names)}


def _one_of(
    kind: str, valid: Iterable[str], spellings: Mapping[str, str] | None = None, *, auto: bool = False
) -> AfterValidator:
    first = ["auto"] * auto

    def check(name: str) -> str:
        name = (spellings or {}).get(name, name)
        if name not in (*first, *valid):
            raise ValueError(unknown(kind, name, [*first, *valid]))
        return name

    return _Choice(check, (*first, *valid, *(spellings or ())))


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"`{text}` is not {what}.")
        return text

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    if value == []:
        raise ValueError("this list is empty. Give at least one value, or leave the key out.")
    return value if isinstance(value, list) else [value]


def _engine(name: str) -> str:
    name = next((known for known, row in ENGINES.items() if name in row.aliases), name)
    if name not in ENGINES and not is_script(name):
        own = " Your own code is a file that ends in .py." if "/" in name or "." in name else ""
        raise ValueError(unknown("engine", name, ENGINES) + own)
    return name


def _autocast(value: Any) -> Any:
    value = DTYPE_SPELLINGS.get(value, value) if isinstance(value, str) else value
    if value is not False and value not in ("float16", "bfloat16"):
        raise ValueError("`autocast` is float16, bfloat16 or false.")
    return value


def _rope(value: Any) -> Any:
    if value not in ("none", "model") and not (isinstance(value, dict) and value.keys() & {"rope_type", "type"}):
        raise ValueError("`rope_scaling` is `model`, `none`, or a mapping like {rope_type: dynamic, factor: 2.0}.")
    # transformers insists on a float.
    whole = isinstance(value, dict) and isinstance(value.get("factor"), int)
    return value | {"factor": float(value["factor"])} if whole else value


def _window(value: Any) -> Any:
    if not isinstance(value, int) or (value is not False and value < 1):
        raise ValueError("`sliding_window` is a number of tokens, false for none, or true for the model's own.")
    return value


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"`{pattern}` is not a regular expression: {error}.") from error
    return pattern


def parse_size(text: str) -> int:
    """Raises ValueError. A number needs its unit, since bytes are never what is meant."""
    size = text.strip().lower().removesuffix("b")
    # pydantic would stop at a comma, and read 1,5GB as one byte.
    if re.fullmatch(r"0|[\d.]{1,30} ?[a-z]+", size) and size.count(".") < 2:
        with contextlib.suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(f"{size}b"))
    raise ValueError(f"`{text}` is not a size. Give one like 40GB or 500MiB.")


def _distinct_packages(packages: Any) -> Any:
    names = [canonicalize_name(name) for name in packages] if isinstance(packages, dict) else []
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]} is given twice, in different spellings.")
    return packages


Axis = Annotated[list[T], BeforeValidator(_listed)]
Text = Annotated[str, Field(min_length=1), _matching(r"[^\x00]*", "free of NUL characters")]
EngineName = Annotated[Text, AfterValidator(_engine)]
Address = Annotated[str, AfterValidator(web_address)]
PackageName = Annotated[
    str,
    _matching(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", "a package's name"),
    AfterValidator(lambda name: str(canonicalize_name(name))),
]
VariableName = Annotated[str, _matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name")]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=(), defer_build=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for key in data:
            if key not in cls.model_fields:
                raise PydanticCustomError(
                    "key", "{cause}", {"cause": unknown("key", key, cls.model_fields), "key": key}
                )
        return {key: value for key, value in data.items() if value is not None}


class AdapterSection(Section):
    """A folder or hub id, which is written as plain text; a synthetic adapter; or in an entry, a merged checkpoint."""

    path: Text | None = None
    synthetic: Annotated[str, _one_of("synthetic adapter", SYNTHETIC)] | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    merged: Text | None = None

    @model_validator(mode="after")
    def _one_source(self) -> AdapterSection:
        if [self.path, self.synthetic, self.merged].count(None) != 2:
            raise ValueError(
                "an adapter is a folder, a hub id, or `{synthetic: KIND}`; in an entry also `{merged: DIR}`."
            )
        return self


Adapters = dict[Text, Annotated[AdapterSection, BeforeValidator(lambda v: {"path": v} if isinstance(v, str) else v)]]


class Generation(Section):
    """transformers' names. Only what is set here is passed to an engine."""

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
        return {name: value for name, value in self if value is not None}


class SettingsSection(Section):
    """What each engine has under a name of its own."""

    attention: Axis[Text] = []
    lora_backend: Axis[Text] = []
    kernels: Axis[Annotated[str, _one_of("kind of kernels", ("native", "triton"))]] = []
    tensor_parallel: Axis[Annotated[int, Field(ge=1)]] = []
    quantization: Axis[Annotated[str, _one_of("quantization", QUANTIZATIONS, {"bnb": "bitsandbytes"})]] = []
    rope_scaling: Axis[Annotated[Any, AfterValidator(_rope)]] = []
    sliding_window: Axis[Annotated[Any, AfterValidator(_window)]] = []
    prefix_caching: Axis[bool] = []
    eager: Axis[bool] = []
    tokenizer_mode: Axis[Annotated[str, _one_of("tokenizer mode", ("fast", "slow"))]] = []
    merged: Axis[bool] = []
    autocast: Axis[Annotated[Any, AfterValidator(_autocast)]] = []
    padding_side: Axis[Annotated[str, _one_of("padding side", ("left", "right"))]] = []
    batch_size: Axis[Annotated[int, Field(ge=1, le=32)]] = []


class EnvironmentSection(Section):
    """One that exists already: an interpreter, a Docker image or a .sif file."""

    python: Text | None = None
    image: Annotated[str, _matching(r"\w[\w.:/@-]*", "an image's name")] | None = None
    apptainer: Text | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> EnvironmentSection:
        if len(self.model_fields_set) != 1:
            raise ValueError("an environment is `{python: PATH}`, `{image: NAME}` or `{apptainer: FILE}`.")
        return self

    @property
    def given(self) -> tuple[str, str]:
        """Its key and its value."""
        return next((kind, text) for kind, text in self if text)


class Axes(Section):
    """What an `exclude` rule can name."""

    engine: Axis[EngineName] = []
    python: Axis[Annotated[str, AfterValidator(python_version)]] = []
    cuda: Axis[Annotated[str, AfterValidator(cuda_version)]] = []
    dtype: Axis[Annotated[str, _one_of("dtype", DTYPES, DTYPE_SPELLINGS)]] = []
    packages: Annotated[
        dict[PackageName, Axis[Annotated[str, AfterValidator(release_or_range)]]], BeforeValidator(_distinct_packages)
    ] = {}
    settings: SettingsSection | None = None
    options: dict[EngineName, dict[str, Axis[Any]]] = {}
    env: dict[VariableName, Axis[str]] = {}
    environment: Axis[EnvironmentSection] = []

    def named(self) -> dict[str, list[Any]]:
        """Each axis that is given, but for the engine, under the name that results use."""
        axes: dict[str, list[Any]] = {"python": self.python, "cuda": self.cuda, "dtype": self.dtype}
        axes["environment"] = [section.given[1] for section in self.environment]
        axes |= {f"packages.{name}": values for name, values in self.packages.items()}
        axes |= {f"settings.{name}": values for name, values in self.settings or ()}
        for engine, options in self.options.items():
            axes |= {f"options.{engine}.{name}": values for name, values in options.items()}
        axes |= {f"env.{name}": values for name, values in self.env.items()}
        return {name: values for name, values in axes.items() if values}


class Entry(Axes):
    engine: Axis[EngineName]
    force: Axis[PackageName] = []
    model: Text | None = None
    tokenizer: Text | None = None
    adapters: Adapters = {}
    generation: Generation | None = None
    indexes: Axis[Address] = []
    wheels: Axis[Annotated[str, AfterValidator(wheel_address)]] = []
    url: Address | None = None
    api_key_variable: VariableName | None = None
    served_as: dict[Text, Text] = {}

    @model_validator(mode="after")
    def _installs_nothing(self) -> Entry:
        for key in ("packages", "python", "cuda", "force", "indexes", "wheels", "url") if self.environment else ():
            if getattr(self, key):
                raise ValueError(f"`{key}` can't go with `environment`, which is used as it is.")
        return self

    @model_validator(mode="after")
    def _server(self) -> Entry:
        remote = [name for name, row in ENGINES.items() if row.remote]
        if (own := [name for name in self.engine if name in remote]) and not self.url:
            raise ValueError(f"`engine: {own[0]}` needs the `url` of a running server.")
        for key in ("url", "api_key_variable", "served_as"):
            if getattr(self, key) and own != self.engine:
                raise ValueError(f"`{key}` is for an entry whose only engine is `{'` or `'.join(remote)}`.")
        return self


class StressSection(Section):
    cases: Annotated[str, _one_of("set of stress cases", STRESS, {"off": "none", "false": "none"})] = "auto"
    strict: bool = False


class TaskSection(Section):
    match: Annotated[str, _one_of("match", MATCHES, {"normalized": "normalised"})] | None = None
    pattern: Annotated[Text, AfterValidator(_regex)] | None = None
    choices: list[Text] = []

    @model_validator(mode="after")
    def _consistent(self) -> TaskSection:
        if self.match == "regex" and self.pattern is None:
            raise ValueError("`match: regex` needs a `pattern`.")
        for key, match in (("pattern", "regex"), ("choices", "choice")):
            if getattr(self, key) and self.match not in (None, match):
                raise ValueError(f"`{key}` goes with `match: {match}`, not with `{self.match}`.")
        if self.pattern and self.choices:
            raise ValueError("give `pattern` or `choices`, not both.")
        return self


class ToleranceSection(Section):
    mean_abs: float | None = Field(None, gt=0)
    max_abs: float | None = Field(None, gt=0)
    slope: float | None = Field(None, gt=0)


class Columns(Section):
    """The case file's own name for each part of a case."""

    id: Text | None = None
    prompt: Text | None = None
    messages: Text | None = None
    expected: Text | None = None
    choices: Text | None = None


class CasesSection(Section):
    """The case file. A path alone is written as plain text."""

    path: Text
    format: Annotated[str, _one_of("format", CASE_FORMATS, {"txt": "text"})] | None = None
    template: Text | None = None
    columns: Columns = Field(default_factory=Columns)

    @model_validator(mode="after")
    def _one_prompt(self) -> CasesSection:
        if sum(map(bool, (self.template, self.columns.prompt, self.columns.messages))) > 1:
            raise ValueError("give only one of `template`, the column for `prompt` and the column for `messages`.")
        return self


class SpecFile(Section):
    model: Text
    tokenizer: Text | None = None
    adapters: Adapters = {}
    miniature: bool = False
    cases: Annotated[CasesSection, BeforeValidator(lambda v: {"path": v} if isinstance(v, str) else v)]
    max_cases: int = Field(256, ge=1)
    generation: Generation | None = None
    checks: Axis[Annotated[str, _one_of("check", CHECKS)]] = []
    stress: Annotated[StressSection, BeforeValidator(lambda v: {"cases": v} if isinstance(v, str) else v)] = Field(
        default_factory=StressSection
    )
    task: TaskSection | None = None
    samples: int | None = Field(None, ge=1, le=1_000_000)
    tolerances: dict[Annotated[str, _one_of("dtype", DTYPES[:-1], DTYPE_SPELLINGS)], ToleranceSection] = {}
    device: Annotated[str, _one_of("device", DEVICES, auto=True)] = "auto"
    runtime: Annotated[str, _one_of("runtime", RUNTIMES, auto=True)] = "auto"
    executor: Annotated[str, _one_of("executor", EXECUTORS)] = "local"
    jobs: int | None = Field(None, ge=1, le=10_000)
    cache_limit: Annotated[int | None, BeforeValidator(lambda v: parse_size(str(v)))] = None
    base_image: Annotated[str, _matching(r"\w[\w.:/@-]*", "an image's name")] | None = None
    cuda_image: Annotated[str, _matching(r"\w([\w.:/@-]|\{cuda\})*", "an image's name")] = (
        "nvidia/cuda:{cuda}.0-devel-ubuntu22.04"
    )
    indexes: Axis[Address] = []
    timeout: float = Field(600, gt=0)
    trust_remote_code: bool = False
    reference: Entry | None = None
    matrix: list[Entry] = []
    exclude: list[Axes] = []
