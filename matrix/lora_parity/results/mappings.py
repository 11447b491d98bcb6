"""The parts of matrix.json that are mappings in Python too. Each names the keys that are relied on; others pass."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, GetPydanticSchema, with_config
from typing_extensions import NotRequired, TypedDict

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


def shaped(shape: Any) -> GetPydanticSchema:
    """Marks a value as one that is read and written like this narrower type."""
    return GetPydanticSchema(lambda _, handler: handler(shape))


_open = with_config(ConfigDict(extra="allow", allow_inf_nan=False))


@_open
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
    miniature: NotRequired[bool]
    merged: NotRequired[bool]


class MiniatureKeys(_Open):
    architecture: str
    #: Each size in the config that was changed, with its real and its new value.
    shrunk: dict[str, Annotated[list[int], Field(min_length=2, max_length=2)]]
    unquantised: NotRequired[bool]


class SubjectKeys(_Open):
    model: SourceKeys
    tokenizer: SourceKeys
    cases: _Counted
    task: _Counted | None
    settings: _Digest
    adapters: dict[str, str]
    checks: Annotated[list[str], Field(min_length=1)]
    miniature: NotRequired[MiniatureKeys]


class ReferenceKeys(_Open):
    label: str
    engine: str
    axes: dict[str, Any]


class _Gpu(_Open):
    name: str


class HardwareKeys(_Open):
    cpu: str
    gpus: NotRequired[list[_Gpu]]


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
    kernels: NotRequired[str]


class SetupKeys(_Open, total=False):
    variables: dict[str, str]
    head_sizes: list[int]
    most_cases: int


class ToleranceKeys(_Open):
    mean_abs: NotRequired[float]
    max_abs: float
    source: str


class ModulesKeys(_Open):
    applied: list[str]
    ignored: list[str]
    wrong: list[str]


class BlockKeys(_Open):
    layer: int | None
    module: str


class DepthKeys(BlockKeys):
    error: float
    limit: float


#: The figures that hold only numbers and names, by type. `--redact` keeps them, and docs/checks.md explains them.
_PUBLIC_FIGURES: dict[Any, str] = {
    float: "mean_abs max_abs top1 kl slope effect reference_effect effect_mean_abs p_value total_variation "
    "match_rate accuracy accuracy_change reference_accuracy",
    int: "tokens tokens_needed slope_tokens cases cases_needed places draws distinct_tokens reference_distinct_tokens "
    "lost gained",
    Interval: "mean_abs_interval top1_interval kl_interval slope_interval accuracy_change_interval slope_band",
    list[str]: "differing near_ties unlike_tokenizer_file ways failed_ways",
    str: "stress_case match",
    str | None: "worst_case",
    bool: "lacking",
    ToleranceKeys: "tolerance",
    ModulesKeys: "modules",
    BlockKeys: "first_divergence",
    list[DepthKeys]: "depth",
}
PUBLIC_FIGURES = {name: kind for kind, names in _PUBLIC_FIGURES.items() for name in names.split()}


Figures = _open(TypedDict("Figures", PUBLIC_FIGURES | {"own_output": dict[str, str]}, total=False))  # type: ignore[operator]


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
    #: Two dtypes, tokenizer classes, models, or starts of keys.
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
    #: The steps that make an adapter's scale a plain one.
    alpha_factors: dict[str, float]
    rank_factors: dict[str, float]
    untie: str
    padded_rank: int
    config: dict[str, Any]
    #: The adapter's modules, by what an engine does with them.
    applied: list[str]
    ignored: list[str]
    wrong: list[str]
    #: How far an export's weights are from the right ones, over the size of the update.
    error: float


class Fields(PublicFields, total=False):
    example: str
    #: An engine's or a library's own words.
    message: str
    token: int
    other_token: int
    stops: list[int]
    settings: str
    #: The one that repairs the adapter.
    command: str
