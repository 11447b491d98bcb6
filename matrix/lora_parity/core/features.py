"""The table of the LoRA features that an engine may lack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lora_parity_harness.protocol import WITHOUT_TENSORS

#: The content of adapter_config.json.
Config = Mapping[str, Any]

#: Of synthetic adapters.
RANK = 8
ALPHA = 16
SAVED_MODULE = "post_attention_layernorm"
EMBEDDINGS = ("embed_tokens", "lm_head")


@dataclass(frozen=True)
class Feature:
    name: str
    #: The changes to a config that make peft behave like an engine that ignores it. Empty if the adapter lacks it.
    without: Callable[[Config], dict[str, Any]]
    #: The words by which an engine's refusal names it.
    refusal_words: tuple[str, ...]
    #: What a synthetic adapter with it has in its config. None if there is no such adapter.
    synthetic: Config | None = None
    #: What ignoring it multiplies each module by, or under "" the whole adapter. None if that is no matter of scale.
    factors: Callable[[Config], dict[str, float]] | None = None
    #: Whether peft can merge it into the weights of any model.
    can_merge: bool = True
    #: The code of the cause, if it can leave a healthy adapter without effect on some cases.
    idle_cause: str = ""
    #: How `fix` gets it into an engine that lacks it. Empty if it can't.
    repair: Literal["rewrite", "merge", ""] = ""


def has_scale(config: Config) -> bool:
    return _is_positive(config.get("r")) and _is_positive(config.get("lora_alpha"))


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _pattern(config: Config, key: str) -> dict[str, float]:
    given = config.get(key)
    return {module: value for module, value in given.items() if _is_positive(value)} if isinstance(given, dict) else {}


def scaled(config: Config, factor: float) -> dict[str, Any]:
    """Changes to the config that multiply the whole adapter."""
    pattern = {module: alpha * factor for module, alpha in _pattern(config, "alpha_pattern").items()}
    return {"lora_alpha": config["lora_alpha"] * factor} | ({"alpha_pattern": pattern} if pattern else {})


def _turned_off(key: str, off: Any = False) -> Callable[[Config], dict[str, Any]]:
    return lambda config: {key: off} if config.get(key) else {}


def _rank_factors(config: Config) -> dict[str, float]:
    power = 0.5 if config.get("use_rslora") else 1
    return {module: (own / config["r"]) ** power for module, own in _pattern(config, "rank_pattern").items()}


def _without_rank_pattern(config: Config) -> dict[str, Any]:
    """The tensors keep their ranks, so the same scales are given through alphas."""
    alpha: float = config["lora_alpha"]
    alphas, factors = _pattern(config, "alpha_pattern"), _rank_factors(config)
    own = {module: alphas.get(module, alpha) * factor for module, factor in factors.items()}
    return {"alpha_pattern": alphas | own} if own else {}


def _without_embeddings(config: Config) -> dict[str, Any]:
    targets = config["target_modules"] if isinstance(config.get("target_modules"), list) else []
    rest = [target for target in targets if target not in EMBEDDINGS]
    return {"target_modules": rest} if 0 < len(rest) < len(targets) else {}


def _without_base_bias(config: Config) -> dict[str, Any]:
    trained = config.get("bias") in ("all", "lora_only")
    return {"bias": "none", f"{WITHOUT_TENSORS}of_biases": r"(?<!lora_B)\.bias$"} if trained else {}


def _without_saved_modules(config: Config) -> dict[str, Any]:
    """Left in the file, their tensors would be loaded straight into the model."""
    tensors = {f"{WITHOUT_TENSORS}of_modules": "^(?!.*(lora_|token_adapter|base_layer))"}
    return {"modules_to_save": None, **tensors} if config.get("modules_to_save") else {}


def _without_init(config: Config) -> dict[str, Any]:
    """peft does these again as it loads an adapter that was not converted."""
    repeated = str(config.get("init_lora_weights")).lower().startswith(("pissa", "olora", "corda", "loftq", "astra"))
    return {"init_lora_weights": True} if repeated else {}


def _plain(key: str, *words: str, **more: Any) -> Feature:
    """A feature that is on wherever its field is set."""
    return Feature(key, _turned_off(key, None), (key, *words), **more)


def parts_embeddings(config: Config) -> bool:
    """Whether it changes embed_tokens or lm_head, each on its own, where the model may have one tensor for both."""
    named = f"{config.get('target_modules')} {config.get('modules_to_save')}"
    return any(name in named for name in EMBEDDINGS) and not config.get("ensure_weight_tying")


def plain_scale(config: Config) -> dict[str, Any]:
    """The steps that give an adapter one rank and one alpha, and leave its meaning as it is."""
    rank, alpha, ranks = config["r"], config["lora_alpha"], _pattern(config, "rank_pattern")
    padded = max([rank, *ranks.values()])
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    changes: dict[str, Any] = {"r": padded, "lora_alpha": round(scale * padded, 6)}
    changes |= {
        key: off for key, off in (("use_rslora", False), ("alpha_pattern", {}), ("rank_pattern", {})) if config.get(key)
    }
    steps = {
        "alpha_factors": {module: own / alpha for module, own in _pattern(config, "alpha_pattern").items()},
        "rank_factors": {module: 1 / factor for module, factor in _rank_factors(config).items()},
        "padded_rank": padded if ranks else None,
        "config": {key: value for key, value in changes.items() if value != config.get(key)},
    }
    return {name: step for name, step in steps.items() if step}


#: The key of each is its field in peft's LoraConfig; or if it has a synthetic adapter, that one's kind.
FEATURES = {
    "rslora": Feature(
        "rsLoRA (use_rslora)",
        _turned_off("use_rslora"),
        ("rslora", "use_rslora"),
        {"use_rslora": True},
        lambda config: {"": config["r"] ** -0.5},
        repair="rewrite",
    ),
    "alpha_pattern": Feature(
        "alpha_pattern",
        lambda config: {"alpha_pattern": {}} if _pattern(config, "alpha_pattern") else {},
        ("alpha_pattern",),
        {"alpha_pattern": {"v_proj": 4 * ALPHA, "down_proj": 3 * ALPHA}},
        lambda config: {
            module: config["lora_alpha"] / own for module, own in _pattern(config, "alpha_pattern").items()
        },
        repair="rewrite",
    ),
    "rank_pattern": Feature(
        "rank_pattern",
        _without_rank_pattern,
        ("rank_pattern",),
        {"rank_pattern": {"v_proj": RANK // 4, "down_proj": RANK // 4}},
        _rank_factors,
        repair="rewrite",
    ),
    "dora": Feature(
        "DoRA (use_dora)", _turned_off("use_dora"), ("dora", "use_dora"), {"use_dora": True}, repair="merge"
    ),
    "bias": Feature(
        "lora_bias",
        _turned_off("lora_bias"),
        ("lora_bias", "bias"),
        {"lora_bias": True},
        can_merge=False,
        repair="merge",
    ),
    "modules_to_save": Feature(
        "modules_to_save",
        _without_saved_modules,
        ("modules_to_save",),
        {"modules_to_save": [SAVED_MODULE]},
        repair="merge",
    ),
    "embeddings": Feature("LoRA on embed_tokens or lm_head", _without_embeddings, EMBEDDINGS, {}, repair="rewrite"),
    "base_bias": Feature("trained biases of the model (bias)", _without_base_bias, ("bias",), repair="merge"),
    "init_lora_weights": Feature(
        "an init_lora_weights that changes the model's own weights, such as PiSSA",
        _without_init,
        ("init_lora_weights",),
        repair="rewrite",
    ),
    "trainable_token_indices": _plain(
        "trainable_token_indices", "trainable_tokens_delta", "token_adapter", repair="merge"
    ),
    "layer_replication": _plain("layer_replication", can_merge=False),
    "target_parameters": _plain("target_parameters", "experts", repair="rewrite"),
    "use_bdlora": _plain("use_bdlora", "diagonal"),
    "kasa_config": _plain("kasa_config", "kasa", "lora_diag"),
    "ensure_weight_tying": _plain("ensure_weight_tying", repair="merge"),
    "alora_invocation_tokens": _plain("alora_invocation_tokens", "alora", can_merge=False, idle_cause="not_invoked"),
    "arrow_config": _plain("arrow_config", "arrow", can_merge=False),
    "use_qalora": _plain("use_qalora", "qalora", can_merge=False),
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

#: Those that are no feature differ from `plain` only in their rank, or in the modules that they change.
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
    return [feature for feature in FEATURES.values() if has_scale(config) and feature.without(config)]
