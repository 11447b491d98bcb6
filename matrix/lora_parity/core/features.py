"""The table of the LoRA features that an engine may lack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from lora_parity_harness.protocol import WITHOUT_TENSORS

#: The content of adapter_config.json.
Config = Mapping[str, Any]
RepairMethod = Literal["rewrite", "merge", ""]

#: Synthetic adapters have this rank and alpha, and the one with `modules_to_save` saves this module.
RANK = 8
ALPHA = 16
SAVED_MODULE = "post_attention_layernorm"
#: The modules that turn ids into vectors and back, which a model may tie together.
EMBEDDINGS = ("embed_tokens", "lm_head")


@dataclass(frozen=True)
class Feature:
    """Something that an adapter's config can ask for, and that an engine may ignore or refuse."""

    #: What messages call it.
    name: str
    #: Returns the changes to a config that make peft behave like an engine that ignores it. There are none if the
    #: adapter lacks it.
    without: Callable[[Config], dict[str, Any]]
    #: The words by which an engine's refusal names it.
    refusal_words: tuple[str, ...]
    #: What a synthetic adapter with it has in its config. None if there is no such adapter.
    synthetic: Config | None = None
    #: Returns what ignoring it multiplies each module by, or under "" the whole adapter. It is None for a feature that
    #: is no matter of scale.
    factors: Callable[[Config], dict[str, float]] | None = None
    #: Whether peft can merge it into the weights of any model.
    can_merge: bool = True
    #: The code of the cause, if it can leave a healthy adapter without effect on some cases.
    idle_cause: str = ""
    #: How `fix` gets it into an engine that lacks it. Empty if it can't.
    repair: RepairMethod = ""


class ScalingSteps(TypedDict, total=False):
    """The steps that give an adapter one rank and one alpha. A step that is not needed is left out."""

    #: What to multiply each module of `alpha_pattern` by.
    alpha_factors: dict[str, float]
    #: What to multiply each module of `rank_pattern` by.
    rank_factors: dict[str, float]
    #: The rank to pad every module to.
    padded_rank: int
    #: The changes to the config.
    config: dict[str, Any]


def has_scale(config: Config) -> bool:
    """Returns whether the config has the positive rank and alpha that an adapter's scale is worked out from."""
    return _is_positive(config.get("r")) and _is_positive(config.get("lora_alpha"))


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _pattern(config: Config, key: str) -> dict[str, Any]:
    """Returns each module's number in `rank_pattern` or `alpha_pattern`, but for those that make no sense."""
    pattern = config.get(key)
    if not isinstance(pattern, dict):
        return {}
    return {module: value for module, value in pattern.items() if _is_positive(value)}


def scaled(config: Config, factor: float) -> dict[str, Any]:
    """Returns the changes to the config that multiply the whole adapter by a factor."""
    changes = {"lora_alpha": config["lora_alpha"] * factor}
    if alphas := _pattern(config, "alpha_pattern"):
        changes["alpha_pattern"] = {module: alpha * factor for module, alpha in alphas.items()}
    return changes


def _turned_off(key: str, off: bool | None = False) -> Callable[[Config], dict[str, Any]]:
    """Returns the `without` of a feature that is turned off by giving one field the value `off`."""

    def without(config: Config) -> dict[str, Any]:
        return {key: off} if config.get(key) else {}

    return without


def _rslora_factors(config: Config) -> dict[str, float]:
    return {"": config["r"] ** -0.5}


def _alpha_factors(config: Config) -> dict[str, float]:
    return {module: config["lora_alpha"] / alpha for module, alpha in _pattern(config, "alpha_pattern").items()}


def _rank_factors(config: Config) -> dict[str, float]:
    power = 0.5 if config.get("use_rslora") else 1
    return {module: (rank / config["r"]) ** power for module, rank in _pattern(config, "rank_pattern").items()}


def _without_alpha_pattern(config: Config) -> dict[str, Any]:
    return {"alpha_pattern": {}} if _pattern(config, "alpha_pattern") else {}


def _without_rank_pattern(config: Config) -> dict[str, Any]:
    """Returns the alphas that give the scales of an engine that ignores the pattern. The tensors keep their ranks."""
    usual_alpha: float = config["lora_alpha"]
    factors = _rank_factors(config)
    if not factors:
        return {}
    alphas = _pattern(config, "alpha_pattern")
    for module, factor in factors.items():
        alphas[module] = alphas.get(module, usual_alpha) * factor
    return {"alpha_pattern": alphas}


def _without_embeddings(config: Config) -> dict[str, Any]:
    """Returns the targets without the embeddings, if the config lists both those and others."""
    targets = config.get("target_modules")
    if not isinstance(targets, list):
        return {}
    others = [target for target in targets if target not in EMBEDDINGS]
    if not others or len(others) == len(targets):
        return {}
    return {"target_modules": others}


def _without_base_bias(config: Config) -> dict[str, Any]:
    if config.get("bias") not in ("all", "lora_only"):
        return {}
    return {"bias": "none", f"{WITHOUT_TENSORS}of_biases": r"(?<!lora_B)\.bias$"}


def _without_saved_modules(config: Config) -> dict[str, Any]:
    if not config.get("modules_to_save"):
        return {}
    # Left in the file, their tensors would be loaded straight into the model.
    return {"modules_to_save": None, f"{WITHOUT_TENSORS}of_modules": "^(?!.*(lora_|token_adapter|base_layer))"}


def _without_init(config: Config) -> dict[str, Any]:
    method = str(config.get("init_lora_weights")).lower()
    # peft does these again as it loads an adapter that was not converted.
    if method.startswith(("pissa", "olora", "corda", "loftq", "astra")):
        return {"init_lora_weights": True}
    return {}


def _field_feature(
    key: str, *refusal_words: str, can_merge: bool = True, idle_cause: str = "", repair: RepairMethod = ""
) -> Feature:
    """Returns a feature that is on wherever its field is set, and that is named by that field."""
    without = _turned_off(key, None)
    return Feature(key, without, (key, *refusal_words), can_merge=can_merge, idle_cause=idle_cause, repair=repair)


def unties_embeddings(config: Config) -> bool:
    """Returns whether the adapter changes embed_tokens or lm_head on its own, though the model may tie the two."""
    changed_modules = f"{config.get('target_modules')} {config.get('modules_to_save')}"
    return any(name in changed_modules for name in EMBEDDINGS) and not config.get("ensure_weight_tying")


def scaling_steps(config: Config) -> ScalingSteps:
    """Returns the steps that give an adapter one rank and one alpha, and leave its meaning as it is."""
    steps = ScalingSteps()
    if alphas := _pattern(config, "alpha_pattern"):
        steps["alpha_factors"] = {module: alpha / config["lora_alpha"] for module, alpha in alphas.items()}
    ranks = _pattern(config, "rank_pattern")
    highest_rank = max([config["r"], *ranks.values()])
    if ranks:
        steps["rank_factors"] = {module: 1 / factor for module, factor in _rank_factors(config).items()}
        steps["padded_rank"] = highest_rank
    if changes := _changes_for_plain_scale(config, highest_rank):
        steps["config"] = changes
    return steps


def _changes_for_plain_scale(config: Config, new_rank: int) -> dict[str, Any]:
    """Returns the changes that keep the usual scale at a new rank, without rsLoRA and without patterns."""
    rank = config["r"]
    divisor = rank**0.5 if config.get("use_rslora") else rank
    scale = config["lora_alpha"] / divisor
    wanted: dict[str, Any] = {"r": new_rank, "lora_alpha": round(scale * new_rank, 6)}
    if config.get("use_rslora"):
        wanted["use_rslora"] = False
    for key in ("alpha_pattern", "rank_pattern"):
        if config.get(key):
            wanted[key] = {}
    return {key: value for key, value in wanted.items() if value != config.get(key)}


#: The key of each is its field in peft's LoraConfig; or if it has a synthetic adapter, that one's kind.
FEATURES = {
    "rslora": Feature(
        "rsLoRA (use_rslora)",
        _turned_off("use_rslora"),
        ("rslora", "use_rslora"),
        synthetic={"use_rslora": True},
        factors=_rslora_factors,
        repair="rewrite",
    ),
    "alpha_pattern": Feature(
        "alpha_pattern",
        _without_alpha_pattern,
        ("alpha_pattern",),
        synthetic={"alpha_pattern": {"v_proj": 4 * ALPHA, "down_proj": 3 * ALPHA}},
        factors=_alpha_factors,
        repair="rewrite",
    ),
    "rank_pattern": Feature(
        "rank_pattern",
        _without_rank_pattern,
        ("rank_pattern",),
        synthetic={"rank_pattern": {"v_proj": RANK // 4, "down_proj": RANK // 4}},
        factors=_rank_factors,
        repair="rewrite",
    ),
    "dora": Feature(
        "DoRA (use_dora)", _turned_off("use_dora"), ("dora", "use_dora"), synthetic={"use_dora": True}, repair="merge"
    ),
    "bias": Feature(
        "lora_bias",
        _turned_off("lora_bias"),
        ("lora_bias", "bias"),
        synthetic={"lora_bias": True},
        can_merge=False,
        repair="merge",
    ),
    "modules_to_save": Feature(
        "modules_to_save",
        _without_saved_modules,
        ("modules_to_save",),
        synthetic={"modules_to_save": [SAVED_MODULE]},
        repair="merge",
    ),
    "embeddings": Feature(
        "LoRA on embed_tokens or lm_head", _without_embeddings, EMBEDDINGS, synthetic={}, repair="rewrite"
    ),
    "base_bias": Feature("trained biases of the model (bias)", _without_base_bias, ("bias",), repair="merge"),
    "init_lora_weights": Feature(
        "an init_lora_weights that changes the model's own weights, such as PiSSA",
        _without_init,
        ("init_lora_weights",),
        repair="rewrite",
    ),
    "trainable_token_indices": _field_feature(
        "trainable_token_indices", "trainable_tokens_delta", "token_adapter", repair="merge"
    ),
    "layer_replication": _field_feature("layer_replication", can_merge=False),
    "target_parameters": _field_feature("target_parameters", "experts", repair="rewrite"),
    "use_bdlora": _field_feature("use_bdlora", "diagonal"),
    "kasa_config": _field_feature("kasa_config", "kasa", "lora_diag"),
    "ensure_weight_tying": _field_feature("ensure_weight_tying", repair="merge"),
    "alora_invocation_tokens": _field_feature(
        "alora_invocation_tokens", "alora", can_merge=False, idle_cause="not_invoked"
    ),
    "arrow_config": _field_feature("arrow_config", "arrow", can_merge=False),
    "use_qalora": _field_feature("use_qalora", "qalora", can_merge=False),
}
#: The other fields of peft's LoraConfig, by why they need no trial of their own.
OTHER_FIELDS = {
    "they have the features above in them": "use_rslora use_dora lora_bias bias target_modules",
    "they give the scale, which is tried for every adapter": "r lora_alpha",
    "they choose modules, and the reference says which tensors it leaves out": "exclude_modules layers_to_transform "
    "layers_pattern",
    "they are read before any run": "task_type peft_type base_model_name_or_path",
    "they belong to a feature above": "loftq_config corda_config astra_config qalora_group_size",
    "they change only training": "lora_dropout inference_mode eva_config lora_ga_config velora_config "
    "monteclora_config megatron_config megatron_core",
    "they change no answer": "auto_mapping peft_version revision runtime_config fan_in_fan_out",
}

#: The kinds of synthetic adapter. Those that are no feature differ from `plain` only in their rank, or in the modules
#: that they change.
SYNTHETIC = (
    "plain",
    "qv",
    *(kind for kind, row in FEATURES.items() if row.synthetic is not None),
    "some_layers",
    "high_rank",
    "lm_head",
    "experts",
    "fused_experts",
)


def features_of(config: Config) -> list[Feature]:
    """Returns the features that an adapter has, in the table's order. One without a valid scale has none."""
    if not has_scale(config):
        return []
    return [feature for feature in FEATURES.values() if feature.without(config)]
