"""The table of the LoRA features that an engine may lack."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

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
    #: What a synthetic adapter with it has in its config.
    synthetic: Config
    #: What ignoring it multiplies each module by, or under "" the whole adapter. None if that is no matter of scale.
    factors: Callable[[Config], dict[str, float]] | None = None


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


#: Each key is also a kind of synthetic adapter.
FEATURES = {
    "rslora": Feature(
        "rsLoRA (use_rslora)",
        _turned_off("use_rslora"),
        ("rslora", "use_rslora"),
        {"use_rslora": True},
        lambda config: {"": config["r"] ** -0.5},
    ),
    "alpha_pattern": Feature(
        "alpha_pattern",
        lambda config: {"alpha_pattern": {}} if _pattern(config, "alpha_pattern") else {},
        ("alpha_pattern",),
        {"alpha_pattern": {"v_proj": 4 * ALPHA, "down_proj": 3 * ALPHA}},
        lambda config: {
            module: config["lora_alpha"] / own for module, own in _pattern(config, "alpha_pattern").items()
        },
    ),
    "rank_pattern": Feature(
        "rank_pattern",
        _without_rank_pattern,
        ("rank_pattern",),
        {"rank_pattern": {"v_proj": RANK // 4, "down_proj": RANK // 4}},
        _rank_factors,
    ),
    "dora": Feature("DoRA (use_dora)", _turned_off("use_dora"), ("dora", "use_dora"), {"use_dora": True}),
    "bias": Feature("lora_bias", _turned_off("lora_bias"), ("lora_bias", "bias"), {"lora_bias": True}),
    "modules_to_save": Feature(
        "modules_to_save",
        _turned_off("modules_to_save", None),
        ("modules_to_save",),
        {"modules_to_save": [SAVED_MODULE]},
    ),
    "embeddings": Feature("LoRA on embed_tokens or lm_head", _without_embeddings, EMBEDDINGS, {}),
}
#: The others differ from `plain` only in their rank, or in the modules that they change.
SYNTHETIC = ("plain", "qv", *FEATURES, "some_layers", "high_rank")


def features_of(config: Config) -> list[Feature]:
    return [feature for feature in FEATURES.values() if has_scale(config) and feature.without(config)]
