"""The types of the single values in a spec, each with the check that pydantic runs on it.

A check returns the value in its usual spelling, or raises ValueError with a message for the user.
"""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError
from pydantic.json_schema import JsonSchemaValue

from lora_parity.core.engines import ENGINES, is_script
from lora_parity.core.errors import unknown
from lora_parity.core.packages import package_name
from lora_parity.spec.versions import (
    PACKAGE_NAME,
    cuda_version,
    python_version,
    release_or_range,
    web_address,
    wheel_address,
)

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
DTYPE_SPELLINGS = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}

T = TypeVar("T")


@dataclass(frozen=True)
class _Choice(AfterValidator):
    """A check that also gives the JSON Schema the names that it takes, so that an editor can offer them."""

    names: tuple[str, ...] = ()

    def __get_pydantic_json_schema__(self, _schema: object, _handler: object) -> JsonSchemaValue:
        return {"enum": list(self.names)}


def one_of(
    kind: str,
    valid: Collection[str],
    spellings: Mapping[str, str] | None = None,
    *,
    auto: bool = False,
    any_case: bool = False,
) -> AfterValidator:
    """Returns a check that a name is among the `valid` ones. Its message calls the name an unknown `kind`.

    `spellings` maps other names to valid ones. With `auto`, the name "auto" is valid too. With `any_case`, so is
    a name in capitals.
    """
    other_spellings = spellings or {}

    def valid_names() -> list[str]:
        # `valid` may be a table that gets more rows after this module is imported.
        return ["auto", *valid] if auto else list(valid)

    def check(name: str) -> str:
        if any_case:
            name = name.lower()
        name = other_spellings.get(name, name)
        if name not in valid_names():
            raise ValueError(unknown(kind, name, valid_names()))
        return name

    offered = [*valid_names(), *other_spellings]
    if any_case:
        offered += [name.upper() for name in offered]
    return _Choice(check, tuple(offered))


def matching(pattern: str, description: str) -> AfterValidator:
    """Returns a check that a whole text matches a pattern. Its message says that the text "is not `description`"."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"`{text}` is not {description}.")
        return text

    return AfterValidator(check)


def short_for(key: str) -> BeforeValidator:
    """Returns a step that lets plain text stand for a section that has only this key."""

    def as_section(value: object) -> object:
        return {key: value} if isinstance(value, str) else value

    return BeforeValidator(as_section)


def _as_list(value: object) -> object:
    if value == []:
        raise ValueError("this list is empty. Give at least one value, or leave the key out.")
    return value if isinstance(value, list) else [value]


def _engine_name(name: str) -> str:
    for usual_name, engine in ENGINES.items():
        if name in engine.aliases:
            return usual_name
    if name in ENGINES or is_script(name):
        return name
    message = unknown("engine", name, ENGINES)
    if "/" in name or "." in name:
        message += " Your own code is a file that ends in .py."
    raise ValueError(message)


def _distinct_packages(packages: object) -> object:
    """Refuses two spellings of one package, of which pydantic would silently keep the last."""
    if isinstance(packages, dict):
        names = [package_name(name) for name in packages]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"{name} is given twice, in different spellings.")
    return packages


def _autocast(value: object) -> object:
    if isinstance(value, str):
        value = DTYPE_SPELLINGS.get(value, value)
    if value is not False and value not in ("float16", "bfloat16"):
        raise ValueError("`autocast` is float16, bfloat16 or false.")
    return value


def _rope_scaling(value: object) -> object:
    if value in ("none", "model"):
        return value
    if not isinstance(value, dict) or not ("rope_type" in value or "type" in value):
        raise ValueError("`rope_scaling` is `model`, `none`, or a mapping like {rope_type: dynamic, factor: 2.0}.")
    if isinstance(value.get("factor"), int):
        # transformers insists on a float.
        return value | {"factor": float(value["factor"])}
    return value


def _sliding_window(value: object) -> object:
    if isinstance(value, bool):
        return value
    if not isinstance(value, int) or value < 1:
        raise ValueError("`sliding_window` is a number of tokens, false for none, or true for the model's own.")
    return value


def _regex(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"`{pattern}` is not a regular expression: {error}.") from error
    return pattern


def text_encoding(name: str) -> str:
    """Returns the name if Python knows a text encoding by it, or raises ValueError."""
    try:
        "".encode(name)
    except (LookupError, ValueError) as error:
        raise ValueError(f"unknown encoding `{name}`. Give a name like utf-8, cp1252, shift_jis or gbk.") from error
    return name


#: A list that is not empty. One value may be written without the list around it.
Axis = Annotated[list[T], BeforeValidator(_as_list)]

Text = Annotated[str, Field(min_length=1), matching(r"[^\x00]*", "free of NUL characters")]
Regex = Annotated[Text, AfterValidator(_regex)]
Address = Annotated[str, AfterValidator(web_address)]
WheelAddress = Annotated[str, AfterValidator(wheel_address)]
EngineName = Annotated[Text, AfterValidator(_engine_name)]
ImageName = Annotated[str, matching(r"\w[\w.:/@-]*", "an image's name")]
CudaImageName = Annotated[str, matching(r"\w([\w.:/@-]|\{cuda\})*", "an image's name")]
VariableName = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name")]

PythonVersion = Annotated[str, AfterValidator(python_version)]
CudaVersion = Annotated[str, AfterValidator(cuda_version)]
PackageName = Annotated[str, matching(PACKAGE_NAME, "a package's name"), AfterValidator(package_name)]
ReleaseOrRange = Annotated[str, AfterValidator(release_or_range)]
PackageAxes = Annotated[dict[PackageName, Axis[ReleaseOrRange]], BeforeValidator(_distinct_packages)]

Dtype = Annotated[str, one_of("dtype", (*FLOAT_DTYPES, "auto"), DTYPE_SPELLINGS)]
FloatDtype = Annotated[str, one_of("dtype", FLOAT_DTYPES, DTYPE_SPELLINGS)]
Autocast = Annotated[Any, AfterValidator(_autocast)]
RopeScaling = Annotated[Any, AfterValidator(_rope_scaling)]
SlidingWindow = Annotated[Any, AfterValidator(_sliding_window)]


def parse_size(text: str) -> int:
    """Returns the bytes in a size like 40GB, or raises ValueError. It needs a unit, since bytes are never meant."""
    size = text.strip().lower().removesuffix("b")
    # pydantic would stop at a comma, and read 1,5GB as one byte.
    if re.fullmatch(r"0|[\d.]{1,30} ?[a-z]+", size) and size.count(".") < 2:
        with contextlib.suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(f"{size}b"))
    raise ValueError(f"`{text}` is not a size. Give one like 40GB or 500MiB.")
