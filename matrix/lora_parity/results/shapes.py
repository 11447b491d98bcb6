"""The parts of matrix.json that are plain dicts in Python too.

Each class names the keys that this release relies on, and pydantic checks those when results are read. Any other key is
kept as it is, since a later release may have written it. Reading puts the keys in the order in which they stand here.

`--redact` keeps the figures in `PublicFigures` and the fields in `PublicFields`, and no others.
"""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config
from typing_extensions import NotRequired, TypedDict

#: A lower and an upper bound.
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
#: Says which logprobs are meant.
ScoreKind = Literal["base", "adapter", "effect", "decoding", "any"]


@with_config(ConfigDict(extra="allow", allow_inf_nan=False))
class OpenKeys(TypedDict):
    """A dict that keeps keys which it doesn't declare, and refuses NaN and infinity in those that it does."""


class DigestKeys(OpenKeys):
    """Something that is known by a digest of its content."""

    digest: str


class CaseSetKeys(DigestKeys):
    """A set of cases, with how many there are."""

    count: int


class SourceKeys(DigestKeys):
    """Where a model, a tokenizer or an adapter came from."""

    name: str
    revision: NotRequired[str | None]
    synthetic: NotRequired[str]
    seed: NotRequired[Annotated[int, Field(ge=0, lt=2**32)]]
    miniature: NotRequired[bool]
    merged: NotRequired[bool]


class MiniatureKeys(OpenKeys):
    """How a miniature differs from the real model that it stands for."""

    architecture: str
    #: Each size in the config that was changed, with its real and its new value.
    shrunk: dict[str, Annotated[list[int], Field(min_length=2, max_length=2)]]
    unquantised: NotRequired[bool]


class SubjectKeys(OpenKeys):
    """What a matrix was measured on. `--redact` keeps every key that is declared here."""

    model: SourceKeys
    tokenizer: SourceKeys
    cases: CaseSetKeys
    task: CaseSetKeys | None
    settings: DigestKeys
    #: The digest of each adapter, by its name.
    adapters: dict[str, str]
    checks: Annotated[list[str], Field(min_length=1)]
    miniature: NotRequired[MiniatureKeys]


class ReferenceKeys(OpenKeys):
    """The run that all others are compared with. `--redact` keeps every key that is declared here."""

    label: str
    engine: str
    axes: dict[str, Any]


class GpuKeys(OpenKeys):
    """One GPU of a machine."""

    name: str


class HardwareKeys(OpenKeys):
    """The machine that a cell was measured on."""

    cpu: str
    gpus: NotRequired[list[GpuKeys]]


class GenerationKeys(OpenKeys, total=False):
    """The settings that a run generated text with."""

    num_beams: int


class SettingsKeys(OpenKeys):
    """The settings that a cell's engine ran with."""

    dtype: str
    device: str
    runtime: str
    python: str | None
    generation: GenerationKeys
    options: dict[str, Any]
    env: dict[str, str]
    settings: NotRequired[dict[str, Any]]
    kernels: NotRequired[str]


class SetupKeys(OpenKeys, total=False):
    """What the tool arranged for a cell's engine, beside the shims."""

    variables: dict[str, str]
    head_sizes: list[int]
    most_cases: int
    #: The options that it gave the engine for images.
    options: dict[str, Any]


class NeedKeys(OpenKeys):
    """A flag that a server's command has beyond the engine's plain one."""

    flag: str
    #: It is None for a switch. Several values are joined by spaces.
    value: str | None
    #: The kind of the cause that a command without it would have, or `option` if the tool knows of none.
    kind: str


class RemedyKeys(OpenKeys):
    """The nearest command to the user's own that serves the adapter rightly, or the best that was found."""

    command: list[str]
    #: Whether that command was started, and agreed.
    proved: bool
    #: If it is not proved, this says why, as a whole sentence.
    reason: NotRequired[str]
    #: The flags that it adds to the user's command or gives another value, and the names of those that it takes away.
    added: NotRequired[list[NeedKeys]]
    removed: NotRequired[list[str]]
    #: The name that requests must give as their `model`.
    served_as: NotRequired[str]
    #: The way in which adapters must be replaced while the server runs.
    safe_way: NotRequired[str]
    #: If flags were not enough: the folder with the new files that the command serves, and the kinds of change in them.
    folder: NotRequired[str]
    repairs: NotRequired[list[str]]
    #: The causes that it mends, each as a `Diagnosis`. One can hide behind another, so the cell may not show them all.
    causes: NotRequired[list[dict[str, Any]]]


class ToleranceKeys(OpenKeys):
    """How far logprobs may differ, on average and at most, and where those limits came from."""

    mean_abs: NotRequired[float]
    max_abs: float
    source: str


class ModulesKeys(OpenKeys):
    """An adapter's modules, by what an engine does with them."""

    applied: list[str]
    ignored: list[str]
    wrong: list[str]


class BlockKeys(OpenKeys):
    """A place in the model."""

    layer: int | None
    module: str


class DepthKeys(BlockKeys):
    """How far the two sides differ at a place in the model, and how far they may."""

    error: float
    limit: float


class UnquantisedKeys(OpenKeys):
    """What a check finds against the reference on the original weights, where the spec's reference is quantised."""

    status: str
    mean_abs: NotRequired[float]
    max_abs: NotRequired[float]


class SwapKeys(OpenKeys):
    """What answered after an adapter was replaced in one way."""

    outcome: str
    #: The largest difference from the reference with the new weights, the old, and the new on the old ones' prefix.
    from_new: NotRequired[float]
    from_old: NotRequired[float]
    from_stale: NotRequired[float]


class PublicFigures(OpenKeys, total=False):
    """The figures of a finding that hold only numbers and names. `--redact` keeps these.

    docs/checks.md explains each one.
    """

    # Measurements.
    mean_abs: float
    max_abs: float
    top1: float
    kl: float
    slope: float
    retained: float
    changed: float
    effect: float
    reference_effect: float
    effect_mean_abs: float
    p_value: float
    total_variation: float
    match_rate: float
    accuracy: float
    accuracy_change: float
    reference_accuracy: float

    # Counts.
    tokens: int
    tokens_needed: int
    unscored_tokens: int
    slope_tokens: int
    cases: int
    cases_needed: int
    sizes_compared: int
    places: int
    draws: int
    distinct_tokens: int
    reference_distinct_tokens: int
    lost: int
    gained: int

    # Ranges.
    mean_abs_interval: Interval
    top1_interval: Interval
    kl_interval: Interval
    slope_interval: Interval
    retained_interval: Interval
    changed_interval: Interval
    accuracy_change_interval: Interval
    slope_band: Interval

    # Names, mostly of cases and of ways to send a request.
    differing: list[str]
    near_ties: list[str]
    unlike_tokenizer_file: list[str]
    ways: list[str]
    failed_ways: list[str]
    safe_ways: list[str]
    stress_case: str
    match: str
    worst_case: str | None

    # How the check was judged, and where the fault lies.
    lacking: bool
    tolerance: ToleranceKeys
    modules: ModulesKeys
    first_divergence: BlockKeys
    depth: list[DepthKeys]
    unquantised: UnquantisedKeys
    swaps: dict[str, SwapKeys]


class Figures(PublicFigures, total=False):
    """All the figures of a finding. `--redact` leaves out those that are added here."""

    own_output: dict[str, str]


class PublicFields(OpenKeys, total=False):
    """The fields that quote no prompt, output or token id. `--redact` keeps these."""

    #: `reference`, `candidate`, or a run's label.
    side: str
    sides: list[str]
    check: str
    stress_case: str
    way: str
    safe_way: str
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
    #: These mean what the figures of the same names do. `mean_interval` is that of `mean`.
    top1: float
    retained: float
    mean_interval: Interval
    top1_interval: Interval
    retained_interval: Interval
    p_value: float
    before: float
    after: float
    longer: int
    shorter: int
    lost: int
    gained: int
    favours: str
    #: What a side does with an image, in words.
    habit: str
    #: Two dtypes, tokenizer classes, models, starts of keys, or sizes of images.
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
    #: What another trainer's layout is called, and how to get from it to peft's.
    layout: str
    conversion: str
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
    #: The flag that mends a server's command, and its value.
    flag: str
    value: str
    limit: int


class Fields(PublicFields, total=False):
    """All the values that a reason or a cause is worded from. `--redact` leaves out those that are added here."""

    example: str
    #: An engine's or a library's own words.
    message: str
    token: int
    other_token: int
    stops: list[int]
    settings: str
    #: What the trainer had or said, and what the server has or says in its place.
    trained: str
    served: str
    #: The command that repairs the adapter.
    command: str
