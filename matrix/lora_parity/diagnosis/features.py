"""The LoRA features that an engine may lack, and how an adapter's config reads without each."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

EMBEDDINGS = ("embed_tokens", "lm_head")
MERGE = "merge the adapter into the model with peft's merge_and_unload(), and serve that"
BAKE = "multiply each lora_B by its true scale and take the key out of the config, or merge the adapter into the model"


@dataclass(frozen=True)
class Feature:
    #: The key in adapter_config.json, and what people call it.
    name: str
    #: Changes to the config that make peft behave like an engine that ignores it.
    without: dict[str, Any]
    #: What ignoring it multiplies the adapter by, in words; empty if that is no matter of scale.
    scale: str = ""

    @property
    def advice(self) -> str:
        return f"use a release that supports it, or {BAKE if self.scale else MERGE}"


def _factors(factors: Mapping[str, float]) -> str:
    return ", ".join(f"about {factor:.2g} in {module}" for module, factor in list(factors.items())[:3])


def features(config: Mapping[str, Any]) -> list[Feature]:
    if not has_scale(config):
        return []
    rank, alpha = config["r"], config["lora_alpha"]
    alphas, ranks = (_pattern(config.get(key)) for key in ("alpha_pattern", "rank_pattern"))
    found = []
    if config.get("use_rslora"):
        found.append(Feature("rsLoRA (use_rslora)", {"use_rslora": False}, f"about {rank**-0.5:.2g}"))
    if alphas:
        found.append(
            Feature("alpha_pattern", {"alpha_pattern": {}}, _factors({m: alpha / a for m, a in alphas.items()}))
        )
    if ranks:
        power = 0.5 if config.get("use_rslora") else 1
        factors = {module: (own / rank) ** power for module, own in ranks.items()}
        pattern = alphas | {module: alphas.get(module, alpha) * factor for module, factor in factors.items()}
        found.append(Feature("rank_pattern", {"alpha_pattern": pattern}, _factors(factors)))
    for key, name, off in (
        ("use_dora", "DoRA (use_dora)", False),
        ("lora_bias", "lora_bias", False),
        ("modules_to_save", "modules_to_save", None),
    ):
        if config.get(key):
            found.append(Feature(name, {key: off}))
    targets = config.get("target_modules")
    if isinstance(targets, list) and 0 < len(rest := [t for t in targets if t not in EMBEDDINGS]) < len(targets):
        found.append(Feature("LoRA on embed_tokens or lm_head", {"target_modules": rest}))
    return found


def has_scale(config: Mapping[str, Any]) -> bool:
    return is_positive(config.get("r")) and is_positive(config.get("lora_alpha"))


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _pattern(given: object) -> dict[str, float]:
    return {key: value for key, value in given.items() if is_positive(value)} if isinstance(given, dict) else {}


def scaled(config: Mapping[str, Any], factor: float) -> dict[str, Any]:
    """Changes to the config that multiply the whole adapter."""
    pattern = {module: alpha * factor for module, alpha in _pattern(config.get("alpha_pattern")).items()}
    return {"lora_alpha": config["lora_alpha"] * factor} | ({"alpha_pattern": pattern} if pattern else {})
