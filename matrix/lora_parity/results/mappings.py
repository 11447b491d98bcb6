"""The parts of matrix.json that are mappings in Python too. Each names the keys that are relied on; others pass."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, GetPydanticSchema, with_config
from typing_extensions import NotRequired, TypedDict

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


def shaped(shape: Any) -> GetPydanticSchema:
    """Marks a value as one that is read and written like this narrower type."""
    return GetPydanticSchema(lambda _, handler: handler(shape))


@with_config(ConfigDict(extra="allow", allow_inf_nan=False))
class _Open(TypedDict):
    pass


class _Digest(_Open):
    digest: str


class _Counted(_Digest):
    count: int


class SourceKeys(_Digest):
    name: str
    revision: NotRequired[str | None]
    synthetic: NotRequired[str]
    seed: NotRequired[Annotated[int, Field(ge=0, lt=2**32)]]


class SubjectKeys(_Open):
    model: SourceKeys
    tokenizer: SourceKeys
    cases: _Counted
    task: _Counted | None
    settings: _Digest
    adapters: dict[str, str]
    checks: Annotated[list[str], Field(min_length=1)]


class ReferenceKeys(_Open):
    label: str
    engine: str
    axes: dict[str, Any]


class _Named(_Open):
    name: str


class HardwareKeys(_Open):
    cpu: str
    gpus: NotRequired[list[_Named]]


class _GenerationKeys(_Open, total=False):
    num_beams: int


class SettingsKeys(_Open):
    dtype: str
    device: str
    runtime: str
    python: str | None
    generation: _GenerationKeys
    options: dict[str, Any]
    env: dict[str, str]
    settings: NotRequired[dict[str, Any]]


class SetupKeys(_Open, total=False):
    variables: dict[str, str]
    head_sizes: list[int]


class ToleranceKeys(_Open):
    mean_abs: NotRequired[float]
    max_abs: float
    source: str


class PublicFigures(_Open, total=False):
    """The figures that hold only numbers and names, and so are kept by `--redact`. docs/checks.md explains them."""

    mean_abs: float
    mean_abs_interval: Interval
    max_abs: float
    tokens: int
    tokens_needed: int
    worst_case: str | None
    stress_case: str
    tolerance: ToleranceKeys
    lacking: bool
    top1: float
    top1_interval: Interval
    kl: float
    kl_interval: Interval
    effect: float
    reference_effect: float
    effect_mean_abs: float
    slope: float
    slope_interval: Interval
    slope_band: Interval
    slope_tokens: int
    cases: int
    cases_needed: int
    differing: list[str]
    near_ties: list[str]
    unlike_tokenizer_file: list[str]
    ways: list[str]
    failed_ways: list[str]
    places: int
    draws: int
    p_value: float
    total_variation: float
    distinct_tokens: int
    reference_distinct_tokens: int
    match: str
    match_rate: float
    accuracy: float
    reference_accuracy: float
    accuracy_change: float
    accuracy_change_interval: Interval
    lost: int
    gained: int


class Figures(PublicFigures, total=False):
    own_output: dict[str, str]


#: Which logprobs are meant.
ScoreKind = Literal["base", "adapter", "effect", "decoding", "any"]


class PublicFields(_Open, total=False):
    """What a reason or a cause is worded from. These quote no prompt, output or token id, and `--redact` keeps them."""

    #: `reference`, `candidate`, or a run's label.
    side: str
    sides: list[str]
    check: str
    stress_case: str
    way: str
    scores: str
    outcome: str
    count: int
    total: int
    needed: int
    position: int
    mean: float
    largest: float
    early: float
    late: float
    effect: float
    reference_effect: float
    slope: float
    low: float
    high: float
    share: float
    p_value: float
    before: float
    after: float
    longer: int
    shorter: int
    lost: int
    gained: int
    favours: str
    #: Two dtypes, tokenizer classes or models.
    actual: str
    expected: str
    #: `model` or `adapter`.
    source: str
    features: list[str]
    factor: float
    factors: dict[str, float]
    slips: list[str]
    file: str
    key: str
    shape: list[int]
    layer_shape: list[int]
    rank: str


class Fields(PublicFields, total=False):
    example: str
    #: An engine's or a library's own words.
    message: str
    token: int
    other_token: int
    stops: list[int]
    settings: str
